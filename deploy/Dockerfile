# From the repository's root: docker build -f deploy/Dockerfile -t moeray .
#
# PyTorch's packages bring CUDA's libraries, and the container runtime brings the driver, so the base needs neither.
FROM docker.io/library/debian:bookworm-20260824-slim

# Triton compiles a C launcher for each kernel at run time. NCCL opens libibverbs to use InfiniBand or RoCE.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates gcc ibverbs-providers libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

ENV PATH=/opt/moeray/bin:$PATH VIRTUAL_ENV=/opt/moeray
WORKDIR /usr/src/moeray

# cu130 needs driver 580 or newer, and cu128 driver 570. PyTorch 2.11 has the Triton that the kernels are tuned with.
ARG TORCH=cu130
COPY pyproject.toml scripts/install-cpu-torch ./
RUN export PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    && python3 -m venv /opt/moeray \
    && pip install --quiet uv \
    && case "$TORCH" in \
        cu130) uv pip install -r pyproject.toml --extra cuda13 torch==2.11.0 ;; \
        cu128) uv pip install -r pyproject.toml --extra cuda12 torch==2.11.0 --torch-backend=cu128 ;; \
        cpu) ./install-cpu-torch python && uv pip install -r pyproject.toml ;; \
        *) echo "TORCH is $TORCH; give cu130, cu128 or cpu" >&2 && exit 1 ;; \
    esac

COPY . .
RUN uv pip install --no-cache --no-deps --compile-bytecode . && rm -rf build

# Without ray_bootstrap_config.yaml, a Ray head asks three clouds' metadata services where it is.
RUN useradd --uid 1000 --user-group --create-home moeray \
    && echo '{}' > /home/moeray/ray_bootstrap_config.yaml \
    && install -d -o moeray -g moeray /cache /cache/huggingface /cache/kernels

# Only /cache, /tmp and /dev/shm are written to, so the rest can be read-only.
ENV HOME=/home/moeray \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/kernels/triton \
    CUDA_CACHE_PATH=/cache/kernels/cuda \
    CUPY_CACHE_DIR=/cache/kernels/cupy \
    XDG_CACHE_HOME=/tmp/cache \
    RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A number, or Kubernetes cannot tell that it is not root.
USER 1000:1000
WORKDIR /home/moeray
EXPOSE 8000
ENTRYPOINT ["moeray"]
CMD ["--help"]
