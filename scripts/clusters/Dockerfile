# From the repository's root:  docker build -f scripts/clusters/Dockerfile -t meshloop .
FROM python:3.14-slim
ARG EXTRAS=all,cuda
# Without these, NCCL finds no InfiniBand or RoCE card, and falls back to TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml README.md /src/
COPY meshloop /src/meshloop
COPY configs /src/configs
COPY registry /src/registry
COPY trainer /src/trainer
RUN pip install --no-cache-dir "/src[${EXTRAS}]" && rm -rf /src
WORKDIR /workspace
ENTRYPOINT ["meshloop"]
