# From the repository's root: docker build -f deploy/Dockerfile -t gnusnode .
FROM python:3.12-slim-bookworm AS build
COPY . /source
RUN /source/deploy/bundle.sh /bundle

FROM python:3.12-slim-bookworm
RUN --mount=from=build,source=/bundle,target=/bundle \
    apt-get update -qq && apt-get install -y -qq libgmp10 && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir --no-index --find-links /bundle/wheels gnusnode \
    && useradd --system --user-group gnusnode \
    && install -d -o gnusnode -m 700 /var/lib/gnusnode \
    && install -d -o gnusnode /var/cache/gnusnode \
    && cp -r /bundle/models /var/cache/gnusnode && chown -R gnusnode /var/cache/gnusnode
ENV GNUSNODE_HOME=/var/lib/gnusnode GNUSNODE_CACHE=/var/cache/gnusnode HF_HOME=/var/cache/gnusnode/hub
USER gnusnode
VOLUME /var/lib/gnusnode
HEALTHCHECK --start-period=60s CMD ["gnusnode", "status"]
ENTRYPOINT ["gnusnode"]
CMD ["run"]
