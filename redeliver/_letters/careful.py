"""A careful redrive: a sample, and then larger waves for as long as the letters stay away."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any, Literal, NoReturn, Protocol, TypeAlias

import attrs

from redeliver._errors import AuthenticationError, BrokerUnavailable, ConfigurationError, RedeliverError
from redeliver._letters import outlook
from redeliver._letters.groups import Cause, cause_of
from redeliver._letters.masking import Mask
from redeliver._letters.redrive import advice
from redeliver._letters.text import conceal, counted, plain
from redeliver._letters.watch import Verdict, Watch, about
from redeliver._message.records import DeadLetter
from redeliver._shared.clock import Clock
from redeliver.adapter import Adapter, Route, Stats

log = logging.getLogger("redeliver")

State: TypeAlias = Literal["sending", "watching", "done", "came_back", "unsure", "cancelled"]

_SAMPLE = 10
_POLL = 0.5
_RETRY_PAUSES = (0.5, 2.0, 5.0)  # Before each further try at a pass. Another reader often holds letters for a moment.
_LOOK_EVERY = 3.0
_SLOW_LOOK = 5.0
_SLACK, _SLACK_IN_THE_DARK = 3.0, 10.0  # For the last attempt and its copy. No count may show a slow one.
_EXAMPLES = 20
_FEW = 50  # One letter, and one in so many, may have a fault of its own. More show a common cause.


class RedriveStopped(RedeliverError):
    """Letters came back in a careful redrive, or it can't tell whether they will. None is lost.

    `sent` is how many it sent. `came_back` has up to 20 of those that failed again.
    """

    __module__ = "redeliver"
    sent: int = 0
    came_back: tuple[DeadLetter, ...] = ()


@attrs.frozen(kw_only=True)
class Report:
    """A careful redrive at one moment. The first two states pass, and the others are its end."""

    state: State = "sending"
    sent: int = 0
    stayed_away: int = 0
    came_back: int = 0
    examples: tuple[DeadLetter, ...] = ()
    """Some of those that came back."""

    text: str = ""
    """What it waits for, or how it ended and what to do next."""

    notes: tuple[str, ...] = ()
    """What it can't see, and what the redrive does to the order of keys."""

    @property
    def unknown(self) -> int:
        """How many may still come back."""
        return self.sent - self.stayed_away - self.came_back


def refuse_careful_to(careful: bool, to: str | None) -> None:
    if careful and to is not None:
        raise ConfigurationError(
            f"a careful redrive can't watch {to}, whose policy and dead letters it does not know; "
            "send a few there with a limit, and look at that source before you send the rest"
        )


class Wave:
    """The letters of one pass. It ends at the first that has no room, so that letters go in their order."""

    def __init__(self, route: Route, proven: Counter[Cause], most: float) -> None:
        self._route, self._proven = route, proven
        self._room = min(most, _size_after(proven.total()))
        self.causes: Counter[Cause] = Counter()
        self.letters: list[DeadLetter] = []
        """Without their bodies."""
        self.is_full = False
        self.discarded: DeadLetter | None = None

    def admits(self, letter: DeadLetter, is_wanted: Callable[[DeadLetter], object]) -> bool:
        """Each cause starts with a sample of its own: that one was mended says nothing about another."""
        cause = cause_of(letter)
        self.is_full = self.is_full or self.causes[cause] >= _size_after(self._proven[cause])
        if self.is_full or not is_wanted(letter):
            return False
        if outlook.is_discarded(self._route.policy, letter):
            self.is_full, self.discarded = True, letter
            return False
        self.causes[cause] += 1
        self.letters.append(attrs.evolve(letter, traceback=None, message=attrs.evolve(letter.message, body=b"")))
        self.is_full = len(self.letters) >= self._room
        return True


def _size_after(proven: int) -> int:
    """10, 40, 160, 200, and then half of all so far. So one wrong verdict sends 50 in all."""
    return min(_SAMPLE + 3 * proven, max(200, proven // 2))


class Passes(Protocol):
    """One redrive's passes over the letters."""

    @property
    def truncated(self) -> str | None: ...
    @property
    def kept(self) -> int: ...
    @property
    def notes(self) -> list[str]: ...
    def send(self, wave: Wave, on_sent: Callable[[int], None]) -> object: ...
    def returned(self) -> Generator[DeadLetter, None, None]: ...


class _Ended(Exception):
    pass


class CarefulRedrive:
    def __init__(
        self,
        passes: Passes,
        adapter: Adapter,
        route: Route,
        clock: Clock,
        on_report: Callable[[Report], object] | None,
        stop: threading.Event,
    ) -> None:
        self._passes, self._adapter, self._route, self._clock = passes, adapter, route, clock
        self._on_report, self._stop = on_report, stop
        self._report = Report()
        self._proven: Counter[Cause] = Counter()
        self._errors: Counter[str] = Counter()
        """Of the letters that came back."""
        self._now = clock.monotonic()
        self._longest_timed = self._look_took = 0.0

    def run(self, limit: int | None) -> Report:
        most = math.inf if limit is None else limit
        with contextlib.suppress(_Ended):
            if any(rule.discard for rule in self._route.policy.rules):
                self._note("the policy has a rule that discards, and a discarded message looks like a handled one")
            self._find_waits()
            while self._report.sent < most and self._next_wave(most - self._report.sent):
                pass
            if back := self._report.came_back:
                self._end(
                    "came_back",
                    f"It has finished, and {back:,} of the {self._report.sent:,} came back: {self._returns()}.",
                )
            proof = f" within {about(self._longest_timed)}" if self._longest_timed else ""
            self._end("done", f"None came back{proof}." if self._report.sent else "")
        return self._report

    def _next_wave(self, most: float) -> bool:
        """Whether there may be more to send."""
        before = [self._count()]
        while len(before) < 4 and any((before[0].ready, before[0].in_flight, before[0].waiting)):
            self._sleep(_POLL)  # A busy source's counts go up and down.
            before.append(self._count())
        wave, earlier = Wave(self._route, self._proven, most), self._report.sent
        self._tell(state="sending", text="Sending more." if earlier else "Sending a sample.")
        missed = self._until_whole(
            lambda: self._passes.send(wave, self._on_sent),
            enough=lambda: wave.is_full or bool(self._passes.kept),  # Every further pass would send those again.
            has_begun=lambda: bool(wave.letters),
        )
        self._report = self._with_notes(*self._passes.notes)
        if self._passes.kept:
            self._end("unsure", f"It stopped, because the broker {self._what_is_kept()}")
        if wave.letters:
            dead, back = before[-1].dead, self._report.came_back
            self._watch(wave, before, None if dead is None else dead - (self._report.sent - earlier))
            if self._report.came_back <= back:
                self._proven += wave.causes
            self._tell(stayed_away=self._report.sent - self._report.came_back)
            log.info("%d redriven letters of %s have stayed away", self._report.stayed_away, self._route.source)
        if wave.discarded is not None:
            self._end(
                "unsure",
                f"It stopped before {wave.discarded.message.id}, because the policy discards {_error(wave.discarded)}: "
                "if that is still the cause, the message is lost and looks handled. Save such letters first, and use "
                "a plain redrive, or leave them out with a filter.",
            )
        if missed and not wave.is_full:
            self._end("unsure", f"It stopped, because the broker did not show all letters: {missed}.")
        return wave.is_full

    def _watch(self, wave: Wave, before: list[Stats], dead: int | None) -> None:
        """Return only if all but a few of the wave have stayed away. `dead` is the count of letters if all do."""
        slack = _SLACK_IN_THE_DARK if before[-1].in_flight is None and not self._proven else _SLACK
        needs = 1.2 * outlook.time_to_fail(self._route.policy, wave.letters) + slack
        watch = Watch(before, needs, getattr(self._adapter, "counts_lag", 0.0), self._now)
        back = self._report.came_back
        allowed = 1 + min(self._report.sent // _FEW, back + len(wave.letters) // _FEW)
        if None in (before[-1].ready, before[-1].in_flight, before[-1].waiting):  # The others may just be slower.
            allowed = 0
        explained, look_at, counts_of_dead = dead, self._now, set()
        while (verdict := self._verdict(watch)) == "open":
            stats = watch.latest
            self._tell(state="watching", text=f"Watching {counted(len(wave.letters), 'message')}: {watch.doubt()}.")
            counts_of_dead.add(stats.dead)
            # Other messages' letters raise the count too, and a look reads them all.
            if stats.dead is not None and explained is not None and stats.dead > explained and self._now >= look_at:
                with contextlib.suppress(BrokerUnavailable):
                    self._look(allowed)
                explained, look_at = stats.dead, self._now + 2 * self._look_took + _LOOK_EVERY
            self._sleep(_POLL)
        stats = watch.latest
        # A count proves less than a look: somebody may remove as many as came back. So it only saves slow looks.
        is_still = dead is not None and counts_of_dead | {stats.dead} == {dead}
        missed = None
        if not (is_still and wave.is_full and self._look_took > _SLOW_LOOK):
            missed = self._until_whole(
                lambda: self._look(allowed), enough=lambda: _is_at_most(self._count().dead, dead)
            )
        if self._report.came_back > back and (missed or verdict == "stuck"):
            self._stop_at_returns()
        if verdict == "stuck":
            cure = "Check that the workers run and are not paused"
            if stats.ready is None:
                cure += ", and that `redeliver status` has counts (it may need admin_url)"
            self._end(
                "unsure",
                f"It can't tell what became of the last {len(wave.letters):,}, so it stopped: {watch.doubt()}. "
                f"{cure}; then run it again.",
            )
        if missed:
            self._end("unsure", f"It can't see whether any came back, so it stopped: {missed}.")
        if verdict == "timed":
            self._longest_timed = max(self._longest_timed, needs)
            counts = {"that workers hold": stats.in_flight, "that wait for a retry": stats.waiting}
            unseen = " or ".join(name for name, count in counts.items() if count is None)
            self._note(
                f"{f'the broker does not count messages {unseen}' if unseen else 'the source has other traffic'}, so "
                "this goes by the time that the policy and the letters' past give; a slower failure is seen late, or "
                "not at all"
            )

    def _verdict(self, watch: Watch) -> Verdict:
        if (verdict := watch.see(self._count(), self._now)) != "timed":
            return verdict
        self._find_waits()
        return watch.see(self._count(), self._now)

    def _look(self, allowed: int) -> None:
        """End the redrive if more than so many of its letters are back."""
        errors: Counter[str] = Counter()
        examples: list[DeadLetter] = []
        began = self._clock.monotonic()
        with contextlib.closing(self._passes.returned()) as letters:
            for letter in letters:
                errors[_error(letter)] += 1
                examples += [letter] * (len(examples) < _EXAMPLES)
        self._look_took = self._clock.monotonic() - began
        if (back := min(errors.total(), self._report.sent)) > self._report.came_back:  # A letter may be there twice.
            stayed_away = min(self._report.stayed_away, self._report.sent - back)
            self._report = attrs.evolve(self._report, came_back=back, examples=tuple(examples), stayed_away=stayed_away)
            self._errors = errors
            if back > allowed:
                self._stop_at_returns()

    def _stop_at_returns(self) -> NoReturn:
        self._end(
            "came_back",
            f"It stopped, because {self._report.came_back:,} came back so far: {self._returns()}. Mend the cause, and "
            "run it again. If the fault is their own, leave them out by age: they are now the newest letters.",
        )

    def _what_is_kept(self) -> str:
        return (
            f"may have kept {self._passes.kept:,} of the letters that were sent ({self._passes.truncated}). "
            "Another redrive sends those twice."
        )

    def _returns(self) -> str:
        kinds = ", ".join(f"{count:,} with {name}" for name, count in self._errors.most_common(3))
        first, mask = self._report.examples[0], Mask()
        said = f": {mask(first.error_message, 200)}" if first.error_message else ""
        return f"{kinds} (e.g. {first.message.id}{said}{'; *** hides a password' * mask.hid})"

    def _until_whole(
        self, make_pass: Callable[[], object], enough: Callable[[], bool], has_begun: Callable[[], bool] = lambda: False
    ) -> str | None:
        """Why even the last try missed letters, if it did."""
        for pause in (*_RETRY_PAUSES, None):
            try:
                make_pass()
            except BrokerUnavailable:  # Pulsar allows one reader at a time.
                if pause is None or has_begun():
                    raise
            else:
                if not (missed := self._passes.truncated) or enough():
                    return None
            if pause is not None:
                self._sleep(pause)
        return missed

    def _count(self) -> Stats:
        # An adapter that wraps another need not be a subclass.
        count: Callable[[Route], Stats] = getattr(self._adapter, "unfinished", self._adapter.stats)
        try:
            return count(self._route)
        except AuthenticationError:  # Counting may need a permission that redriving does not.
            return Stats()

    def _find_waits(self) -> None:
        if find := getattr(self._adapter, "find_waits", None):
            with contextlib.suppress(AuthenticationError):
                find(self._route)

    def _sleep(self, seconds: float) -> None:
        """A virtual clock does not move by itself, so the waits count too."""
        self._stop.wait(self._clock._real_wait(seconds))
        self._now = max(self._now + seconds, self._clock.monotonic())
        self._tell()

    def _on_sent(self, count: int) -> None:
        self._tell(sent=self._report.sent + count)

    def _note(self, note: str) -> None:
        if note not in self._report.notes:
            advice.warning(note)
            self._report = self._with_notes(note)

    def _with_notes(self, *notes: str) -> Report:
        return attrs.evolve(self._report, notes=tuple(dict.fromkeys((*self._report.notes, *notes))))

    def _tell(self, **changes: Any) -> None:
        self._report = attrs.evolve(self._report, **changes)
        if self._on_report is not None:
            self._on_report(self._report)
        if self._stop.is_set():
            unknown = self._report.unknown
            self._end(
                "cancelled", f"It was cancelled{f', and the last {unknown:,} may still come back' * bool(unknown)}."
            )

    def _end(self, state: State, text: str) -> NoReturn:
        if self._passes.kept and state == "cancelled":
            text += f" The broker {self._what_is_kept()}"
        if self._errors and state != "came_back":
            text += f" Before that, {self._report.came_back:,} came back: {self._returns()}."
        self._report = attrs.evolve(self._report, state=state, text=plain(conceal(text)))
        raise _Ended


def _error(letter: DeadLetter) -> str:
    return (letter.error_type or letter.reason)[:200]


def _is_at_most(count: int | None, most: int | None) -> bool:
    return count is not None and most is not None and count <= most
