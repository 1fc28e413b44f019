"""What a Pulsar worker can be told beyond its policy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from redeliver import ConfigurationError

SUBSCRIPTION_TYPES = {"shared": "Shared", "key_shared": "Key_Shared", "exclusive": "Exclusive", "failover": "Failover"}


@attrs.frozen(kw_only=True)
class ProducerContext:
    """What a producer customizer is told. Topic names are full ones."""

    default_topic: str
    """The topic that the producer writes to unless the customizer names another."""

    input_topic: str
    subscription: str
    consumer_name: str


Customizer: TypeAlias = Callable[[ProducerContext, dict[str, Any]], Mapping[str, Any] | None]


def _subscription_type(value: str) -> str:
    for name, native in SUBSCRIPTION_TYPES.items():
        if isinstance(value, str) and value.lower().replace("-", "_") in (name, native.lower().replace("_", "")):
            return name
    raise ConfigurationError(f"subscription_type must be one of {', '.join(SUBSCRIPTION_TYPES)}, not {value!r}")


def _name(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None and not (isinstance(value, str) and value):
        raise ConfigurationError(f"{field.name} must be a name or None, not {value!r}")


def _customizer(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None and not callable(value):
        raise ConfigurationError(f"{field.name} must be a function of (context, settings), not {value!r}")


def _schema(_: object, field: attrs.Attribute[Any], value: object) -> None:
    if value is not None and (isinstance(value, type) or not hasattr(value, "schema_info")):
        raise ConfigurationError(f"schema must be one from pulsar.schema, such as AvroSchema(Order), not {value!r}")


@attrs.frozen(kw_only=True)
class PulsarOptions:
    """Pass the same options to `worker`, `declare` and `dead_letters`.

    A customizer is called once, with a `ProducerContext` and a dict of the keywords of `pulsar.Client.create_producer`,
    `topic` among them. It changes the dict, or returns the changes.
    """

    subscription_type: Literal["shared", "key_shared", "exclusive", "failover"] = attrs.field(
        default="shared", converter=_subscription_type
    )
    consumer_name: str | None = attrs.field(default=None, validator=_name)
    retry_topic: str | None = attrs.field(default=None, validator=_name)
    retry_producer: Customizer | None = attrs.field(default=None, validator=_customizer)
    dead_letter_producer: Customizer | None = attrs.field(default=None, validator=_customizer)
    schema: Any = attrs.field(default=None, validator=_schema)
    """A schema from `pulsar.schema`, which sets `message.value`. Avro is read with the writer's version."""

    crypto_key_reader: Any = None
    """A `pulsar.CryptoKeyReader`. It opens encrypted messages, and encrypts their retries and dead letters again."""
