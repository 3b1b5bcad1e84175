# One target for each image. From the repository's root:
#   docker build -f deploy/Dockerfile --target router -t crossdock-router:0.3.0 .
ARG BASE=python:3.11-slim

FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/crossdock/bin:$PATH
RUN python3 -m venv /opt/crossdock
RUN useradd --uid 10001 --home-dir /data --create-home crossdock
# Everything that a process writes goes under /data, so the rest may be read-only.
ENV XDG_CACHE_HOME=/data/cache XDG_STATE_HOME=/data/state
WORKDIR /src

FROM base AS router
COPY . .
RUN pip install '.[kubernetes,otel]'
USER 10001
ENV CROSSDOCK_POLICY=/etc/crossdock/policy.yaml CROSSDOCK_GRPC=0.0.0.0:50051 CROSSDOCK_HTTP=0.0.0.0:8080
EXPOSE 50051 8080
ENTRYPOINT ["crossdock"]
CMD ["serve"]

# A worker takes its model as further arguments: --model NAME. Each names its device, so that a
# container that was given no chip fails and does not serve from its CPU.
FROM base AS worker-cpu
ARG TORCH=2.13.0
COPY scripts/install-cpu-torch scripts/
RUN scripts/install-cpu-torch python "$TORCH"
COPY . .
RUN pip install '.[torch,jax]'
USER 10001
EXPOSE 8000
ENTRYPOINT ["crossdock", "worker", "--http=0.0.0.0:8000", "--framework=torch", "--device=cpu"]

FROM base AS worker-cuda
ARG TORCH=2.13.0
# Triton compiles C at run time.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
# PyPI's torch brings the CUDA libraries, and the container runtime brings the driver.
RUN pip install "torch==$TORCH"
COPY . .
RUN pip install '.[torch]'
USER 10001
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
EXPOSE 8000
ENTRYPOINT ["crossdock", "worker", "--http=0.0.0.0:8000", "--framework=torch", "--device=cuda"]

FROM base AS worker-tpu
RUN pip install 'jax[tpu]>=0.10'
COPY . .
RUN pip install '.[jax]'
USER 10001
EXPOSE 8000
ENTRYPOINT ["crossdock", "worker", "--http=0.0.0.0:8000", "--framework=jax", "--device=tpu"]
