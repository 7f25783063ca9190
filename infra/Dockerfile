# dkd with CUDA. From the top of a checkout: docker build --file infra/Dockerfile --tag dkd .
# torch's wheels bring the CUDA libraries; this base adds the compiler that DeepSpeed looks for.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# Without the InfiniBand libraries, NCCL falls back to TCP between nodes and says nothing.
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/dkd
COPY pyproject.toml README.md LICENSE ./
COPY infra infra
COPY configs configs
COPY launch launch
COPY dkd dkd
RUN CUDA=1 PIP_NO_CACHE_DIR=1 infra/make-venv

ENV PATH=/opt/dkd/.venv/bin:$PATH
WORKDIR /project
CMD ["dkd", "--help"]
