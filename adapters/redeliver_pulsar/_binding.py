"""Every use of pulsar-client's private names. Check this file against each new version of the client.

The consumers, producers and messages that it hands out are those of the binding, `_pulsar`. Other modules call only
the methods that the public classes have too.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import _pulsar
import pulsar

CHUNK_LIFETIME = 4 * 3600
"""Seconds after which the client acks, and so deletes, the chunks of a message that is still incomplete."""

_STOCK_CHUNK_LIFETIME = 60


def _method(symbol: str, result: Any, *arguments: Any) -> Any:
    """A public C++ method that the binding leaves out, or None. Linux wheels export them. A call releases the GIL."""
    if sys.implementation.name != "cpython" or type(_pulsar.ConsumerConfiguration).__name__ != "pybind11_type":
        return None
    try:
        method = ctypes.CDLL(_pulsar.__file__)[symbol]
    except (AttributeError, OSError):
        return None
    method.argtypes, method.restype = (ctypes.c_void_p, *arguments), result
    return method


def _native(instance: object) -> ctypes.c_void_p:
    """pybind11 keeps the address of the C++ object right after Python's own header."""
    return ctypes.c_void_p.from_address(id(instance) + object.__basicsize__)


def _setter(name: str, kind: Any = ctypes.c_long) -> Callable[[object, int], None] | None:
    code = {ctypes.c_long: "l", ctypes.c_bool: "b"}[kind]
    method = _method(f"_ZN6pulsar21ConsumerConfiguration{len(name)}{name}E{code}", None, kind)
    return None if method is None else lambda instance, value: method(_native(instance), value)


def _figure(name: str, kind: Any) -> Any:
    return _method(f"_ZNK6pulsar19BrokerConsumerStats{len(name)}{name}Ev", kind)


_set_chunk_lifetime = _setter("setExpireTimeOfIncompleteChunkedMessageMs")
_set_ack_group = _setter("setAckGroupingMaxSize")
_set_ack_receipts = _setter("setAckReceiptEnabled", ctypes.c_bool)
TUNABLE = _set_chunk_lifetime is not None
_get_figures = _method(
    "_ZN6pulsar8Consumer22getBrokerConsumerStatsERNS_19BrokerConsumerStatsE", ctypes.c_int, ctypes.c_void_p
)
_free_figures = _method("_ZN6pulsar19BrokerConsumerStatsD1Ev", None)
_FIGURES = (
    _figure("getAvailablePermits", ctypes.c_int64),
    _figure("getUnackedMessages", ctypes.c_int64),
    _figure("isBlockedConsumerOnUnackedMsgs", ctypes.c_bool),
    _figure("getMsgBacklog", ctypes.c_int64),
)
HAS_FIGURES = all((_get_figures, _free_figures, *_FIGURES))


class ConsumerFigures(NamedTuple):
    permits: int
    unacked: int
    blocked: bool
    backlog: int
    """Of the whole subscription, with what is delayed or unacked."""


def consumer_figures(consumer: Any) -> ConsumerFigures | pulsar.Result | None:
    """Ask the broker about a consumer of one partition. None where the client hides the call."""
    if not HAS_FIGURES:
        return None
    figures = (ctypes.c_void_p * 16)()  # A BrokerConsumerStats is an empty shared_ptr, until it is assigned to.
    try:
        if failure := _get_figures(_native(consumer), figures):
            return pulsar.Result(failure)
        return ConsumerFigures(*(read(figures) for read in _FIGURES))
    finally:
        _free_figures(figures)


def chunk_lifetime() -> float:
    return CHUNK_LIFETIME if TUNABLE else _STOCK_CHUNK_LIFETIME


def consumer_configuration(
    kind: pulsar.ConsumerType,
    queue_size: int,
    *,
    name: str | None = None,
    key_reader: pulsar.CryptoKeyReader | None = None,
    replicated: bool = False,
    ack_group: int | None = None,
    ack_receipts: bool = False,
) -> Any:
    configuration = _pulsar.ConsumerConfiguration()
    configuration.consumer_type(kind)
    configuration.receiver_queue_size(queue_size)
    configuration.subscription_initial_position(pulsar.InitialPosition.Earliest)
    configuration.batch_index_ack_enabled(True)
    configuration.broker_consumer_stats_cache_time_ms(0)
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
        _set_ack_group(configuration, ack_group or max(4, queue_size // 8))
        if ack_receipts and _set_ack_receipts:
            _set_ack_receipts(configuration, True)
    return configuration


def subscribe(client: pulsar.Client, topic: str, subscription: str, configuration: Any) -> Any:
    return client._client.subscribe(topic, subscription, configuration)


def message_of(record: object) -> Any:
    """What a `pulsar.Message` wraps. None for anything else."""
    return getattr(record, "_message", None) if isinstance(record, pulsar.Message) else None


def receive_async(consumer: Any, then: Callable[[pulsar.Result, Any], object]) -> None:
    consumer.receive_async(then)


def acknowledge_async(consumer: Any, message: Any, then: Callable[[pulsar.Result], object]) -> None:
    """With `ack_receipts` and `TUNABLE`, the result is the broker's. Otherwise it is Ok, even for a lost ack."""
    consumer.acknowledge_async(message, then)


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
