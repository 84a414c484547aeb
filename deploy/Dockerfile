# From the repository's root: docker build -f deploy/Dockerfile --target cuda .
# The wheels bring CUDA and UCX, so both targets start from plain Python.
FROM python:3.11.13-slim-bookworm AS base

FROM base AS source
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY src src
COPY proto proto
COPY transceiver transceiver
COPY services services
RUN python -m venv /opt/transom

FROM source AS install-cuda
RUN /opt/transom/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM source AS install-cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN /opt/transom/bin/pip install --no-cache-dir --constraint constraints.txt --index-url $TORCH_INDEX --no-deps torch
RUN /opt/transom/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM base AS runtime
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home transom && install -d -o transom -g transom /cache /secrets
ENV PATH=/opt/transom/bin:$PATH HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache TRITON_CACHE_DIR=/cache/triton
ENTRYPOINT ["transom"]
CMD ["serve", "--host", "0.0.0.0"]

FROM runtime AS cpu
COPY --from=install-cpu /opt/transom /opt/transom
USER 10001

FROM runtime AS cuda
# Triton compiles its launchers with the C compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, and unlike NVIDIA's container toolkit it does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=install-cuda /opt/transom /opt/transom
USER 10001
