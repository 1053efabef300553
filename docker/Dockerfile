# From the repository's root: docker build -f docker/Dockerfile -t kernelgen .
# Any base will do that has python3 (3.11 or later) with venv.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
WORKDIR /source
# For strip, without which the image is only larger.
RUN if command -v apt-get; then apt-get update && apt-get install --yes --no-install-recommends binutils; fi
COPY docker/trim.sh docker/
COPY pyproject.toml README.md requirements*.lock ./
COPY kernelgen kernelgen
COPY client client
COPY service service
RUN python3 -m venv /opt/kernelgen \
 && /opt/kernelgen/bin/pip install --no-cache-dir --constraint requirements.lock ".[redis]" \
 && sh docker/trim.sh /opt/kernelgen

FROM ${BASE}
COPY --from=build /opt/kernelgen /opt/kernelgen
RUN install -d -m 700 -o 10001 -g 10001 /cache /keys
USER 10001:10001
ENV PATH=/opt/kernelgen/bin:$PATH \
    KERNELGEN_HOST=0.0.0.0 \
    KERNELGEN_PORT=8000 \
    KERNELGEN_CACHE_DIR=/cache \
    KERNELGEN_KEY_FILE=/keys/signing.key
VOLUME ["/cache", "/keys"]
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=5s --start-period=15s CMD ["python3", "-m", "kernelgen_service.probe"]
ENTRYPOINT ["kernelgen"]
CMD ["serve"]
