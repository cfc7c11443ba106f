FROM python:3.14-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/moebus && /opt/moebus/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.14-slim
RUN useradd --create-home --uid 10001 moebus && install -d -o moebus /data /cache
COPY --from=build /opt/moebus /opt/moebus
ENV PATH=/opt/moebus/bin:$PATH MOEBUS_DATA_DIR=/data MOEBUS_CACHE_DIR=/cache
USER moebus
WORKDIR /data
EXPOSE 8107
HEALTHCHECK --interval=10s --start-period=30s \
    CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8107/ready', timeout=5)"]
ENTRYPOINT ["moebus"]
CMD ["serve", "--host", "0.0.0.0"]
