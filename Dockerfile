# The hub. Untried: no Docker engine has built this. docs/internals/testing.md says what was checked.
FROM python:3.14-slim

# Add llm for a model of the hub's own, and embeddings for matching by meaning.
ARG EXTRAS=redis
COPY pyproject.toml constraints.txt README.md LICENSE /tmp/covey/
COPY src /tmp/covey/src
RUN pip install --no-cache-dir --constraint /tmp/covey/constraints.txt "/tmp/covey[${EXTRAS}]" \
    && rm -r /tmp/covey \
    && useradd --uid 10001 --create-home covey \
    && install --directory --owner covey --mode 700 /data

USER 10001
ENV COVEY_CONFIG_DIR=/data COVEY_HUB_HOST=0.0.0.0 PYTHONUNBUFFERED=1
VOLUME /data
EXPOSE 7420
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:7420/ready', timeout=4)"]
ENTRYPOINT ["covey", "hub"]
CMD ["serve"]
