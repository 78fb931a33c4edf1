# From the repository root: docker build -f docker/cpu.Dockerfile -t gpuimpute:cpu .
FROM python:3.13-slim AS build
COPY pyproject.toml README.md /src/
COPY gpuimpute /src/gpuimpute
RUN python -m venv /opt/gpuimpute \
    && /opt/gpuimpute/bin/pip install --no-cache-dir "/src[plot,dask,formats]"

FROM python:3.13-slim
COPY --from=build /opt/gpuimpute /opt/gpuimpute
# The cache is open to every user, so that `docker run --user` can match a mounted folder's owner.
RUN useradd --create-home --uid 1000 gpuimpute \
    && install -d -m 1777 /cache /data
ENV PATH=/opt/gpuimpute/bin:$PATH \
    NUMBA_CACHE_DIR=/cache/numba \
    MPLCONFIGDIR=/cache/matplotlib
# The loops are compiled for three families of CPUs, so that no container has to compile them.
RUN gpuimpute compile --portable && chmod -R a+rwX /cache/numba
USER 1000
WORKDIR /data
ENTRYPOINT ["gpuimpute"]
CMD ["--help"]
