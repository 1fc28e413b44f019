"""Apache Kafka, on confluent-kafka: `kafka://` and `kafka+ssl://`."""

from redeliver_kafka._adapter import KafkaAdapter

__all__ = ["KafkaAdapter"]
