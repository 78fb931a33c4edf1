# From the repository root: docker build -f docker/gpu.Dockerfile -t gpuimpute:gpu .
# For a CUDA 12 driver, add: --build-arg RAPIDS_TAG=26.10-cuda12-py3.13
ARG RAPIDS_TAG=26.10-cuda13-py3.13
FROM rapidsai/base:${RAPIDS_TAG}

USER 0
# The cache is open to every user, so that `docker run --user` can match a mounted folder's owner.
RUN install -d -m 1777 /cache /data
# 1001 is the base image's user, who owns its conda environment.
USER 1001

COPY --chown=1001 pyproject.toml README.md /tmp/src/
COPY --chown=1001 gpuimpute /tmp/src/gpuimpute
# CuPy, cuML, cuDF and Dask come with the base; our extras would install second copies of them.
RUN /opt/conda/bin/python -m pip install --no-cache-dir "/tmp/src[plot,formats]"

ENV NUMBA_CACHE_DIR=/cache/numba \
    CUPY_CACHE_DIR=/cache/cupy \
    MPLCONFIGDIR=/cache/matplotlib
# A job on a GPU runs some loops on the CPU too. They are compiled here for three families of CPUs.
RUN /opt/conda/bin/gpuimpute compile --portable && chmod -R a+rwX /cache/numba
WORKDIR /data
# The base's entrypoint prints a banner, which would spoil --json and tables on standard output.
ENTRYPOINT ["bash", "-c", ". /opt/conda/etc/profile.d/conda.sh && conda activate base && exec gpuimpute \"$@\"", "gpuimpute"]
CMD ["--help"]
