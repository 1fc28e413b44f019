"""The steps of a `dlq` command that changes letters: count, ask, act and report."""

from __future__ import annotations

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs

from redeliver import BrokerUnavailable, DeadLetter, PublishUnknown, RedeliverError, UnreadableMessage
from redeliver._cli._output import print_json, progress, say, warn
from redeliver._cli.dlq.selection import Selection
from redeliver._letters.identity import mark_of
from redeliver._letters.redrive import MOST_REPEATED
from redeliver._letters.text import conceal, counted, explain_safely, plain

_FEW = 10
_LOG_EVERY = 1.0


def count_chosen(selection: Selection, foreign: bool) -> tuple[Counter[int], list[str]]:
    """The marks of the chosen letters, and their ids if they are few."""
    counts: Counter[int] = Counter()
    ids: list[str] = []
    with selection.letters(foreign=foreign) as letters, progress("Counting", None) as advance:
        for count, letter in enumerate(letters, 1):
            counts[mark_of(letter)] += 1
            ids = [*ids, letter.message.id] if count <= _FEW else []
            if count % 100 == 0:
                advance(100)
    return counts, ids


def confirm(question: str, ids: list[str], done: str = "deleted") -> None:
    for name in ids:
        print(f"  {plain(name)}", file=sys.stderr)
    print(f"{plain(conceal(question))} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline() if sys.stdin else ""
    if not (answer.endswith("\n") and sys.stdin.isatty()):
        print(file=sys.stderr)
    if answer.strip().lower() not in ("y", "yes"):
        raise RedeliverError(f"nothing was {done}" + ("" if answer else "; with nobody to ask, pass --yes"))


@attrs.define
class Change:
    """One command's change, from its first batch to its last words."""

    selection: Selection
    doing: str
    did: str
    total: int | None
    may_repeat: int = attrs.field(default=0, kw_only=True)
    """How many may be sent and not yet removed."""

    saved_to: Path | None = attrs.field(default=None, kw_only=True)
    sent_to: str | None = attrs.field(default=None, kw_only=True)
    unwatched: int = attrs.field(default=0, init=False)
    """How many of a careful redrive may still come back."""

    is_watching: bool = attrs.field(default=False, init=False)
    _chosen: int = attrs.field(default=0, init=False)
    _done: int = attrs.field(default=0, init=False)
    _acted_on: int = attrs.field(default=0, init=False)
    _logged_at: float = attrs.field(factory=time.monotonic, init=False)
    _bar: Callable[[int], None] = attrs.field(init=False)

    def make(self, act: Callable[..., int], foreign: bool, *, missed: str | None = None) -> None:
        """`missed` is why the count that came before was incomplete."""
        selection = self.selection

        def where(letter: DeadLetter) -> bool:
            return self.note_choice(wanted(letter))

        with self.running():
            for _ in selection.tries() if selection.limit != 0 else ():
                # The chooser keeps foreign letters out in the view's place, so that it can count them.
                wanted, self._chosen = selection.chooser(foreign=foreign), 0
                act(where=where, include_foreign=True, limit=selection.limit, on_progress=self.advance)
                if self._chosen:  # A second pass would also take those that failed again, or that the broker has kept.
                    break
        gone = 0 if selection.view.truncated else max(self._chosen, self.total or 0) - self._done
        selection.view.truncated = selection.view.truncated or missed
        self.report()
        if gone > 0:
            warn(f"another redrive or purge took {gone:,} first; those may have been handled", "note", "dim")
        if kept := self._kept:
            warn(f"{kept:,} may be sent and still be letters; another redrive would deliver those twice")
        self.check()

    def note_choice(self, is_wanted: bool) -> bool:
        self._chosen += is_wanted
        return is_wanted

    @property
    def _kept(self) -> int:
        """How many were sent, and are still letters."""
        return self.selection.view._kept if self.may_repeat else 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            with progress(self.doing, self.total) as self._bar:
                yield
        except (Exception, KeyboardInterrupt) as error:
            if self.may_repeat:  # The broker may have kept letters of earlier batches too.
                self.may_repeat = max(self.may_repeat, self._chosen - self._done)
            if self.selection.as_json:
                repeats = {"may_repeat": self.may_repeat} if self.may_repeat else {}
                print_json(self._record() | repeats | {"error": explain_safely(error)})
            elif isinstance(error, UnreadableMessage):
                say(self._summary())
            elif self._done or isinstance(error, KeyboardInterrupt | BrokerUnavailable | PublishUnknown):
                say(f"{self.did} {counted(self._done, 'dead letter')} before it stopped{self._what_is_open()}")
            raise

    def advance(self, count: int) -> None:
        """A command that is killed has no last words, so a log gets the count as it goes."""
        self._done += count
        self._bar(count)
        before, self._acted_on = self._acted_on, self._done + self._kept
        is_due = time.monotonic() - self._logged_at >= _LOG_EVERY or self._acted_on - before >= MOST_REPEATED
        if is_due and not sys.stderr.isatty():
            repeats = self.may_repeat + self._kept
            risk = f"; a kill now may repeat up to {repeats:,}, and loses none" if self.may_repeat else ""
            warn(f"{self.did.lower()} {self._done:,} so far{risk}", "progress", "dim")
            self._logged_at = time.monotonic()

    def report(self, more: str = "", **fields: object) -> None:
        if self.selection.as_json:
            repeats = {"may_repeat": self._kept} if self._kept else {}
            print_json(self._record() | self.selection.misses_as_record() | repeats | fields)
        else:
            say(self._summary() + more)
        mention_foreign(self.selection)

    def check(self) -> None:
        self.selection.check_complete()
        if not self._done and self.selection.where.ids:
            raise RedeliverError(f"{self.selection.nothing()}; `redeliver dlq list` has their ids")

    def _record(self) -> dict[str, object]:
        view = self.selection.view
        stored = {"still_readable": view.still_readable} if view.still_readable else {}
        return {"count": self._done, "dry_run": False, "truncated": view.truncated, **stored}

    def _summary(self) -> str:
        target = "" if self.sent_to is None else f" to {self.sent_to}"
        saved = f" They are in {self.saved_to}." if self.saved_to and self._done else ""
        stored = " The broker still stores some of them." if self.selection.view.still_readable else ""
        return f"{self.did} {counted(self._done, 'dead letter')} of {self.selection.place}{target}.{saved}{stored}"

    def _what_is_open(self) -> str:
        unwatched = f" The last {self.unwatched:,} may still come back; see `redeliver dlq summary`." * bool(
            self.unwatched
        )
        if self.is_watching:
            return f".{unwatched}"
        if self.may_repeat:
            return (
                f"; run it again for the rest. None is lost, but up to {self.may_repeat:,} more may be sent and still "
                f"be letters, and would then be delivered twice, with the same id.{unwatched}"
            )
        saved = "" if self.saved_to is None else f" All that were deleted are in {self.saved_to}."
        return f", and perhaps more in the batch under way; run it again for the rest.{saved}"


def mention_foreign(selection: Selection) -> None:
    if selection.foreign_left:
        warn(f"left {counted(selection.foreign_left, 'foreign letter')} alone; see --include-foreign", "note", "dim")
