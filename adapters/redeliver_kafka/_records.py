"""Kafka's records as deliveries, and outgoing messages as records."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import attrs
from confluent_kafka import TIMESTAMP_LOG_APPEND_TIME, Message

from redeliver import PublishError
from redeliver.adapter import Delivery, Header, Outgoing

RawHeaders = list[tuple[str, bytes | None]]

WAIT = Header.PREFIX + "kafka_wait"
"""Milliseconds, from the record's timestamp, for which no handler may get it."""
ORIGIN = Header.PREFIX + "kafka_origin"
"""What a copy's own fields would hide: the timestamp and its type, then perhaps the partition and the offset."""

WRITABLE = frozenset({"timestamp", "raw_key", "raw_headers", "tombstone"})

_EPOCH = datetime.fromtimestamp(0, UTC)
_MILLISECOND = timedelta(milliseconds=1)
_LAST_MILLISECOND = 253_402_214_400_000
_RECENT = 30 * 60 * 1000


@attrs.define
class Record:
    """What a producer sends. A timestamp of 0 means now, and a partition of -1 leaves the choice to the key."""

    value: bytes | None
    key: bytes | None
    headers: RawHeaders
    timestamp: int = 0
    partition: int = -1


class Origin(NamedTuple):
    timestamp: int
    timestamp_type: int
    partition: int
    offset: int

    @classmethod
    def of(cls, message: Message, header: object = None) -> Origin:
        """The record's own place, unless its `ORIGIN` header tells of an earlier one."""
        kind, timestamp = message.timestamp()
        numbers = [timestamp, kind, message.partition() or 0, message.offset() or 0]
        words = header.split() if isinstance(header, str) and header.isascii() else []
        if len(words) in (2, 4) and all(word.isdigit() and len(word) < 19 for word in words):
            numbers[: len(words)] = map(int, words)
        return cls(*numbers) if numbers[2] < 2**31 else cls.of(message)

    @property
    def header(self) -> str:
        return " ".join(str(max(number, 0)) for number in self)

    @property
    def timestamp_name(self) -> str:
        return "LogAppendTime" if self.timestamp_type == TIMESTAMP_LOG_APPEND_TIME else "CreateTime"


class Receipt(Mapping[str, Any]):
    """A delivery's record and where it came from. As a mapping it is `message.properties`, which few handlers read."""

    __slots__ = ("message", "origin_header", "owner")

    def __init__(self, message: Message, origin_header: object, owner: Any) -> None:
        self.message = message
        self.origin_header = origin_header
        self.owner = owner

    @property
    def origin(self) -> Origin:
        return Origin.of(self.message, self.origin_header)

    def __getitem__(self, name: str) -> Any:
        return self._fields()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields())

    def __len__(self) -> int:
        return len(self._fields())

    def _fields(self) -> dict[str, Any]:
        message, origin = self.message, self.origin
        fields: dict[str, Any] = {"partition": origin.partition, "offset": origin.offset}
        if 0 < origin.timestamp <= _LAST_MILLISECOND:
            fields["timestamp"] = _EPOCH + origin.timestamp * _MILLISECOND
        if isinstance(_text(message.key()), bytes):
            fields["raw_key"] = message.key()
        if message.value() is None:
            fields["tombstone"] = True
        pairs = [pair for pair in raw_headers(message) or () if not pair[0].startswith(Header.PREFIX)]
        if len(dict(pairs)) < len(pairs):
            fields["raw_headers"] = pairs
        return fields


def raw_headers(message: Message) -> RawHeaders | None:
    """`None` if the client can't read them, which is so when a name is not UTF-8."""
    try:
        return message.headers() or []  # type: ignore[return-value]  # It gives a list, though it takes a dict too.
    except (SystemError, UnicodeError):
        return None


def _text(value: bytes | None) -> str | bytes | None:
    try:
        return None if value is None else value.decode()
    except UnicodeError:
        return value


def _key_text(key: bytes | None) -> str | None:
    return None if key is None else key.decode(errors="backslashreplace")


def to_delivery(message: Message, owner: object) -> Delivery:
    pairs = raw_headers(message)
    headers: dict[str, Any] = {name: _text(value) for name, value in pairs} if pairs else {}
    receipt = Receipt(message, headers.pop(ORIGIN, None), owner)
    delivery = Delivery(message.value() or b"", headers, receipt, key=_key_text(message.key()), properties=receipt)
    if not headers.get(Header.ID):
        # The timestamp tells this record from one at the same place in a topic that was deleted and made again.
        origin = receipt.origin
        delivery.id = f"{message.topic()}:{origin.partition}:{origin.offset}:{origin.timestamp}"
    if pairs is None:
        delivery.unreadable = "the name of one of its headers is not UTF-8, so the Kafka client can read none of them"
    return delivery


def now_in_millis() -> int:
    """Rounded up, so that a wait that starts now never ends early."""
    return math.ceil(time.time() * 1000)


def to_record(outgoing: Outgoing, *, stays_with_source: bool) -> Record:
    """A copy keeps its original's raw key, null value and raw headers, but for what an operator has changed."""
    original, fields = outgoing.original, outgoing.properties or {}
    key = None if outgoing.key is None else _bytes(outgoing.key)
    timestamp = (fields["timestamp"] - _EPOCH) // _MILLISECOND if "timestamp" in fields else None
    if original is not None and isinstance(receipt := original.receipt, Receipt):
        message, origin = receipt.message, receipt.origin
        if outgoing.key in (original.key, original.headers.get(Header.KEY, original.key)):
            key = message.key()
        null, pairs = message.value() is None, raw_headers(message) or []
        if timestamp is not None:
            origin = origin._replace(timestamp=timestamp)
        # A copy is stamped afresh: retention would take one that kept an old timestamp.
        stamp, history = 0, origin.header if stays_with_source else f"{max(origin.timestamp, 0)} 1"
    else:
        raw_key, null, pairs = _native_fields(fields)
        if raw_key is not None and outgoing.key in (None, _key_text(raw_key)):
            key = raw_key
        # Kafka would also refuse a timestamp from the future, and a wait is counted from the timestamp.
        native = timestamp is None or not (
            stays_with_source or outgoing.delay or abs(timestamp - now_in_millis()) > _RECENT
        )
        stamp, history = (timestamp or 0, "") if native else (0, f"{timestamp} 1")
    record = Record(None if null and not outgoing.body else outgoing.body, key, _merged(outgoing.headers, pairs), stamp)
    if history:
        record.headers.append((ORIGIN, history.encode()))
    if outgoing.delay > 0:
        set_wait(record, outgoing.delay)
    return record


def set_wait(record: Record, seconds: float) -> None:
    record.timestamp = now_in_millis()
    record.headers.append((WAIT, b"%d" % math.ceil(seconds * 1000)))


def _native_fields(fields: Mapping[str, Any]) -> tuple[bytes | None, bool, RawHeaders]:
    key, null, pairs = fields.get("raw_key"), fields.get("tombstone", False), fields.get("raw_headers", [])
    if not (key is None or isinstance(key, bytes)) or not isinstance(null, bool):
        raise PublishError("the property raw_key must be bytes, and tombstone must be True or False")
    if not isinstance(pairs, Sequence) or not all(map(_is_raw_header, pairs)):
        raise PublishError("the property raw_headers must be a list of (name, bytes or None)")
    return key, null, [(name, value) for name, value in pairs]


def _is_raw_header(pair: object) -> bool:
    return (
        isinstance(pair, list | tuple)
        and len(pair) == 2
        and isinstance(pair[0], str)
        and isinstance(pair[1], bytes | None)
    )


def _merged(headers: Mapping[str, Any], raw: RawHeaders) -> RawHeaders:
    """`headers` decides what is sent. Where it agrees with the last raw value of a name, all the raw values go."""
    kept = {name for name, value in dict(raw).items() if name in headers and headers[name] == _text(value)}
    merged = [pair for pair in raw if pair[0] in kept]
    for name, value in headers.items():
        if name not in kept:
            if b"\0" in _bytes(name):  # The client would cut the name there, and crashes on one that is not Unicode.
                raise PublishError(f"a header's name can't contain NUL on Kafka; rename {name!r}")
            merged.append((name, None if value is None else _bytes(value)))
    return merged


def _bytes(value: object) -> bytes:
    try:
        return value if isinstance(value, bytes) else str(value).encode()
    except UnicodeError:
        raise PublishError("a key or a header is not valid Unicode; encode it first, with base64, say") from None
