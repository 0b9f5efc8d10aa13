version: 2.1

executors:
  python:
    docker:
      - image: python:3.14-trixie
    resource_class: large
    environment:
      UV_TORCH_BACKEND: cpu
  docker-host:
    machine:
      image: ubuntu-2204:current
    resource_class: large

commands:
  load-image:
    parameters:
      target: {type: string}
    steps:
      - attach_workspace:
          at: /tmp/workspace
      - run: docker load --input /tmp/workspace/<< parameters.target >>.tar.gz

jobs:
  test:
    executor: python
    steps:
      - checkout
      - run:
          name: Install Chromium
          command: |
            apt-get update
            apt-get install --yes --no-install-recommends chromium
      - run:
          name: Lint, check types and run the fast tests
          command: make lint test-fast
      - run:
          name: Build the manual
          command: make docs
      - store_artifacts:
          path: build/docs
      - run:
          name: Run the slow tests
          command: make test-slow
      - run:
          name: Validate the Boutiques descriptor
          command: |
            python -m venv /tmp/bosh
            /tmp/bosh/bin/pip install boutiques==0.5.33
            .venv/bin/bids_xai --bids-exec-spec > /tmp/bids_xai.json
            /tmp/bosh/bin/bosh validate /tmp/bids_xai.json
      - store_artifacts:
          path: /tmp/bids_xai.json

  test-lowest:
    executor: python
    steps:
      - checkout
      - run:
          name: Test the lowest version of each dependency, with the CPU build of torch
          no_output_timeout: 30m
          command: make test-lowest

  demo-latest:
    executor: python
    steps:
      - checkout
      - run:
          name: Install as the README does, with no constraints
          command: |
            python -m venv /tmp/latest
            /tmp/latest/bin/pip install --index-url https://download.pytorch.org/whl/cpu torch
            /tmp/latest/bin/pip install .
            /tmp/latest/bin/pip freeze
      - run:
          name: Run the demo outside the checkout
          no_output_timeout: 30m
          command: cd /tmp && latest/bin/bids_xai --demo demo

  build:
    executor: docker-host
    steps:
      - checkout
      - run:
          name: Build both images
          no_output_timeout: 30m
          command: |
            mkdir /tmp/workspace
            for target in slim full; do
              docker build --target $target --tag bids_xai:$target .
              docker save bids_xai:$target | gzip --fast > /tmp/workspace/$target.tar.gz
            done
      - persist_to_workspace:
          root: /tmp/workspace
          paths: [slim.tar.gz, full.tar.gz]

  run-both-levels:
    executor: docker-host
    parameters:
      target: {type: string}
      options: {type: string}
    steps:
      - checkout
      - load-image:
          target: << parameters.target >>
      - run:
          name: Run both levels, read-only and with no network
          no_output_timeout: 1h
          command: WORK=/tmp/check container/check.sh bids_xai:<< parameters.target >> << parameters.options >>
      - store_artifacts:
          path: /tmp/check/trained

  publish:
    executor: docker-host
    steps:
      - checkout
      - run:
          name: Check that the tag is the version
          command: test "${CIRCLE_TAG#v}" = "$(cat version)"
      - load-image:
          target: slim
      - load-image:
          target: full
      - run:
          name: Push to Docker Hub
          command: |
            echo "$DOCKER_PASS" | docker login --username "$DOCKER_USER" --password-stdin
            push() { docker tag "bids_xai:$1" "bids/bids_xai:$2" && docker push "bids/bids_xai:$2"; }
            push slim "$(cat version)-slim"
            push slim slim
            push full "$(cat version)"
            push full latest

workflows:
  # Detects a new release of a dependency that breaks an unpinned installation.
  weekly:
    triggers:
      - schedule:
          cron: "0 4 * * 1"
          filters:
            branches: {only: main}
    jobs:
      - demo-latest

  test-build-publish:
    jobs:
      # CircleCI skips a job on a tag unless its filters let tags through.
      - test:
          filters: &also-on-tags
            tags: {only: /.*/}
      - test-lowest:
          filters: *also-on-tags
      - build:
          requires: [test, test-lowest]
          filters: *also-on-tags
      - run-both-levels:
          name: run-slim
          target: slim
          options: --preprocessor builtin
          requires: [build]
          filters: *also-on-tags
      - run-both-levels:
          name: run-full
          target: full
          options: --preprocessor fsl
          requires: [build]
          filters: *also-on-tags
      - publish:
          context: [dockerhub]
          requires: [run-slim, run-full]
          filters:
            branches: {ignore: /.*/}
            tags: {only: '/v?\d+\..*/'}
