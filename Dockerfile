# CUDA 13.0 comes with torch's wheels, pinned in the trainer's lock, and the driver from the host. A CUDA
# base image would hold a second copy of those libraries, and another Python than the one that the tests run on.
FROM python:3.11-slim-bookworm

# torch.compile builds launchers and host code at run time. The base image has Python's headers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends "g++=4:12.*" "libc6-dev=2.36-*" \
    && rm -rf /var/lib/apt/lists/*

ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1 \
    LORAPOD_ALLOWED_ROOTS=/runpod-volume:/workspace

# The first makes the default workspace.
WORKDIR /workspace
WORKDIR /app

# The large layer comes first, so that a change to the code leaves it cached. It has the trackers' extras too.
COPY lorapod/bootstrap/locks locks
RUN pip install --no-cache-dir --no-deps --require-hashes --requirement locks/worker.txt --requirement locks/trainer.txt

COPY pyproject.toml README.md LICENSE rp_handler.py test_input.json ./
COPY lorapod lorapod
COPY presets presets
COPY ai-toolkit ai-toolkit
RUN pip install --no-cache-dir --no-deps . && pip check

CMD ["python", "-m", "rp_handler"]
