"""Between the library's headers and the properties of Pulsar's retry-letter protocol."""

from __future__ import annotations

import math
import random
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import attrs

from redeliver.adapter import Delivery, Header, Outgoing, Route, escape_headers
from redeliver_pulsar import _binding
from redeliver_pulsar._binding import raw
from redeliver_pulsar._feed import Feed
from redeliver_pulsar._names import dead_letter_topic, without_partition
from redeliver_pulsar._plan import Plan

_COUNT = "RECONSUMETIMES"
_DELAY = "DELAY_TIME"
_TOPIC = "REAL_TOPIC"
_SUBSCRIPTION = "REAL_SUBSCRIPTION"
_ORIGIN = "ORIGIN_MESSAGE_ID"
_OLD_ORIGIN = "ORIGIN_MESSAGE_IDY_TIME"
_EXCEPTION = "EXCEPTION"
_NATIVE = (_COUNT, _DELAY, _TOPIC, _SUBSCRIPTION, _ORIGIN, _OLD_ORIGIN, _EXCEPTION)

# Which copy the library's headers describe. Java raises the count and passes all else on, and then the two differ.
_STAMP = Header.PREFIX + "pulsar_copy"
_PER_COPY = (Header.DUE, Header.DELAY, Header.REASON, Header.SOURCE, Header.SUBSCRIPTION, Header.FAILED_AT)
_HISTORY = (Header.FIRST_FAILED_AT, Header.ERROR, Header.TRACEBACK)
# A user's header with a native name is stored under another, so that no client obeys it.
_ESCAPE = Header.PREFIX + "user_"
_ESCAPED = {name: _ESCAPE + name for name in _NATIVE}
# The version that the body's schema has on the source. A copy's own topic numbers it differently, or has refused it.
_VERSION = Header.PREFIX + "pulsar_schema_version"
# The topic demands a schema and refused the right one, so the copy's own version does not describe its body.
_BORROWED = Header.PREFIX + "pulsar_schema_borrowed"
# Only on a listed letter, so that one that is saved to a file and imported again is whole. They are never stored.
_NULL, _RAW_KEY, _RAW_ORDERING_KEY, _ENCRYPTION_KEY = _FOR_IMPORT = tuple(
    f"{Header.PREFIX}pulsar_{name}" for name in ("null", "key", "ordering_key", "encryption_key")
)
_is_plain = frozenset({_COUNT, _TOPIC, _STAMP, _VERSION, _BORROWED, Header.FAILURES, *_ESCAPED.values()}).isdisjoint
_is_sent_as_it_is = frozenset({*_NATIVE, *_FOR_IMPORT, Header.FAILURES}).isdisjoint

PROPERTIES = frozenset({"timestamp", "ordering_key", "schema_version"})
LOCKED = (
    "it is encrypted, and there is no key that opens it. Such messages stay on the broker; "
    "pass PulsarOptions(crypto_key_reader=...) with the right key"
)
_YEAR_10000 = 253_402_300_800_000

_random = random.SystemRandom()  # programs seed the module's own


@attrs.define
class Receipt:
    message: Any
    feed: Feed
    consumer: Any
    """The feed's consumer that the broker last sent it to."""

    id: Any
    position: str
    """The id, as Java prints it."""

    first_topic: str | None = None
    first_position: str | None = None
    schema: tuple[str, int] | None = None
    """A topic and a version that name the body's schema."""

    source_version: int | None = None
    encryption_key: str | None = None
    """The name of the key that it was encrypted with."""

    key_reader: Any = None
    """Set on a dead letter, which may be sent to another source with no options."""

    locked: bool = False
    """It is still encrypted."""


def read(message: Any, feed: Feed, *, copy_of: str | None) -> tuple[Delivery, dict[str, str] | None]:
    """The delivery, and the native retry properties that were taken out of its headers, if it had any.

    `copy_of` is the source, if the feed reads its retries or its dead letters.
    """
    message_id = message.message_id()
    position = str(message_id)[1:-1].replace(",", ":").removesuffix(":-1")
    if ";" in position:  # the first and the last chunk
        position = position.replace(":-1);(", ";")
    receipt = Receipt(message, feed, feed.consumer, message_id, position)
    delivery = Delivery(message.data(), {}, receipt, position, _text(raw(message.partition_key)) or None)
    try:
        delivery.headers = message.properties()
    except UnicodeDecodeError:
        delivery.unreadable = "one of its properties is not UTF-8, so pulsar-client can read none of them"
        delivery.headers = {"pulsar_properties": _printed_properties(message)}
    if encryption := message.encryption_context():
        receipt.encryption_key = encryption.keys()[0].key
        if encryption.is_decryption_failed():
            receipt.locked, delivery.unreadable = True, LOCKED
    if (version := _binding.schema_version(message)) >= 0:
        receipt.schema = (without_partition(feed.topic), version)
        receipt.source_version = version if copy_of is None else None
    native = None if _is_plain(delivery.headers) else _take_native(delivery, copy_of)
    delivery.properties = _fields(receipt)
    return delivery, native


def _take_native(delivery: Delivery, copy_of: str | None) -> dict[str, str] | None:
    headers, receipt = delivery.headers, delivery.receipt
    headers.pop(Header.FAILURES, None)
    version, borrowed = headers.pop(_VERSION, ""), headers.pop(_BORROWED, None)
    if copy_of is not None:
        if borrowed:
            receipt.schema = None
        if _is_number(version):
            receipt.source_version = int(version)
            receipt.schema = receipt.schema or (without_partition(copy_of), int(version))
    native = {}
    if _COUNT in headers or _TOPIC in headers:
        native = {name: headers.pop(name) for name in _NATIVE if name in headers}
    if (stamp := headers.pop(_STAMP, None)) == native.get(_COUNT, "0"):
        native[_STAMP] = stamp
    for name, escaped in _ESCAPED.items():
        if escaped in headers:
            headers[name] = headers.pop(escaped)
    return native or None


def _fields(receipt: Receipt) -> dict[str, Any] | None:
    fields: dict[str, Any] = {}
    if 0 < (event_time := receipt.message.event_timestamp()) < _YEAR_10000:
        fields["timestamp"] = datetime.fromtimestamp(event_time / 1000, UTC)
    if key := ordering_key(receipt.message):
        fields["ordering_key"] = key
    if receipt.source_version is not None:
        fields["schema_version"] = receipt.source_version
    return fields or None


def _is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def ordering_key(message: Any) -> str | None:
    return _text(raw(message.ordering_key)) or None


def resume(delivery: Delivery, native: dict[str, str], plan: Plan, *, on_retry_topic: bool) -> bool:
    """Carry on where the last client left the message. False for another subscription's retry."""
    headers = delivery.headers
    same_subscription = native.get(_SUBSCRIPTION, plan.subscription) == plan.subscription
    if on_retry_topic:
        if _STAMP in native and not same_subscription:
            return False
        delivery.receipt.first_topic = native.get(_TOPIC)
    elif not same_subscription or without_partition(native.get(_TOPIC, plan.source)) != without_partition(plan.source):
        # Forwarded with its properties: those failures happened somewhere else.
        for name in _PER_COPY + _HISTORY:
            headers.pop(name, None)
        return True
    _read_history(delivery, native)
    delay = native.get(_DELAY, "")
    if _STAMP not in native and _is_number(delay):
        headers[Header.DELAY] = delay
        headers[Header.DUE] = str(delivery.receipt.message.publish_timestamp() + 1 + int(delay))
    return True


def describe_letter(letter: Delivery, native: dict[str, str] | None, plan: Plan, route: Route) -> None:
    """Fill in what another client's dead letter says in Pulsar's own terms."""
    headers = letter.headers
    _add_for_import(letter)
    letter.receipt.key_reader = plan.key_reader
    if native:
        _read_history(letter, native)
    headers.setdefault(Header.FAILED_AT, str(letter.receipt.message.publish_timestamp()))
    if Header.ERROR in headers and Header.REASON not in headers:
        kind, _, text = headers[Header.ERROR].partition(": ")
        headers[Header.ERROR_TYPE], headers[Header.ERROR_MESSAGE] = (
            ("", headers[Header.ERROR]) if " " in kind else (kind, text)
        )
    if not native or _TOPIC not in native:
        return
    topic = without_partition(native[_TOPIC])
    ours = topic == without_partition(plan.source)
    subscription = native.get(_SUBSCRIPTION)
    if subscription is None and ours and plan.dead_letters.topic == dead_letter_topic(plan.source, plan.subscription):
        subscription = plan.subscription  # older clients leave it out, but the topic's name has it
    if subscription is None:
        return
    headers.setdefault(Header.SOURCE, route.source if ours else topic)
    if subscription != plan.subscription or route.subscription is not None:
        headers[Header.SUBSCRIPTION] = subscription
    else:
        headers.pop(Header.SUBSCRIPTION, None)


def _add_for_import(letter: Delivery) -> None:
    message = letter.receipt.message
    if message.has_null_value():
        letter.headers[_NULL] = "1"
    for name, getter in ((_RAW_KEY, message.partition_key), (_RAW_ORDERING_KEY, message.ordering_key)):
        if isinstance(key := raw(getter), bytes):
            letter.headers[name] = key.hex()
    if letter.receipt.encryption_key is not None:
        letter.headers[_ENCRYPTION_KEY] = letter.receipt.encryption_key


def encryption_key(outgoing: Outgoing) -> str | None:
    key: str | None = outgoing.original.receipt.encryption_key if outgoing.original else None
    return key or outgoing.headers.get(_ENCRYPTION_KEY)


def _unless_edited(text: str | None, hexadecimal: str | None) -> str | bytes | None:
    """The binary key that this text was made of, if it was."""
    with suppress(ValueError):
        if hexadecimal and _text(key := bytes.fromhex(hexadecimal)) == text:
            return key
    return text


def _read_history(delivery: Delivery, native: dict[str, str]) -> None:
    headers = delivery.headers
    if _STAMP not in native:
        for name in _PER_COPY:
            headers.pop(name, None)
    if _COUNT in native:
        headers[Header.FAILURES] = native[_COUNT].replace("\0", "?")
    if origin := native.get(_ORIGIN) or native.get(_OLD_ORIGIN):
        delivery.id = delivery.receipt.first_position = origin
    if exception := native.get(_EXCEPTION, "").replace("\0", "?"):
        error = headers.get(Header.ERROR)
        if error is not None and exception.startswith(f"{error}\n"):
            headers[Header.TRACEBACK] = exception[len(error) + 1 :]
        elif exception != error:
            headers[Header.ERROR] = exception.partition("\n")[0].rstrip()
            headers[Header.TRACEBACK] = exception


def _printed_properties(message: Any) -> str:
    """All that the binding gives of such a message's properties: the first ten, as it prints them."""
    return _text(raw(message.__str__)).partition("props=")[2][:-1][:10_000]


def refusal(outgoing: Outgoing) -> str | None:
    """Why this can't be sent, if so."""
    if outgoing.original is not None and outgoing.original.receipt.locked:
        return LOCKED
    if not (fields := outgoing.properties):
        return None
    if type(version := fields.get("schema_version", 0)) is not int or not 0 <= version < 2**63:
        return "the property schema_version must be a whole number from 0 on"
    if not isinstance(key := fields.get("ordering_key", ""), str) or key != key.encode(errors="replace").decode():
        return "the property ordering_key must be text"
    return None


def _properties(outgoing: Outgoing, plan: Plan | None) -> dict[str, str]:
    if plan is None and _is_sent_as_it_is(outgoing.headers):
        return outgoing.headers
    properties = escape_headers(outgoing.headers, _ESCAPED, prefix=_ESCAPE)
    for name in _FOR_IMPORT:
        properties.pop(name, None)
    if plan is None and Header.FAILURES not in properties:
        return properties
    count = properties.pop(Header.FAILURES, None)
    properties[_STAMP] = "0" if count is None else count
    if count is not None:
        properties[_COUNT] = count
        properties[_DELAY] = properties.get(Header.DELAY) or str(math.ceil(outgoing.delay * 1000))
    if plan is None:
        return properties
    receipt: Receipt | None = outgoing.original.receipt if outgoing.original else None
    properties[_TOPIC] = (receipt and receipt.first_topic) or without_partition(plan.source)
    properties[_SUBSCRIPTION] = plan.subscription
    if receipt:
        properties[_ORIGIN] = properties[_OLD_ORIGIN] = receipt.first_position or receipt.position
    version = receipt.source_version if receipt else (outgoing.properties or {}).get("schema_version")
    if version is not None:
        properties[_VERSION] = str(version)
    if (error := properties.get(Header.ERROR)) is not None:
        traceback = properties.pop(Header.TRACEBACK, None)
        properties[_EXCEPTION] = error if traceback is None else f"{error}\n{traceback}"
    return properties


def build(outgoing: Outgoing, plan: Plan | None, tick: float, *, borrowed_schema: bool) -> Any:
    """The message to send. A copy keeps its original's native fields."""
    properties = _properties(outgoing, plan)
    if borrowed_schema:
        properties = {**properties, _BORROWED: "1"}
    fields = outgoing.properties or {}
    body = None if not outgoing.body and _NULL in outgoing.headers else outgoing.body
    key = _unless_edited(outgoing.key, outgoing.headers.get(_RAW_KEY))
    ordering_key = _unless_edited(fields.get("ordering_key"), outgoing.headers.get(_RAW_ORDERING_KEY))
    event_time = round(fields["timestamp"].timestamp() * 1000) if "timestamp" in fields else 0
    if original := outgoing.original:
        message = original.receipt.message
        if not body and message.has_null_value():
            body = None
        if key == original.headers.get(Header.KEY, original.key):  # an operator has not changed it
            key = raw(message.partition_key)
        if ordering_key in (None, (original.properties or {}).get("ordering_key")):
            ordering_key = raw(message.ordering_key)
        event_time = event_time or message.event_timestamp()
    due = math.ceil((time.time() + _out_of_step(outgoing.delay, tick)) * 1000) if outgoing.delay > 0 else 0
    return _binding.build_message(
        body, properties, key=key, ordering_key=ordering_key, event_time=event_time, deliver_at=due
    )


def _out_of_step(delay: float, tick: float) -> float:
    """Lengthen one long delay in a thousand, so that the next message is due over a tick before it.

    A broker that holds 50,000 messages whose due times only rise stops reading the topic until the first is due. The
    choice is random because those may come from many short-lived processes. Shortening works too, but a Java consumer
    would then be early. The last term outlasts the gap between messages, however slowly the 50,000 pile up.
    """
    if delay >= 5 * tick and _random.random() < 0.001:
        return delay + 2 * tick + delay / 5000
    return delay
