# From the repository's root:  docker build -f docker/Dockerfile -t wikikg-scale .
# BASE may be any Debian or Ubuntu with Python 3.11 or later. PyTorch's wheel provides the CUDA libraries and Triton.
ARG BASE=nvidia/cuda:13.0.0-base-ubuntu24.04
FROM ${BASE}

# Triton compiles a launcher for each kernel at run time, which requires a C compiler and Python's headers.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}

# TORCH is a requirement or a wheel's path. PIP_CERT is for a network with a private certificate authority.
ARG TORCH=torch==2.11.0
ARG PIP_CERT
COPY docker/requirements.txt /opt/wikikg-scale/docker/
RUN pip install --no-cache-dir "${TORCH}" --requirement /opt/wikikg-scale/docker/requirements.txt

COPY . /opt/wikikg-scale
RUN pip install --no-cache-dir --no-deps /opt/wikikg-scale \
    && pip check \
    && rm -rf /opt/wikikg-scale/build /opt/wikikg-scale/wikikg_scale*

# The graph cache and numba's cache are under HOME, which is writable by any --user.
RUN useradd --uid 10001 --no-create-home wikikg \
    && install --directory --mode 1777 --owner wikikg /home/wikikg /home/wikikg/.cache /workspace
ENV HOME=/home/wikikg
USER 10001
WORKDIR /workspace
CMD ["wikikg-scale", "--help"]
