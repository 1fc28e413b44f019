"""RabbitMQ 3.13 or later, with classic or quorum queues and no plugins."""

from redeliver_kombu.rabbitmq._adapter import RabbitMQAdapter
from redeliver_kombu.rabbitmq._settings import RabbitMQOptions

__all__ = ["RabbitMQAdapter", "RabbitMQOptions"]
