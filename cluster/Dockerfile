# A Ray node for attrdet, for CPUs or NVIDIA GPUs: torch's wheels bring CUDA. Never built.
#   docker build -f cluster/Dockerfile -t attrdet .
#   docker run --gpus all --network host --shm-size 2g -e RAY_AUTH_TOKEN attrdet start-node --head
FROM python:3.11-slim-bookworm

# KubeRay's health checks use wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends procps tini wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md LICENSE /opt/attrdet/
COPY attrdet /opt/attrdet/attrdet
RUN pip install --no-cache-dir /opt/attrdet \
    && pip install --no-cache-dir --no-deps torchattacks==3.5.1
COPY jobs /opt/attrdet/jobs
COPY cluster/start-node /usr/local/bin/

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
# With this file, a head that KubeRay starts skips Ray's probe of cloud-metadata addresses.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled

ENTRYPOINT ["tini", "--"]
CMD ["attrdet", "--help"]
