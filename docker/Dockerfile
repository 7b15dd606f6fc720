# Two images, built from the repository's root:
#   docker build -f docker/Dockerfile --target ci -t trtready:ci .     TensorRT for RTX; needs no GPU
#   docker build -f docker/Dockerfile --target gpu -t trtready:gpu .   classic TensorRT; needs a GPU
FROM python:3.11.13-slim-bookworm AS python

FROM python AS ci-packages
COPY . /source
RUN sh /source/docker/install.sh ci /opt/trtready

FROM python AS gpu-packages
COPY . /source
RUN sh /source/docker/install.sh gpu /opt/trtready

FROM python AS base
# Anyone may write the cache, so that the image also works under `docker run --user`.
RUN useradd --uid 1000 --create-home trtready \
    && install -d -m 1777 /cache /work
ENV PATH=/opt/trtready/bin:$PATH \
    XDG_CACHE_HOME=/cache
WORKDIR /work
USER 1000
ENTRYPOINT ["trtready"]
CMD ["doctor"]

FROM base AS gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0"
COPY --from=gpu-packages /opt/trtready /opt/trtready

FROM base AS ci
COPY --from=ci-packages /opt/trtready /opt/trtready
