"""Events, topics, the embedded and Kafka buses, and pub/sub."""
