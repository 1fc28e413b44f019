"""Reads and writes the library's headers. Anyone may have written what is read here, so reading never fails."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, TypeAlias, get_args

from redeliver._message import properties as _properties
from redeliver._message.error_text import clean
from redeliver._message.records import DeadLetter, Message, PastFailure
from redeliver._policy.decision import Reason
from redeliver._shared.durations import LONGEST_WAIT
from redeliver.adapter._headers import Header
from redeliver.adapter._ids import refine_id
from redeliver.adapter._values import Capabilities, Delivery, Outgoing

FRAMING = 1024
"""Bytes for the broker's own fields and the adapter's."""

History: TypeAlias = tuple[tuple[int, int, str, str], ...]
"""As in its header: each failure's attempt, its time in milliseconds, and its error's type and message."""

_PREFIX = Header.PREFIX
_WHOLE_ID = _PREFIX + "whole_id"
_LONGEST_WHOLE_ID = 4096
_REASONS: dict[object, Reason] = {reason: reason for reason in get_args(Reason)}
_LAST_MILLISECOND = 253_402_214_400_000  # datetime ends in the year 9999.

_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def new_id() -> str:
    return os.urandom(16).hex()


def text(value: object) -> str | None:
    if isinstance(value, str) or value is None:
        return value
    return value.decode(errors="replace") if isinstance(value, bytes) else None


def whole_number(value: object) -> int | None:
    if type(value) is int:
        return value if 0 <= value < 10**18 else None
    digits = value if type(value) is str else text(value)
    return int(digits) if digits and len(digits) <= 18 and digits.isascii() and digits.isdigit() else None


def read_time(value: object) -> float | None:
    millis = None if value is None else whole_number(value)
    return None if millis is None or millis > _LAST_MILLISECOND else millis / 1000


def millis(seconds: float) -> str:
    """Rounded up, so that nothing is ever due early; but to microseconds first, which drops the float's noise."""
    return str(-(-round(seconds * 1e6) // 1000))


def user_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {name: value for name, value in headers.items() if not name.startswith(_PREFIX)}
    except (AttributeError, TypeError):  # A name that is not text.
        return {name: value for name, value in headers.items() if not str(name).startswith(_PREFIX)}


def read_message(delivery: Delivery, source: str | None, subscription: str | None) -> Message:
    headers = delivery.headers
    identity, has_id = headers.get(Header.ID, delivery.id), Header.ID in headers
    own = user_headers(headers) if len(headers) > has_id else {}
    if len(headers) == len(own) + has_id and type(identity) is str and identity:
        return Message(  # Most have no other header of ours to read.
            delivery.body,
            headers=own,
            id=identity,
            key=delivery.key,
            content_type=delivery.content_type,
            source=source,
            subscription=subscription,
            properties=_properties.join(delivery.properties, None),
        )
    # A dead letter that some other tool moved back, or that a worker consumes, starts afresh.
    is_retry = Header.FAILURES in headers and Header.REASON not in headers
    attempt = (whole_number(headers[Header.FAILURES]) or 0) + 1 if is_retry else 1
    return _message(delivery, own, source, subscription, attempt, text(headers.get(Header.ERROR)) if is_retry else None)


def _message(
    delivery: Delivery,
    own: Mapping[str, Any],
    source: str | None,
    subscription: str | None,
    attempt: int,
    last_error: str | None,
) -> Message:
    headers = delivery.headers
    identity = (_WHOLE_ID in headers and _whole_id(headers)) or text(headers.get(Header.ID)) or delivery.id
    return Message(
        delivery.body,
        headers=own,
        id=identity or new_id(),
        id_is_stable=bool(identity) and Header.MADE_UP_ID not in headers,
        key=text(headers.get(Header.KEY, delivery.key)),
        content_type=text(headers.get(Header.CONTENT_TYPE, delivery.content_type)),
        source=source,
        subscription=subscription,
        attempt=attempt,
        last_error=last_error,
        properties=_properties.join(delivery.properties, text(headers.get(Header.PROPERTIES))),
        edited_at=_datetime(headers[Header.EDITED_AT]) if Header.EDITED_AT in headers else None,
    )


def id_headers(identity: str) -> dict[str, str]:
    """Another producer's id may be unfit for a header. Cutting or cleaning alone could make two ids equal."""
    if clean(identity, 1024) == identity:
        return {Header.ID: identity}
    whole = json.dumps(identity)
    headers = {Header.ID: refine_id(clean(identity, 255), 0, whole.encode())}
    return headers if len(whole) > _LONGEST_WHOLE_ID else {**headers, _WHOLE_ID: whole}


def _whole_id(headers: Mapping[str, Any]) -> str | None:
    quoted = text(headers.get(_WHOLE_ID))
    if quoted is None or not quoted.startswith('"'):
        return None
    try:
        whole: str = json.loads(quoted)
    except ValueError:
        return None
    return whole if id_headers(whole)[Header.ID] == text(headers.get(Header.ID)) else None


def read_wait(headers: Mapping[str, Any], now: float) -> tuple[float, float]:
    """The seconds until the message is due (infinite if that is garbled), and the delay that it was sent with."""
    declared = min((whole_number(headers.get(Header.DELAY)) or 0) / 1000, LONGEST_WAIT.total_seconds())
    due = read_time(headers.get(Header.DUE))
    return (math.inf if due is None else due - now), declared


def read_dead_letter(delivery: Delivery) -> DeadLetter:
    get = delivery.headers.get
    source, subscription = text(get(Header.SOURCE)) or None, text(get(Header.SUBSCRIPTION)) or None
    own, attempts = user_headers(delivery.headers), whole_number(get(Header.FAILURES))
    return DeadLetter(
        message=_message(delivery, own, source, subscription, attempts or 1, text(get(Header.ERROR))),
        attempts=attempts,
        reason=_REASONS.get(text(get(Header.REASON)), "unknown"),
        error_type=text(get(Header.ERROR_TYPE)),
        error_message=text(get(Header.ERROR_MESSAGE)),
        traceback=text(get(Header.TRACEBACK)),
        call_site=text(get(Header.CALL_SITE)),
        host=text(get(Header.HOST)),
        first_failed_at=_datetime(get(Header.FIRST_FAILED_AT)),
        failed_at=_datetime(get(Header.FAILED_AT)),
        history=past_failures(read_history(text(get(Header.HISTORY)))),
        redrives=read_redrives(delivery.headers),
    )


def read_history(header: str | None) -> History:
    if not header:
        return ()
    try:
        return tuple(
            (attempt, at, clean(kind, 200), clean(message, 200))
            for attempt, time, kind, message in json.loads(header)
            if type(attempt) is int and type(kind) is str and type(message) is str
            if (at := whole_number(time)) is not None and at <= _LAST_MILLISECOND
        )
    except (ValueError, TypeError, RecursionError):
        return ()


def history_header(history: History) -> str:
    return _compact_json(history)


def past_failures(history: History) -> tuple[PastFailure, ...]:
    return tuple(
        PastFailure(attempt=attempt, at=datetime.fromtimestamp(at / 1000, UTC), error_type=kind, error_message=message)
        for attempt, at, kind, message in history
    )


def history_of(letter: DeadLetter) -> History:
    return tuple(
        (each.attempt, round(each.at.timestamp() * 1000), each.error_type, each.error_message)
        for each in letter.history
    )


def read_redrives(headers: Mapping[str, Any]) -> int:
    """An earlier release marked a redrive, and did not count it."""
    return whole_number(headers.get(Header.REDRIVES)) or int(Header.REDRIVE in headers)


def _datetime(value: object) -> datetime | None:
    seconds = read_time(value)
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


def copy_of(delivery: Delivery, message: Message) -> Outgoing:
    """The message with its identity, and none of its history."""
    headers = user_headers(delivery.headers) | id_headers(message.id)
    for name, value in ((Header.KEY, message.key), (Header.CONTENT_TYPE, message.content_type)):
        # A native value that can't be a header travels natively, as it came.
        if value is not None and clean(value, 1024) == value:
            headers[name] = value
    if not message.id_is_stable:
        headers[Header.MADE_UP_ID] = "1"
    for name in (Header.PROPERTIES, Header.EDITED_AT):
        if name in delivery.headers:
            headers[name] = clean(text(delivery.headers[name]) or "", 8192)
    return Outgoing(delivery.body, headers, headers[Header.ID], message.key, message.content_type, 0.0, delivery)


def set_delay(message: Outgoing, seconds: float, now: float, longest: float) -> None:
    if seconds > 0:
        message.headers[Header.DUE] = millis(now + seconds)
        message.headers[Header.DELAY] = millis(seconds)
        message.delay = min(seconds, longest)


def size_of(value: object) -> int:
    if isinstance(value, str):
        return len(value) if value.isascii() else len(value.encode(errors="surrogatepass"))
    return len(value) if isinstance(value, bytes) else len(repr(value))


def headers_size(headers: Mapping[str, Any]) -> int:
    try:
        return size_of("".join([*headers, *headers.values()]))
    except TypeError:  # Not all of it is text.
        return sum(map(size_of, [*headers, *headers.values()]))


def room_beside(body: bytes, headers: Mapping[str, Any], capabilities: Capabilities) -> int:
    """Bytes that are left for more headers."""
    return (
        min(capabilities.max_headers_size, capabilities.max_message_size - len(body)) - headers_size(headers) - FRAMING
    )
