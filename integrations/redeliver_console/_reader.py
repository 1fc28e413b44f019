"""Reads dead letters from the broker for all tabs at once.

On several brokers a pass hides the letters from every other reader. So a source is read in one quick pass, and the
console's own passes take turns. A page that only refreshes itself causes one only if it has no letters, or not all.
"""

from __future__ import annotations

import contextlib
import secrets
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from starlette.exceptions import HTTPException

from redeliver import DeadLetter, DeadLetters
from redeliver._letters.text import explain_safely
from redeliver._letters.tries import tries
from redeliver.adapter import Stats
from redeliver_console._answers import Answer
from redeliver_console._sites import Source
from redeliver_console._snapshot import Snapshot

_MOST_KEPT = 12
_BATCH, _BATCH_BYTES = 500, 4 * 2**20
_PAUSES = (0.5, 1.5)
"""Seconds before each further try at a pass that missed letters."""

_QUICK = 2.0
_FRESH, _OLD = 30.0, 600.0
_LONGEST_PAUSE, _MOST_INCOMPLETE = 30, 5


class Stopped(Exception):
    """Ends a pass between two letters."""


class Scan:
    """One reading of a source. Its own thread writes the fields; `expected` changes also after an action."""

    def __init__(self, source: Source, expected: int | None, failures: int) -> None:
        self.id = secrets.token_hex(8)
        self.source = source
        self.snapshot = Snapshot()
        self.expected = expected
        """What the broker counts for as long as the snapshot is right."""

        self.failures = failures
        """How many scans in a row failed or missed letters."""

        self.waiting = True
        self.outdated = False
        self.unknown = False
        self.truncated: str | None = None
        self.error: str | None = None
        self.broker_was_down = False
        self.read_at = time.time()
        self.took = self.ended_at = 0.0
        self.stop = threading.Event()
        self.ended = threading.Event()

    @property
    def is_whole(self) -> bool:
        return self.ended.is_set() and not (self.error or self.truncated)

    @property
    def is_unsettled(self) -> bool:
        """Whether a page of it should follow later scans. Any other keeps its letters as they were shown."""
        if not self.ended.is_set() or self.error or not self.snapshot.count:
            return True
        return bool(self.truncated) and self.failures < _MOST_INCOMPLETE  # Some brokers never show more.

    def differs_from(self, dead: int | None) -> bool:
        expected = self.snapshot.count if self.expected is None else self.expected
        return self.outdated or dead not in (None, expected)

    def needs_repeating(self, stats: Answer[Stats], *, on_suspicion: bool) -> bool:
        """A long scan is not repeated for each new letter, or nobody could page through a list that grows.

        Letters can come and go while the count stays the same. `on_suspicion` repeats a quick scan for that too.
        """
        age = time.time() - self.read_at
        if stats.down and not self.error:  # An old copy is better than none.
            return False
        if self.error or self.unknown or self.outdated or age > _OLD:
            return True
        is_doubtful = bool(self.truncated) or self.differs_from(dead_in(stats)) or (on_suspicion and age > _FRESH)
        return self.took < _QUICK and is_doubtful

    def needs_mending(self, stats: Answer[Stats]) -> bool:
        """As `needs_repeating`, when nobody asked. It must leave other readers time between two passes."""
        rested = time.time() - self.ended_at
        if not self.is_unsettled:
            return False
        if stats.value is not None and (self.broker_was_down or self.unknown):
            return self.broker_was_down or rested > _QUICK
        if self.error or self.truncated:
            return bool(rested > min(2 ** (self.failures - 1), _LONGEST_PAUSE))
        return not stats.down and self.differs_from(dead_in(stats)) and rested > 5 * self.took


def dead_in(stats: Answer[Stats]) -> int | None:
    return None if stats.value is None else stats.value.dead


class Reader:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._scans: OrderedDict[str, Scan] = OrderedDict()
        """The least recently used first. A replaced one stays for the tabs that still show it."""

        self._latest: weakref.WeakValueDictionary[Source, Scan] = weakref.WeakValueDictionary()
        self._turns: weakref.WeakValueDictionary[object, threading.Semaphore] = weakref.WeakValueDictionary()
        self._actions: Counter[object] = Counter()

    def scan(self, source: Source, dead: int | None, *, again: Callable[[Scan], bool]) -> Scan:
        """The source's latest scan. A new one starts if there is none, or if `again` says so of one that has ended."""
        with self._lock:
            scan = self._latest.get(source)
            # A new scan would have to wait for a running action, and all tabs would be empty meanwhile.
            busy = self._actions[self._place(source)]
            if scan is not None and scan.id in self._scans and (busy or not scan.ended.is_set() or not again(scan)):
                self._scans.move_to_end(scan.id)
                return scan
            self._latest[source] = scan = Scan(source, dead, scan.failures if scan else 0)
            self._scans[scan.id] = scan
            while len(self._scans) > _MOST_KEPT:
                self._scans.popitem(last=False)[1].stop.set()
        threading.Thread(target=self._run, args=(scan,), name="redeliver-console-scan", daemon=True).start()
        return scan

    def find(self, id: str) -> Scan | None:
        with self._lock:
            if id in self._scans:
                self._scans.move_to_end(id)
            return self._scans.get(id)

    def shown(self, id: str) -> Scan:
        """The scan that a page was made from."""
        if (scan := self.find(id)) is None:
            raise HTTPException(409, "The console no longer has the list that you saw, so nothing was done. Reload it.")
        return scan

    def note_removed(self, source: Source, marks: Sequence[int] | None) -> None:
        """`None` if it is not known which letters are gone."""
        with self._lock:
            scans = [scan for scan in self._scans.values() if scan.source == source and not scan.waiting]
        for scan in scans:
            if marks is None or scan.snapshot.forget(marks) != len(marks):
                scan.outdated = True
            elif scan.expected is not None:
                scan.expected -= len(marks)

    @contextlib.contextmanager
    def acting(self, source: Source, stop: threading.Event) -> Iterator[None]:
        """An action's turn at the source's letters."""
        with self._lock:
            self._actions[self._place(source)] += 1
        try:
            with self._turn(source, stop):
                yield
        finally:
            with self._lock:
                self._actions -= Counter([self._place(source)])

    @contextlib.contextmanager
    def _turn(self, source: Source, stop: threading.Event) -> Iterator[None]:
        with self._lock:
            turn = self._turns.setdefault(self._place(source), threading.Semaphore())
        while not turn.acquire(timeout=0.1):
            if stop.is_set():
                raise Stopped
        try:
            yield
        finally:
            turn.release()

    def close(self) -> None:
        with self._lock:
            scans, self._scans = list(self._scans.values()), OrderedDict()
        for scan in scans:
            scan.stop.set()
        for scan in scans:
            scan.ended.wait(10)

    def _place(self, source: Source) -> object:
        """Sources may share a dead-letter destination."""
        named = source.policy and source.policy.dead_letter_for(source.name, source.subscription)
        return (source.site, named) if named else source

    def _run(self, scan: Scan) -> None:
        try:
            letters = scan.source.letters()
            scan.unknown = letters.exists() is False
            if not scan.unknown:
                for _ in tries_until(scan.stop, letters):
                    with self._turn(scan.source, scan.stop):
                        self._read(scan, letters)
            scan.truncated = letters.truncated
        except Stopped:
            scan.error = "the reading was stopped"
        except Exception as error:
            scan.error = explain_safely(error)
        finally:
            scan.waiting, scan.ended_at = False, time.time()
            scan.failures = scan.failures + 1 if scan.error or scan.truncated else 0
            scan.ended.set()

    def _read(self, scan: Scan, letters: DeadLetters) -> None:
        scan.waiting, scan.read_at = False, time.time()
        scan.snapshot.clear()
        batch: list[DeadLetter] = []
        size = 0
        each: Any = iter(letters)
        with contextlib.closing(each):  # At once, because that gives the broker its letters back.
            for letter in each:
                if scan.stop.is_set():
                    raise Stopped
                batch.append(letter)
                size += len(letter.message.body)
                if len(batch) >= _BATCH or size >= _BATCH_BYTES:
                    scan.snapshot.add(batch)
                    batch, size = [], 0
        scan.snapshot.add(batch)
        scan.took = time.time() - scan.read_at


def tries_until(stop: threading.Event, letters: DeadLetters) -> Iterator[None]:
    def wait(seconds: float) -> None:
        if stop.wait(seconds):
            raise Stopped

    return tries(letters, _PAUSES, wait)
