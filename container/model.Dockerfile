# An image with a model baked in. The context is an exported copy, because OUT/models is as
# private as the scans:
#   bids_xai --export-model OUT/models/alexnet2dc exported
#   docker build --file container/model.Dockerfile --tag my_model exported
ARG IMAGE=bids_xai
FROM ${IMAGE}
COPY --chmod=755 . /opt/models
RUN if find /opt/models -name PRIVATE.txt | grep .; then \
        echo "The context holds a private model. Use bids_xai --export-model." >&2; exit 1; \
    fi
ENV BIDS_XAI_MODEL=/opt/models
