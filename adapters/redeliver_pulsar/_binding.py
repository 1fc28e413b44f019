"""Every use of pulsar-client's private names. Check this file against each new version of the client.

The consumers, producers and messages that it hands out are those of the binding, `_pulsar`. Other modules call only
the methods that the public classes have too.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Mapping
from typing import Any

import _pulsar
import pulsar

CHUNK_LIFETIME = 4 * 3600
"""Seconds after which the client acks, and so deletes, the chunks of a message that is still incomplete."""

_STOCK_CHUNK_LIFETIME = 60


def _setter(name: str) -> Callable[[object, int], None] | None:
    """A public method of the C++ `ConsumerConfiguration` that the binding leaves out. Linux wheels export them."""
    if sys.implementation.name != "cpython" or type(_pulsar.ConsumerConfiguration).__name__ != "pybind11_type":
        return None
    try:
        method = ctypes.PyDLL(_pulsar.__file__)[f"_ZN6pulsar21ConsumerConfiguration{len(name)}{name}El"]
    except (AttributeError, OSError):
        return None
    method.argtypes, method.restype = (ctypes.c_void_p, ctypes.c_long), None
    # pybind11 keeps the address of the C++ object right after Python's own header.
    return lambda instance, value: method(ctypes.c_void_p.from_address(id(instance) + object.__basicsize__), value)


_set_chunk_lifetime = _setter("setExpireTimeOfIncompleteChunkedMessageMs")
_set_ack_group = _setter("setAckGroupingMaxSize")
TUNABLE = _set_chunk_lifetime is not None


def chunk_lifetime() -> float:
    return CHUNK_LIFETIME if TUNABLE else _STOCK_CHUNK_LIFETIME


def consumer_configuration(
    kind: pulsar.ConsumerType,
    queue_size: int,
    *,
    name: str | None = None,
    key_reader: pulsar.CryptoKeyReader | None = None,
    replicated: bool = False,
) -> Any:
    configuration = _pulsar.ConsumerConfiguration()
    configuration.consumer_type(kind)
    configuration.receiver_queue_size(queue_size)
    configuration.subscription_initial_position(pulsar.InitialPosition.Earliest)
    configuration.batch_index_ack_enabled(True)
    configuration.max_pending_chunked_message(100)
    configuration.replicate_subscription_state_enabled(replicated)
    # Otherwise the client hides a message that it can't decrypt, and stops without a word after a few of them. The
    # price is that it can't put together such a message if it is in chunks: see Encryption in docs/brokers/pulsar.md.
    configuration.crypto_failure_action(pulsar.ConsumerCryptoFailureAction.CONSUME)
    if name is not None:
        configuration.consumer_name(name)
    if key_reader is not None:
        configuration.crypto_key_reader(key_reader.cryptoKeyReader)
    if TUNABLE and _set_chunk_lifetime and _set_ack_group:
        _set_chunk_lifetime(configuration, round(CHUNK_LIFETIME * 1000))
        # A killed worker loses the acks that the client has not sent. It sends every 100 ms, or when it has this many.
        _set_ack_group(configuration, max(4, queue_size // 8))
    return configuration


def subscribe(client: pulsar.Client, topic: str, subscription: str, configuration: Any) -> Any:
    return client._client.subscribe(topic, subscription, configuration)


def receive_async(consumer: Any, then: Callable[[pulsar.Result, Any], object]) -> None:
    consumer.receive_async(then)


def last_message_id_async(consumer: Any, then: Callable[[pulsar.Result, Any], object]) -> None:
    consumer.get_last_message_id_async(then)


def close_async(handle: Any, then: Callable[[pulsar.Result], object]) -> None:
    """The public `close` of a consumer or producer waits for a silent broker, with no deadline of the caller's."""
    handle.close_async(then)


def schema_info(client: pulsar.Client, topic: str, version: int) -> Any:
    """-1 is the latest version."""
    return client._client.get_schema_info(topic, version)


def schema_version(message: Any) -> int:
    """-1 if it has none. The public method decodes the number's bytes as UTF-8."""
    version: int = message.int_schema_version()
    return version


def producer(public: pulsar.Producer) -> Any:
    """Its `send_async` takes a result of `build_message`."""
    return public._producer


def build_message(
    body: bytes | None,
    properties: Mapping[str, str],
    *,
    key: str | bytes | None,
    ordering_key: str | bytes | None,
    event_time: int,
    deliver_at: int,
) -> Any:
    """The public producer refuses binary keys, which other clients write."""
    builder = _pulsar.MessageBuilder()
    builder.properties(properties)
    if body is None:
        builder.set_null_value()
    else:
        builder.content(body)
    if key:
        builder.partition_key(key)
    if ordering_key:
        builder.ordering_key(ordering_key)
    if event_time:
        builder.event_timestamp(event_time)
    if deliver_at:
        builder.deliver_at(deliver_at)
    return builder.build()


def raw(getter: Callable[[], str]) -> str | bytes:
    """Text from the binding, or the bytes that it failed to decode."""
    try:
        return getter()
    except UnicodeDecodeError as error:
        return error.object


def never_free(owner: object) -> None:
    """In a forked child, a client's destructor would wait for its threads, and shut down the parent's sockets."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
