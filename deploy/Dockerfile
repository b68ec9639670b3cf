# In the repository's root:
#
#   docker build --file deploy/Dockerfile --tag outrider .
#   docker run --init --shm-size 1g --publish 8000:8000 --env OUTRIDER_API_KEY --volume models:/home/outrider/.cache \
#       outrider HuggingFaceTB/SmolLM2-1.7B-Instruct --draft HuggingFaceTB/SmolLM2-135M-Instruct --quantization int8
#
# Add --gpus all for GPUs: torch's wheels bring CUDA. This file has never been built.
FROM python:3.12-slim-bookworm

# Triton needs the compiler at run time too. KubeRay's probes need wget and Ray's default extra.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml setup.py constraints.txt MANIFEST.in README.md LICENSE /source/
COPY outrider /source/outrider
RUN pip install --no-cache-dir --constraint /source/constraints.txt /source "ray[default]" \
    && useradd --create-home --uid 1000 outrider \
    && install --directory --owner outrider /home/outrider/.cache

USER 1000
WORKDIR /home/outrider
ENV RAY_USAGE_STATS_ENABLED=0 RAY_worker_niceness=0
EXPOSE 8000 50051
ENTRYPOINT ["outrider", "serve", "--host", "0.0.0.0"]
