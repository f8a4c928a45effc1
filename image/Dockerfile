# The image for Slurm (through Pyxis) and Lepton. It holds no Tandem: each submission brings its own code.
#   docker build --tag tandem image/
#   enroot import --output tandem.sqsh dockerd://tandem
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap git libibverbs-dev libibverbs1 libnuma1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
COPY requirements.txt /opt/requirements.txt
RUN pip install --no-cache-dir --requirement /opt/requirements.txt

# With --build-arg TRANSFORMER_ENGINE=1. It compiles for a long while, and Tandem runs without it.
ARG TRANSFORMER_ENGINE=
RUN if [ -n "$TRANSFORMER_ENGINE" ]; then pip install --no-cache-dir --no-build-isolation 'transformer-engine[pytorch]'; fi

ENTRYPOINT []
