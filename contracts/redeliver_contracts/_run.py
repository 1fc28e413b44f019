"""A running worker, with a record of its handler's calls and its events."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from redeliver import Broker, Event, Failure, Listener, Message
from redeliver_contracts._guarantees import DELIVERED, EXACT_BUDGET, NEVER_EARLY, NO_DUPLICATES, NO_LOSS
from redeliver_contracts._harness import Harness

__tracebackhide__ = True

CLOCK_SLACK = 0.01
"""Due times are whole milliseconds of the wall clock, which may also be slewed during a wait."""


@attrs.define(repr=False)
class Call:
    message: Message
    started: float
    ended: float | None = None
    returned: bool = False

    @property
    def id(self) -> str:
        return str(self.message.id)

    def __repr__(self) -> str:
        return f"{self.id}#{self.message.attempt}"


class Run:
    def __init__(
        self,
        rig: Harness,
        broker: Broker,
        source: str,
        behaviour: Callable[[Message], object],
        *,
        decode: Callable[[bytes], Any] | None = None,
        on_error: Callable[[Failure], None] | None = None,
        on_event: Callable[[Event], None] | None = None,
        **settings: Any,
    ) -> None:
        self.calls: list[Call] = []
        self._events: list[Event] = []
        self._rig = rig
        self._stopped = False

        def handle(message: Message) -> None:
            call = Call(message, time.monotonic())
            self.calls.append(call)
            try:
                behaviour(message)
                call.returned = True
            finally:
                call.ended = time.monotonic()

        def record(event: Event) -> None:
            self._events.append(event)
            if on_event:
                on_event(event)

        self.worker = broker.worker(
            source,
            Listener(handle, decode=decode, on_error=on_error),
            state_dir=rig.state_dir,
            on_event=record,
            **settings,
        )
        self.worker.__enter__()
        rig.cleanup.callback(self.stop)
        rig.witnesses.append(self)

    def stop(self, timeout: float | None = None) -> None:
        """Stop gracefully, and raise the error that ended the worker, if one did."""
        if not self._stopped:
            self._stopped = True
            self.worker.stop(timeout=timeout or self._rig.hooks.patience)
            self.worker.__exit__(None, None, None)

    @property
    def broken(self) -> bool:
        return not self._stopped and not self.worker.health().alive

    def account(self) -> str:
        kinds = dict(Counter(event.kind for event in self.events()))
        return f"{len(self.calls)} calls (id#attempt) ending {self.calls[-12:]}; events {kinds}; {self.worker.health()}"

    def events(self, *kinds: str) -> list[Event]:
        return [event for event in self._events[:] if not kinds or event.kind in kinds]

    def ids(self, *kinds: str) -> list[str]:
        return [str(event.message.id) for event in self.events(*kinds) if event.message]

    def calls_of(self, id: str) -> list[Call]:
        return [call for call in self.calls[:] if call.id == id]

    def attempts(self, id: str) -> list[int]:
        return [call.message.attempt for call in self.calls_of(id)]

    def expect(self, kind: str, count: int, guarantee: str, *, extra: float = 0.0) -> None:
        self._rig.wait(
            lambda: len(self.events(kind)) >= count,
            guarantee,
            lambda: f"{len(self.events(kind))} of {count} {kind!r} events",
            extra=extra,
        )

    def expect_call(self, id: str, guarantee: str = DELIVERED) -> Message:
        self._rig.wait(lambda: self.calls_of(id), guarantee, lambda: f"no call for {id}")
        return self.calls_of(id)[0].message

    def expect_ended(self, ids: Iterable[str], guarantee: str = NO_LOSS, *, extra: float = 0.0) -> None:
        self._expect_all(set(ids), lambda: self.ids("handled", "dead_letter"), guarantee, extra)

    def expect_returned(self, ids: Iterable[str], guarantee: str = NO_LOSS) -> None:
        """For use after a fault, when an ack may have arrived although no event told of it."""
        lease = self._rig.hooks.lease
        self._expect_all(set(ids), lambda: [call.id for call in self.calls[:] if call.returned], guarantee, lease)

    def _expect_all(self, wanted: set[str], done: Callable[[], list[str]], guarantee: str, extra: float) -> None:
        def missing() -> list[str]:
            return sorted(wanted.difference(done()))

        self._rig.wait(
            lambda: not missing(), guarantee, lambda: f"{len(missing())} unfinished: {missing()[:10]}", extra=extra
        )

    def expect_schedule(self, id: str, delays: Sequence[float]) -> None:
        """The message had one call more than there are delays, and each wait was at least its delay."""
        budget = len(delays) + 1
        self._rig.wait(
            lambda: id in self.ids("handled", "dead_letter") or len(self.calls_of(id)) > budget,
            EXACT_BUDGET,
            lambda: f"{id} is neither handled nor dead-lettered, with attempts {self.attempts(id)}",
            extra=sum(delays),
        )
        self._rig.equal(self.attempts(id), list(range(1, budget + 1)), EXACT_BUDGET)
        calls = self.calls_of(id)
        for before, after, delay in zip(calls, calls[1:], delays, strict=False):
            waited = after.started - (before.ended or after.started)
            self._rig.check(waited >= delay - CLOCK_SLACK, NEVER_EARLY, f"{after} after {waited:.3f} s of {delay:g} s")

    def expect_no_duplicates(self, *others: Run, guarantee: str = NO_DUPLICATES) -> None:
        counts = Counter(repr(call) for run in (self, *others) for call in run.calls[:])
        twice = [call for call, count in counts.items() if count > 1]
        self._rig.check(not twice, guarantee, f"{len(twice)} came more than once: {twice[:10]}")
