# Any Python 3 with venv. It only installs uv, and only if uv is not on PATH.
PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv-lowest
# A package to leave at any version, such as: make test-lowest UNPINNED=torch
UNPINNED ?=
TESTS ?=
# The tests import torch before the command can ask it for huge pages.
TUNING := OMP_WAIT_POLICY=passive $(if $(wildcard /sys/kernel/mm/transparent_hugepage),THP_MEM_ALLOC_ENABLE=1)
PYTEST := $(TUNING) $(BIN)/pytest --numprocesses 2 --dist loadfile

# uv finds this Python, or downloads it. UV_TORCH_BACKEND=cpu selects torch's CPU build.
PYTHON_VERSION := $(shell cat .python-version)
LOCAL_UV := .venv-uv/bin/uv
UV := $(or $(shell uv --version >/dev/null 2>&1 && command -v uv),$(LOCAL_UV))
UV_VENV := $(UV) venv --quiet --clear --seed --no-project --python
# uv downloads Python from GitHub. Where that is blocked, conda-forge's build is the fallback.
CONDA := $(shell command -v micromamba || command -v conda)
CONDA_PYTHON := $(CURDIR)/.venv-python$(PYTHON_VERSION)
create_venv = $(UV_VENV) $(PYTHON_VERSION) $(1) $(if $(CONDA),|| { \
	{ test -x '$(CONDA_PYTHON)/bin/python' || $(CONDA) create --quiet --yes --override-channels \
		--channel conda-forge --prefix '$(CONDA_PYTHON)' python=$(PYTHON_VERSION); } \
	&& $(UV_VENV) '$(CONDA_PYTHON)/bin/python' $(1); })

.PHONY: demo docs test test-fast test-slow test-lowest lint install constraints

demo: install
	$(BIN)/bids_xai --demo demo

# The manual, in build/docs/index.html. Sphinx warns only about pages that it reads, so it reads all.
docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --doctree-dir build/doctrees docs build/docs

test: lint
	$(PYTEST) $(TESTS)

test-fast: install
	$(PYTEST) -m 'not slow' $(TESTS)

test-slow: install
	$(PYTEST) -m slow $(TESTS)

# Each dependency at the lowest version that pyproject.toml allows. MONAI imports under that torch.
test-lowest: | $(UV)
	$(call create_venv,$(LOWEST))
	sed -nE 's/^    "([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml \
		| grep -v '^$(UNPINNED)==' > $(LOWEST)/lowest.txt
	$(UV) pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/lowest.txt \
		--editable '.[dev]' monai
	$(TUNING) $(LOWEST)/bin/pytest $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed

# An existing .venv is replaced only if it has another version of Python.
.venv/.installed: pyproject.toml constraints.txt version .python-version | $(UV)
	$(BIN)/python --version 2>/dev/null | grep -qF ' $(PYTHON_VERSION).' \
		|| $(call create_venv,.venv)
	$(UV) pip install --quiet --python .venv --constraint constraints.txt \
		--build-constraint constraints.txt --editable '.[dev]'
	touch $@

# Run from /, because pyenv's python3 fails here if the version in .python-version is missing.
$(LOCAL_UV):
	cd / && $(PYTHON) -m venv '$(CURDIR)/.venv-uv'
	.venv-uv/bin/python -m pip install --quiet --only-binary uv uv

# The latest release of everything. torch pins its own CUDA packages, which differ between builds.
constraints: | $(UV)
	echo '# The versions that the Makefile and the image install. `make constraints` updates them.' \
		> constraints.new
	echo hatchling | $(UV) pip compile --quiet --python-version $(PYTHON_VERSION) --no-header \
		--no-annotate --extra dev pyproject.toml - \
		| grep -Ev '^(cuda-|nvidia-|triton=)' >> constraints.new
	mv constraints.new constraints.txt
