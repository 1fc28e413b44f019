"""Passes over dead letters, each with a fault at another point, inside the adapter's own calls too.

A point is where Python can deliver a signal: the start of a function, or the return from one written in C. One pass
with no fault finds the points. Every pass removes a batch before its fault, so that it has something to finish.
"""

from __future__ import annotations

import gc
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, NamedTuple

from redeliver import DeadLetters, RedeliverError
from redeliver_contracts._guarantees import OWN_ERRORS, SAYS_SO
from redeliver_contracts._source import Source
from redeliver_contracts._tap import Step, id_of

__tracebackhide__ = True

BATCH = 3
LIMIT = 2 * BATCH
"""The letters that one pass is to take."""

BETWEEN = "the core"


class Interrupt(KeyboardInterrupt):
    """Not the Ctrl-C of whoever runs the tests."""


class Point(NamedTuple):
    call: str
    place: str
    visit: int


class Pass:
    """One pass on a connection of its own. It causes `fault` at `point`, if it comes by there."""

    def __init__(self, queue: Source, point: Point | None = None, fault: Callable[[], object] = lambda: None) -> None:
        self.point = point
        self.points: list[Point] = []
        self.read: list[str] = []
        self.removed: list[str] = []
        self.complete = False
        """It neither raised nor set `truncated`."""
        self._queue = queue
        self._fault = fault
        self._call = BETWEEN
        self._visits = Counter[tuple[str, str]]()
        self._browser: Any = None
        modules = [part.__module__ for part in type(queue.rig.adapter).__mro__]
        self._packages = {"redeliver", *(name.partition(".")[0] for name in modules)} - sys.stdlib_module_names

    def __repr__(self) -> str:
        if self.point is None:
            return "the pass with no fault"
        fault = "Ctrl-C" if self._fault is interrupt else "a lost connection"
        return f"the pass with {fault} in {self.point.call} at {self.point.place}"

    @property
    def struck(self) -> bool:
        return self.point in self.points

    def run(self, operation: Callable[[DeadLetters], int]) -> Pass:
        rig = self._queue.rig
        outcome: object = None

        def began() -> bool:
            """The broker may take a moment to see that the pass before has gone."""
            nonlocal outcome
            outcome = rig.at_once({"pass": lambda: self._attempt(operation)}, f"{self} ends")["pass"]
            return self.struck or not isinstance(outcome, RedeliverError | str)

        rig.wait(began, "a pass works after one that was cut short", lambda: repr(outcome), extra=rig.hooks.lease)
        rig.check(not isinstance(outcome, Exception) or isinstance(outcome, RedeliverError), OWN_ERRORS, outcome)
        if isinstance(outcome, int):
            self.complete = True
            rig.check(outcome == LIMIT, SAYS_SO, f"{self} took {outcome} of {LIMIT} letters, and said nothing")
        return self

    def _attempt(self, operation: Callable[[DeadLetters], int]) -> int | str | Interrupt:
        self.removed.clear()
        with self._queue.rig.tap(self._intercept, short_lease=True) as broker:
            letters = self._queue.through(broker).dead_letters()
            try:
                count = operation(letters)
            except (Interrupt, Exception) as error:
                if not _follows_an_interrupt(error):
                    raise
                self._stand_in_for_the_exit()
                return Interrupt()
            finally:
                sys.setprofile(None)
        return letters.truncated or count

    def _stand_in_for_the_exit(self) -> None:
        """A `close` that was itself interrupted leaves its connection to the end of the process."""
        if self.point and self.point.call == "close":
            with suppress(Exception):
                self._browser.close()
            gc.collect()

    def _intercept(self, step: Step) -> Any:
        self._call = step.name
        try:
            if step.name == "read":
                self._browser = step.target
                batch = self._browser.read(BATCH)
                self.read += [str(id_of(letter)) for letter in batch]
                return batch
            result = step.proceed()
        finally:
            self._call = BETWEEN
        if step.name == "remove":
            self.removed += [str(id_of(letter)) for letter in step.items]
            if not self.struck:
                sys.setprofile(self._visit)
        return result

    def _visit(self, frame: FrameType, event: str, argument: object) -> None:
        if event not in ("call", "c_return") or frame.f_globals.get("__name__", "").split(".")[0] not in self._packages:
            return
        if _is_beyond_help(frame.f_code, event, argument):
            return
        where = self._call, f"{frame.f_globals['__name__']}:{frame.f_lineno} ({event})"
        self._visits[where] += 1
        if self._visits[where] <= 2:  # A loop's second round stands for all later ones.
            self.points.append(Point(*where, self._visits[where]))
            if self.points[-1] == self.point:
                sys.setprofile(None)
                self._fault()

    def spread(self, call: str, count: int) -> Iterator[Point]:
        """So many of the points in a call, evenly spaced."""
        points = [point for point in self.points if point.call == call]
        count = min(count, len(points))
        return (points[(2 * number + 1) * len(points) // (2 * count)] for number in range(count))

    def first(self, call: str) -> list[Point]:
        return [point for point in self.points if point.call == call][:1]


def interrupt() -> None:
    raise Interrupt


def _is_beyond_help(code: CodeType, event: str, function: object) -> bool:
    """Whether no program can clean up after an exception here, so that it would say nothing about the adapter."""
    if code.co_name == "__del__":  # Python drops it.
        return True
    if event == "call":
        return code.co_name == "__exit__" or bool(code.co_flags & inspect.CO_GENERATOR)
    # From 3.14 `with` makes a plain call of `__enter__`. A signal can land after it and before the block is guarded,
    # and then any `with lock:` keeps its lock. Earlier versions neither report this point nor deliver a signal there.
    return getattr(function, "__name__", "") == "__enter__"


def _follows_an_interrupt(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, Interrupt) or _follows_an_interrupt(error.__context__))
