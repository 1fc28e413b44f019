"""One source's dead letters: list, redrive, save, purge and restore, a batch at a time."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Protocol

import attrs

from redeliver._errors import AuthenticationError, ConfigurationError, MessageTooLarge, UnreadableMessage
from redeliver._letters import resending
from redeliver._letters.careful import CarefulRedrive, RedriveStopped, Report, Wave, refuse_careful_to
from redeliver._letters.identity import is_read_by
from redeliver._letters.redrive import Redrive, advice
from redeliver._letters.saved_file import FilePath, LetterWriter, Saved, read_letters
from redeliver._letters.tally import Tally
from redeliver._message.records import DeadLetter, Message
from redeliver._policy.policy import RedeliveryPolicy
from redeliver._shared import arguments
from redeliver._shared.callables import check_callable
from redeliver._shared.clock import Clock
from redeliver.adapter import Adapter, Browser, Delivery, Outgoing, Route

log = logging.getLogger("redeliver")

_BATCH, _BATCH_BYTES = 200, 8 * 2**20
_Chosen = Sequence[tuple[Delivery, DeadLetter]]
_Results = Sequence[Exception | None]


class _Broker(Protocol):
    """What the broker that makes this view lends it."""

    _clock: Clock

    @property
    def _adapter(self) -> Adapter: ...
    def _check_open(self) -> None: ...
    def _route(self, source: str, subscription: None, policy: RedeliveryPolicy | None, options: object) -> Route: ...


def _check_function(_: object, field: attrs.Attribute[Any], function: Any) -> None:
    if function is not None:
        check_callable(field.name, function, plain=True)


@attrs.frozen
class _Request:
    """The arguments that all passes take."""

    where: Callable[[DeadLetter], object] | None = attrs.field(validator=_check_function)
    limit: int | None
    include_foreign: bool
    on_progress: Callable[[int], object] | None = attrs.field(validator=_check_function)
    earlier: int = 0
    """How many letters the earlier passes of the same action took."""

    def __attrs_post_init__(self) -> None:
        if self.limit is not None:
            arguments.count("limit", self.limit, least=0)


class DeadLetters:
    """Made by `Broker.dead_letters`. Iterating consumes nothing, and includes the letters that name no source."""

    def __init__(self, broker: _Broker, route: Route) -> None:
        self._broker = broker
        self._route = route
        self._lingering: str | None = None
        self._kept = 0
        """How many letters the latest pass acted on, and the broker then did not remove."""

        self.truncated: str | None = None
        """Why the latest pass is known to have missed letters, or else `None`. That raises nothing, so check it."""

        self.still_readable: str | None = None
        """Why the broker's own clients can still read what the latest purge removed, where that is known."""

    def __repr__(self) -> str:
        return f"<DeadLetters of {self._route.source!r} in {self._route.dead_letter!r}>"

    def __iter__(self) -> Iterator[DeadLetter]:
        with self._browse() as (browser, tally):
            while batch := tally.read(browser, _BATCH):
                yield from (letter for _, letter in self._own(batch, include_foreign=True))
            self.truncated = browser.truncated

    def exists(self) -> bool | None:
        """Whether the broker has this source or its dead letters, or `None` if it can't say. It makes nothing."""
        try:
            return self._adapter.exists(self._route)
        except AuthenticationError:  # A user may be allowed to read the letters, and not to look around.
            return None

    def redrive(
        self,
        *,
        where: Callable[[DeadLetter], object] | None = None,
        limit: int | None = None,
        include_foreign: bool = False,
        rate: float | None = None,
        on_progress: Callable[[int], object] | None = None,
        edit: Callable[[DeadLetter], Message] | None = None,
        to: str | None = None,
        careful: bool = False,
    ) -> int:
        """Return letters to the subscription that failed them, with a fresh budget, and count them.

        Each is taken once, and removed only after its copy is confirmed. A kill or an outage loses none, but up to 200
        may be delivered twice. A message goes behind the later ones of its key.

        `where` chooses letters, and `limit` is the most to take. Those that name no source are taken only with
        `include_foreign`. `rate` is the most a second. `on_progress` gets the count of each batch. `edit` gives the
        message to send in a letter's place, under the letter's id.

        `to` is another source, all of whose subscriptions get the messages, with their ids. If `Broker.sources` does
        not list it, it is declared as a worker with no subscription would do, and a warning is logged if it is new.
        So on Pulsar and RabbitMQ, set `admin_url` first, or a topic with named subscriptions gains an idle one.

        With `careful` it sends 10, waits until the running workers have finished with them, and sends more only while
        they stay away. It goes by the policy that this view was made with, so give it the workers' own. It raises
        `RedriveStopped` if it can't tell, or if any came back: at once, or at the end if they are few.
        """
        request = _Request(where, limit, include_foreign, on_progress)
        arguments.check_type("careful", careful, bool)
        refuse_careful_to(careful, to)
        if not careful:
            return self._send(request, self._start(rate, edit, to))
        report = self._send_carefully(request, rate, edit, None, threading.Event())
        if report.state == "done":
            return report.sent
        stop = RedriveStopped(f"a careful redrive of {self._route.source} has sent {report.sent:,}. {report.text}")
        stop.sent, stop.came_back = report.sent, report.examples
        raise stop

    def purge(
        self,
        *,
        where: Callable[[DeadLetter], object] | None = None,
        limit: int | None = None,
        include_foreign: bool = False,
        on_progress: Callable[[int], object] | None = None,
        save: FilePath | None = None,
    ) -> int:
        """Delete letters for good, and count them. With `save`, each is first written and synced to that new file.

        Letters that can't be saved whole then stay, and `UnreadableMessage` is raised at the end. The other arguments
        are those of `redrive`.
        """
        request = _Request(where, limit, include_foreign, on_progress)
        self.still_readable = self._lingering = None
        try:
            if save is None:
                return self._take(request, lambda chosen: [None] * len(chosen), "deleted")
            return self._save(request, save, remove=True)
        finally:
            if self._lingering is not None:
                self.still_readable = self._lingering
                advice.warning("%s", self.still_readable)

    def save(
        self,
        file: FilePath,
        *,
        where: Callable[[DeadLetter], object] | None = None,
        limit: int | None = None,
        include_foreign: bool = False,
        on_progress: Callable[[int], object] | None = None,
    ) -> int:
        """Write letters to a new file that `restore` reads, and count them. They stay on the broker too.

        If some can't be saved whole, the file has all the others, and `UnreadableMessage` is raised.
        """
        return self._save(_Request(where, limit, include_foreign, on_progress), file, remove=False)

    def restore(self, file: FilePath, *, on_progress: Callable[[int], object] | None = None) -> int:
        """Make dead letters of this source from a saved file, and count them. A damaged file adds none."""
        if on_progress is not None:
            check_callable("on_progress", on_progress, plain=True)
        adapter, count = self._adapter, 0
        if sum(len(batch) for batch in self._batches_in(file, advice.warning)):
            adapter.declare(self._route)
        for batch in self._batches_in(file, lambda warning: None):
            results = adapter.send_dead_letters(self._route, batch)
            done = sum(error is None for error in results)
            count += done
            if done and on_progress is not None:
                on_progress(done)
            for error in filter(None, results):
                error.add_note(f"{count:,} dead letters were restored before this; the file is unchanged")
                raise error
        return count

    @property
    def _adapter(self) -> Adapter:
        self._broker._check_open()
        return self._broker._adapter

    def _batches_in(self, file: FilePath, warn: Callable[[str], object]) -> Iterator[list[Outgoing]]:
        capabilities = self._adapter.capabilities
        batch: list[Outgoing] = []
        size = 0
        owners: set[tuple[str, str | None]] = set()
        for place, saved in read_letters(file, warn):
            if (message := saved.letter.message).source is not None:
                owners.add((message.source, message.subscription))
            try:
                batch.append(resending.restored(saved, self._route, capabilities))
            except MessageTooLarge as error:
                raise MessageTooLarge(f"{place}: {error}") from None
            size += len(message.body)
            if len(batch) >= _BATCH or size >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch
        if len(owners) > 1:
            names = " and ".join(sorted(f"{source} ({name})" if name else source for source, name in owners)[:5])
            warn(f"the file has letters of {names}; all become letters of {self._route.source}")

    def _start(self, rate: float | None, edit: Callable[[DeadLetter], Message] | None, to: str | None) -> Redrive:
        adapter, route = self._adapter, self._route
        other = None if to is None else self._other_source(to)

        def prepare() -> None:
            return adapter.declare(route) if other is None else self._make_room_in(other)

        to = None if other is None else other.source
        return Redrive(adapter, route, self._broker._clock, prepare=prepare, rate=rate, edit=edit, to=to)

    def _send(self, request: _Request, redrive: Redrive, enough: Callable[[], bool] = lambda: False) -> int:
        def is_new(delivery: Delivery) -> bool:
            return not redrive.has_sent(delivery)  # Taking that again would never end.

        return self._take(request, redrive.send, "redriven", size=redrive.batch_size, admit=is_new, enough=enough)

    def _send_carefully(
        self,
        request: _Request,
        rate: float | None,
        edit: Callable[[DeadLetter], Message] | None,
        on_report: Callable[[Report], object] | None,
        stop: threading.Event,
    ) -> Report:
        passes = _CarefulPasses(self, request, self._start(rate, edit, None))
        careful = CarefulRedrive(passes, self._adapter, self._route, self._broker._clock, on_report, stop)
        report = careful.run(request.limit)
        self.truncated = None if report.state == "done" else report.text
        if self.truncated is not None:
            log.warning("a careful redrive of %s has sent %d. %s", self._route.source, report.sent, report.text)
        return report

    def _other_source(self, name: str) -> Route | None:
        """The route to declare for `to`, or `None` if that is this very source."""
        route = self._broker._route(name, None, None, None)
        canonical = self._adapter.canonical_name
        if canonical(name) == canonical(self._route.dead_letter):
            raise ConfigurationError(f"to is {name!r}, where the letters are now; name a source that workers read")
        return None if canonical(name) == canonical(self._route.source) else route

    def _make_room_in(self, route: Route) -> None:
        """A topic with no subscription drops what it gets. So in doubt it is given one, though that may stay idle."""
        adapter = self._adapter
        name, listed = adapter.canonical_name(route.source), None
        with contextlib.suppress(AuthenticationError):
            listed = adapter.sources()
        if not any(adapter.canonical_name(source) == name for source, _ in listed or ()):
            is_new = listed is not None or DeadLetters(self._broker, route).exists() is False
            adapter.declare(route)
            if is_new:
                advice.warning("no worker has read %s yet, so the messages wait there; check its name", route.source)

    def _save(self, request: _Request, path: FilePath, *, remove: bool) -> int:
        left, example = 0, ""

        def write(chosen: _Chosen) -> _Results:
            writer.add([Saved(letter, resending.adapter_headers(found.headers)) for found, letter in chosen])
            return [None] * len(chosen)

        def is_whole(delivery: Delivery) -> bool:
            """What the adapter can't read would be missing from the file."""
            nonlocal left, example
            if delivery.unreadable is None:
                return True
            letter = resending.read(delivery)
            if request.where is None or request.where(letter):
                left, example = left + 1, example or f"{letter.message.id}: {delivery.unreadable}"
            return False

        with contextlib.closing(LetterWriter(path)) as writer:
            count = self._take(request, write, "saved", admit=is_whole, remove=remove)
        if left and count != request.limit:
            raise UnreadableMessage(
                f"{left:,} of the letters can't be saved whole, and stayed on the broker and out of the file "
                f"({example}); purge those without saving, or use the broker's own tools"
            )
        return count

    def _take(
        self,
        request: _Request,
        act: Callable[[_Chosen], _Results],
        verb: str,
        *,
        size: int = _BATCH,
        admit: Callable[[Delivery], bool] = lambda delivery: True,
        remove: bool = True,
        enough: Callable[[], bool] = lambda: False,
    ) -> int:
        """Act on each batch of chosen letters, and only then remove those for which that worked."""
        where, most = request.where, math.inf if request.limit is None else request.limit
        count = 0
        with self._browse() as (browser, tally):
            while count + self._kept < most and not enough() and (batch := tally.read(browser, size)):
                chosen: list[tuple[Delivery, DeadLetter]] = []
                for delivery, letter in self._own(batch, include_foreign=request.include_foreign):
                    has_room = count + self._kept + len(chosen) < most
                    if has_room and admit(delivery) and (where is None or where(letter)):
                        chosen.append((delivery, letter))
                results = act(chosen) if chosen else []
                if done := [pair[0] for pair, error in zip(chosen, results, strict=True) if error is None]:
                    kept_before = self._kept
                    taken = self._remove(browser, done) if remove else len(done)
                    count += taken
                    tally.removed += len(done) if remove else 0
                    log.info("%d dead letters of %s are %s so far", request.earlier + count, self._route.source, verb)
                    if (taken or self._kept > kept_before) and request.on_progress is not None:
                        request.on_progress(taken)
                for error in filter(None, results):
                    error.add_note(f"{request.earlier + count:,} dead letters were {verb} before this; none is lost")
                    raise error
            if count + self._kept < most and not enough():  # At its limit, it has missed nothing that was asked for.
                self.truncated = browser.truncated
        return count

    def _remove(self, browser: Browser, letters: Sequence[Delivery]) -> int:
        before = browser.truncated
        told = browser.remove(letters)
        taken = told if type(told) is int else len(letters)
        if browser.truncated != before or self.truncated:  # The broker kept some. Otherwise a rival took them.
            self.truncated = browser.truncated
            self._kept += len(letters) - taken
        return taken

    def _own(self, batch: Sequence[Delivery], *, include_foreign: bool) -> Iterator[tuple[Delivery, DeadLetter]]:
        adapter = self._adapter
        for delivery in batch:
            letter = resending.read(delivery)
            source, subscription = letter.message.source, letter.message.subscription
            if include_foreign if source is None else is_read_by(adapter, self._route, source, subscription):
                yield delivery, letter

    @contextlib.contextmanager
    def _browse(self) -> Iterator[tuple[Browser, Tally]]:
        self.truncated = browser = None
        self._kept = 0
        try:
            tally = Tally(self._adapter, self._route)
            with contextlib.closing(self._adapter.browse(self._route)) as browser:
                yield browser, tally
                before = browser.truncated
                self._kept += getattr(browser, "count_kept", int)()
            if browser.truncated != before:  # Closing finishes the removals, and may find that some failed.
                self.truncated = browser.truncated
            self.truncated = self.truncated or tally.missed()
        except GeneratorExit:  # The caller has read all that it wanted.
            raise
        except BaseException as error:
            self.truncated = f"{type(error).__name__} ended the pass"
            raise
        finally:
            self._lingering = getattr(browser, "still_readable", None)
        if self.truncated is not None:
            log.warning("some dead letters of %s may not have been read: %s", self._route.source, self.truncated)


def redrive_carefully(
    letters: DeadLetters,
    *,
    where: Callable[[DeadLetter], object] | None = None,
    limit: int | None = None,
    include_foreign: bool = False,
    rate: float | None = None,
    on_progress: Callable[[int], object] | None = None,
    on_report: Callable[[Report], object] | None = None,
    stop: threading.Event | None = None,
) -> Report:
    """`redrive(careful=True)` for our own tools, which show its progress, can cancel it, and get its end as a report.

    It makes many passes, but never asks `where` again about a letter that it has accepted.
    """
    request = _Request(where, limit, include_foreign, on_progress)
    return letters._send_carefully(request, rate, None, on_report, stop or threading.Event())


@attrs.define
class _CarefulPasses:
    _view: DeadLetters
    _request: _Request
    _redrive: Redrive
    _sent: int = 0

    @property
    def truncated(self) -> str | None:
        return self._view.truncated

    @property
    def kept(self) -> int:
        return self._view._kept

    @property
    def notes(self) -> list[str]:
        return self._redrive.notes

    def send(self, wave: Wave, on_sent: Callable[[int], None]) -> None:
        request = self._request

        def admits(letter: DeadLetter) -> bool:
            return wave.admits(letter, request.where or (lambda letter: True))

        def on_progress(count: int) -> None:
            self._sent += count
            if request.on_progress is not None:
                request.on_progress(count)
            on_sent(count)

        of_wave = attrs.evolve(request, where=admits, limit=None, on_progress=on_progress, earlier=self._sent)
        self._view._send(of_wave, self._redrive, lambda: wave.is_full)

    def returned(self) -> Generator[DeadLetter, None, None]:
        with self._view._browse() as (browser, tally):
            while batch := tally.read(browser, _BATCH):
                yield from map(resending.read, filter(self._redrive.has_sent, batch))
            self._view.truncated = browser.truncated
