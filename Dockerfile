# Targets: full (the default), and slim, which lacks FSL and its non-commercial licence.
# See docs/containers.md.
ARG BASE_IMAGE=docker.io/library/python:3.14-slim-trixie
ARG MICROMAMBA_IMAGE=docker.io/mambaorg/micromamba:2.3.2

# Empty, unless `--build-context templateflow=DIR` replaces it and so spares the download.
FROM scratch AS templateflow
WORKDIR /


# Likewise for a BIDS_XAI_HOME, with `--build-context downloads=DIR`.
FROM scratch AS downloads
WORKDIR /


FROM ${BASE_IMAGE} AS base
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin \
    BIDS_XAI_HOME=/opt/bids_xai \
    LANG=C.UTF-8 \
    MPLCONFIGDIR=/opt/matplotlib \
    TEMPLATEFLOW_HOME=/opt/templateflow
# The official image has no bytecode for the standard library, and a read-only root cannot cache it.
RUN python3 -m compileall -q -x '/(test|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"


FROM base AS build
RUN python3 -m venv /opt/venv
WORKDIR /src
COPY constraints.txt pyproject.toml ./
ENV PIP_CONSTRAINT=/src/constraints.txt PIP_BUILD_CONSTRAINT=/src/constraints.txt PIP_NO_CACHE_DIR=1

# cpu, or one of PyTorch's CUDA builds, such as cu132.
ARG TORCH=cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/${TORCH}
RUN pip install --no-deps --index-url "${TORCH_INDEX}" torch \
    && rm -rf /opt/venv/lib/python3*/site-packages/torch/include \
        /opt/venv/lib/python3*/site-packages/torch/test

# Only deepbet's weights are used, so its own dependencies, a GUI toolkit among them, stay out.
RUN python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], sep='\n')" | grep -v ^deepbet > requirements.txt \
    && pip install --requirement requirements.txt \
    && pip install --no-deps deepbet \
    && cd /opt/venv/lib/python3*/site-packages \
    && find pandas scipy sklearn -type d -name tests -prune -exec rm -r {} +

# pip compiles the bytecode, and matplotlib lists its fonts: a read-only root could keep neither.
COPY . .
RUN pip install --no-deps . \
    && python -c "import matplotlib.font_manager"
COPY --from=templateflow / /cache
RUN TEMPLATEFLOW_HOME=/cache python container/fetch_templates.py /opt/templateflow \
    && chmod -R a+rX /opt/matplotlib /opt/templateflow
# The published model, the healthy heads and hippodeep's weights, each with its licence or credit.
# --fetch also preprocesses the heads, into /opt/bids_xai/prepared.
COPY --from=downloads / /opt/bids_xai
RUN chmod -R u+w /opt/bids_xai && bids_xai --fetch && chmod -R a+rX /opt/bids_xai


FROM base AS slim
COPY --from=build /opt /opt
COPY --chmod=755 run.py /run.py
LABEL org.opencontainers.image.title="bids_xai" \
      org.opencontainers.image.description="Explainable AD classification from MRI; for research only"
ENTRYPOINT ["/run.py"]


# bet2, flirt and fast4 are at fMRIPrep's versions. `bet -B` also needs the other packages, and dc.
FROM ${MICROMAMBA_IMAGE} AS fsl
USER root
ARG FSL_CHANNEL=https://fsl.fmrib.ox.ac.uk/fsldownloads/fslconda/public/
RUN micromamba create --yes --prefix /opt/fsl --override-channels \
        --channel "${FSL_CHANNEL}" --channel conda-forge \
        fsl-avwutils=2209.3 fsl-base=2508.1 fsl-bet2=2111.8 fsl-data_standard=2208.0 \
        fsl-fast4=2111.3 fsl-flirt=2111.4 python=3.12 \
    && find /opt/fsl/data/standard -type f ! -name 'MNI152_T1_*' -delete


FROM slim AS full
RUN apt-get update \
    && apt-get install --yes --no-install-recommends dc \
    && rm -rf /var/lib/apt/lists/*
COPY --from=fsl /opt/fsl /opt/fsl
# FSL brings a Python of its own, so it comes last on the path.
ENV FSLDIR=/opt/fsl FSLOUTPUTTYPE=NIFTI_GZ PATH=${PATH}:/opt/fsl/bin
RUN python -c "from bids_xai.preprocess.fsl.installation import require_fsl; require_fsl()"
