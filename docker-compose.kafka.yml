# moebus on Kafka. Put MOEBUS_API_KEY, NEO4J_PASSWORD and your providers' keys in .env, then:
#   docker compose -f docker-compose.kafka.yml up --build --scale expert=4
name: moebus

x-moebus: &moebus
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 60s  # longer than moebus's graceful shutdown
  env_file: [{path: .env, required: false}]
  environment:
    MOEBUS_API_KEY: ${MOEBUS_API_KEY:?put MOEBUS_API_KEY in .env}
    MOEBUS_CONFIG: /config/moebus.yaml
    MOEBUS_KAFKA: kafka:19092
    MOEBUS_REDIS: redis://valkey:6379
    MOEBUS_CHROMA: http://chroma:8000
    MOEBUS_NEO4J: bolt://neo4j:7687
    NEO4J_USERNAME: neo4j
    NEO4J_PASSWORD: ${NEO4J_PASSWORD:?put a NEO4J_PASSWORD of 8 or more characters in .env}
  extra_hosts: ["host.docker.internal:host-gateway"]
  volumes:
    - ${MOEBUS_CONFIG_DIR:-./examples/compose}:/config:ro
    - data:/data
    - cache:/cache
  healthcheck:
    test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8107/ready', timeout=5)"]
    interval: 10s
    start_period: 30s
  depends_on:
    kafka: {condition: service_healthy}
    valkey: {condition: service_healthy}
    chroma: {condition: service_started}  # requests are still served while Chroma or Neo4j is down
    neo4j: {condition: service_started}

services:
  edge:
    <<: *moebus
    command: edge --host 0.0.0.0 --port 8107
    ports: ["127.0.0.1:8107:8107"]
  classify: {<<: *moebus, command: stage classify --host 0.0.0.0 --port 8107}
  plan: {<<: *moebus, command: stage plan --host 0.0.0.0 --port 8107}
  expert: {<<: *moebus, command: stage expert --host 0.0.0.0 --port 8107}
  judge: {<<: *moebus, command: stage judge --host 0.0.0.0 --port 8107}
  curate: {<<: *moebus, command: stage curate --host 0.0.0.0 --port 8107}
  ingest: {<<: *moebus, command: stage ingest --host 0.0.0.0 --port 8107}

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]  # for producers on this machine; anyone who can connect has admin rights
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 15s
      timeout: 15s
      start_period: 60s

  valkey:
    image: valkey/valkey:8
    restart: unless-stopped
    # Stores the checkpoints, so no key may be evicted or lost in a crash. See docs/guarantees.md.
    command: valkey-server --appendonly yes --appendfsync no --maxmemory-policy noeviction
    volumes: ["valkey:/data"]
    healthcheck:
      test: [CMD-SHELL, "valkey-cli ping | grep -q PONG"]
      interval: 5s

  chroma:
    image: chromadb/chroma:1.5.9
    restart: unless-stopped
    environment: {ANONYMIZED_TELEMETRY: "False"}
    volumes: ["chroma:/data"]
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/8000"]
      interval: 10s

  neo4j:
    image: neo4j:2026.08-community
    restart: unless-stopped
    environment:
      NEO4J_AUTH: neo4j/${NEO4J_PASSWORD}
      NEO4J_dbms_usage__report_enabled: "false"
    volumes: ["neo4j:/data"]
    healthcheck:
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/7687"]
      interval: 10s
      start_period: 60s

volumes: {kafka: {}, valkey: {}, chroma: {}, neo4j: {}, data: {}, cache: {}}
