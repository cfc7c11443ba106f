# The default configuration of docker-compose.kafka.yml (see MOEBUS_CONFIG_DIR): an Ollama on the Docker host.
# On Linux, that Ollama must listen on the Docker bridge too (OLLAMA_HOST).
endpoints:
  local: {kind: ollama, url: "http://host.docker.internal:11434"}
models:
  - {model: "qwen3:4b@local"}
