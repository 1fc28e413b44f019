"""A message and a decision make a copy: a retry or a dead letter, with the error cut to fit the broker. Pure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import assert_never

import attrs

from redeliver._message import wire
from redeliver._message.error_text import ErrorText, clean
from redeliver._message.past import Past
from redeliver._message.records import Message
from redeliver._policy.decision import Decision
from redeliver.adapter import Capabilities, Delivery, Header, Outgoing, Route

MOST_SHRINKS = 2


@attrs.frozen(kw_only=True)
class Origin:
    """Where copies are made."""

    route: Route
    capabilities: Capabilities
    host: str
    traceback_on_retries: bool


def make_copy(
    delivery: Delivery,
    message: Message,
    past: Past,
    decision: Decision,
    error: ErrorText | None,
    now: float,
    origin: Origin,
    *,
    shrinks: int = 0,
) -> Outgoing:
    """With no `error`, the copy only waits. `shrinks` is how often the broker has found this copy too large."""
    before, route, capabilities = delivery.headers, origin.route, origin.capabilities
    copy = wire.copy_of(delivery, message)
    if error is not None:
        past = past.after(decision, error, now)
    facts = {
        Header.REDRIVE: Header.REDRIVE in before and clean(wire.text(before[Header.REDRIVE]) or "", 64),
        Header.REDRIVES: wire.read_redrives(before),
        Header.FAILURES: past.failures,
        Header.FIRST_FAILED_AT: past.first_failed_at and wire.millis(past.first_failed_at),
        Header.DEFERRED_AT: past.deferred_at and wire.millis(past.deferred_at),
    }
    texts: dict[str, str | None]
    match decision.action:
        case "defer":
            trace = wire.text(before.get(Header.TRACEBACK)) if past.failures else None
            texts = {Header.ERROR: past.last_error, Header.TRACEBACK: trace}
        case "retry":
            trace = error.traceback if error and origin.traceback_on_retries else None
            texts = {Header.ERROR: past.last_error, Header.TRACEBACK: trace}
        case "dead_letter":
            assert error is not None
            facts |= {
                Header.SOURCE: route.source,
                Header.SUBSCRIPTION: route.subscription,
                Header.REASON: decision.reason,
                Header.FAILED_AT: wire.millis(now),
                Header.ERROR_TYPE: error.type,
            }
            texts = {
                Header.HOST: origin.host,
                Header.CALL_SITE: error.call_site,
                Header.ERROR_MESSAGE: error.message,
                Header.ERROR: error.summary,
                Header.TRACEBACK: error.traceback,
            }
        case "discard":
            raise AssertionError("a discarded message has no copy")
        case _:
            assert_never(decision.action)
    copy.headers |= {name: str(value) for name, value in facts.items() if value}
    if decision.delay is not None:
        longest = capabilities.longest_delay if capabilities.delays else 0.0
        wire.set_delay(copy, decision.delay.total_seconds(), now, longest)
    if shrinks < MOST_SHRINKS:
        room = wire.room_beside(copy.body, copy.headers, capabilities)
        copy.headers |= what_fits(texts, past.history, min(room, 1024) if shrinks else room, capabilities)
    return copy


def what_fits(
    given: Mapping[str, str | None], history: wire.History, room: int, capabilities: Capabilities
) -> dict[str, str]:
    """The headers that describe the errors. If room is short the history goes, and then each text gets a share."""
    most = capabilities.max_header_size
    texts = {name: text for name, text in given.items() if text is not None}
    whole = {name: clean(text, most) for name, text in texts.items()}
    if history and wire.size_of(header := wire.history_header(history)) <= most:
        whole[Header.HISTORY] = header
    if wire.headers_size(whole) <= room:
        return whole
    fitted = {}
    for index, (name, text) in enumerate(texts.items()):
        if (share := room // (len(texts) - index) - len(name)) > 0:
            fitted[name] = clean(text, min(share, most))
            room -= len(name) + wire.size_of(fitted[name])
    return fitted
