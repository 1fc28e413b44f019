"""Adapters for the brokers that kombu reaches: `rabbitmq`, `redis` and `sqs`."""

from redeliver_kombu._decoder import Decoder

__all__ = ["Decoder"]
