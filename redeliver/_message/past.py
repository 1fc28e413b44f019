"""What has happened to a message so far. A copy carries it in headers, and a message that stays put in a note."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, assert_never

import attrs

from redeliver._message import wire
from redeliver._message.error_text import ErrorText, clean
from redeliver._message.records import Message
from redeliver._policy.decision import Decision
from redeliver.adapter._headers import Header

_LATEST = 4


@attrs.frozen(kw_only=True)
class Past:
    """Times are seconds since the epoch."""

    failures: int = 0
    first_failed_at: float | None = None
    deferred_at: float | None = None
    """When the attempt that is still to be made was first deferred."""

    sent_back_at: float | None = None
    """When its latest wait began."""

    last_error: str | None = None
    history: wire.History = ()

    def after(self, decision: Decision, error: ErrorText, now: float) -> Past:
        match decision.action:
            case "defer":
                return attrs.evolve(self, deferred_at=min(self.deferred_at or now, now), sent_back_at=now)
            case "retry" | "dead_letter" | "discard":
                since = self.first_failed_at or (decision.reason == "expired" and self.deferred_at) or now
                failure = self.failures + 1, int(wire.millis(now)), error.type, clean(error.message, 200)
                first, *later = (*self.history, failure)
                return Past(
                    failures=self.failures + 1,
                    first_failed_at=min(since, now),
                    last_error=error.summary,
                    history=(first, *later[-_LATEST:]),
                )
            case _:
                assert_never(decision.action)


def read_past(message: Message, headers: Mapping[str, Any]) -> Past:
    due, delay = wire.read_time(headers.get(Header.DUE)), wire.read_time(headers.get(Header.DELAY))
    return Past(
        sent_back_at=due and delay and due - delay,
        failures=message.attempt - 1,
        first_failed_at=wire.read_time(headers.get(Header.FIRST_FAILED_AT)) if message.attempt > 1 else None,
        deferred_at=None if Header.REASON in headers else wire.read_time(headers.get(Header.DEFERRED_AT)),
        last_error=message.last_error,
        history=wire.read_history(wire.text(headers.get(Header.HISTORY))),
    )


@attrs.frozen
class Note:
    """For a message that waits in a worker, with no copy. The first line of its text has all but the errors."""

    past: Past
    written_at: float
    delay: float

    def __str__(self) -> str:
        past = self.past
        times = (past.first_failed_at or 0, past.deferred_at or 0, self.written_at, self.delay)
        errors = json.dumps([past.last_error, wire.history_header(past.history)])
        return f"{past.failures} {' '.join(map(wire.millis, times))}\n{errors}"

    def wait_left(self, now: float) -> float:
        """Never more than the whole delay, whatever the clocks say."""
        return min(self.written_at + self.delay - now, self.delay)


def read_note(text: str | None, past: Past) -> Note | None:
    """`past` is what the headers say. It stands in for the errors, if the note has lost them."""
    numbers, _, errors = (text or "").partition("\n")
    try:
        count, *times = numbers.split(" ")
        first_failed_at, deferred_at, written_at, delay = map(wire.read_time, times)
        last_error, history = map(wire.text, json.loads(errors)) if errors else (past.last_error, None)
    except (ValueError, TypeError, RecursionError):
        return None
    failures = wire.whole_number(count)
    if failures is None or failures < past.failures or written_at is None or delay is None:
        return None
    noted = Past(
        failures=failures,
        first_failed_at=first_failed_at or None,
        deferred_at=deferred_at or None,
        sent_back_at=written_at,
        last_error=last_error,
        history=wire.read_history(history) or past.history,
    )
    return Note(noted, written_at, delay)
