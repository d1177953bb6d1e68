# One image for Morrow's worker and server, and for Prefect's and MLflow's servers. Build it from the checkout's root.
FROM python:3.14-slim-bookworm AS libraries
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY constraints.txt ./
# PyTorch's default build for Linux includes gigabytes of CUDA libraries. For a GPU, set TORCH_INDEX to a CUDA index.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m venv /opt/morrow \
    && /opt/morrow/bin/pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch
# Install an empty package with the same requirements, so that a code change does not invalidate this layer.
COPY pyproject.toml ./
RUN touch README.md \
    && mkdir -p $(sed -n 's/^    "morrow\.\(.*\)",$/\1/p' pyproject.toml | tr . /) \
    && /opt/morrow/bin/pip install --constraint constraints.txt '.[team]'

FROM libraries AS build
COPY . ./
RUN /opt/morrow/bin/pip install --no-deps --force-reinstall . && /opt/morrow/bin/pip check

FROM python:3.14-slim-bookworm
# git stores the history, LightGBM needs libgomp1, and the health checks use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git libgomp1 wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --no-create-home --home-dir /tmp morrow
COPY --from=build /opt/morrow /opt/morrow
# The image runs under any uid, so that the workspace's files keep their owner. No uid has its own home directory.
ENV PATH=/opt/morrow/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
USER 1000
WORKDIR /tmp
CMD ["morrow", "--help"]
