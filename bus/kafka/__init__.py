"""The bus and the log on Apache Kafka."""
