"""What an adapter implements. Later releases add only methods that have a default."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from redeliver._errors import ConfigurationError
from redeliver._policy.policy import DEFAULT_SUBSCRIPTION
from redeliver.adapter._values import Backlog, Capabilities, Delivery, Finding, Outgoing, Route, Stats


class Adapter(abc.ABC):
    """One broker. `connect(url, **settings)` calls the constructor, which must fail within seconds if it can't connect.

    Any thread may call any method, and a call after a lost connection must try a new one. Raise only the library's
    exceptions: a worker backs off and tries again after `BrokerUnavailable` or `PublishError`, and any other ends it.

    Keep no connection in a module's globals, and close none in an `atexit` hook: a forked child would do so too.
    """

    capabilities: Capabilities = Capabilities()
    options_type: ClassVar[type | None] = None
    """A frozen class, if the adapter takes `options=`."""

    traceback_on_retries: ClassVar[bool] = False
    """Put `Header.TRACEBACK` on retries too, where the broker's convention has a place for it."""

    system: ClassVar[str | None] = None
    """OpenTelemetry's `messaging.system`. The default is the URL's scheme."""

    exact_listings: ClassVar[bool] = False
    """A pass over dead letters can't end early unnoticed, so it need not be checked against `stats`."""

    counts_lag: float = 0.0
    """Seconds by which `stats` may be behind. A careful redrive believes a zero only when it has lasted that long."""

    read_only_settings: ClassVar[Mapping[str, Any]] = {}
    """Commands that only look connect with these, where connecting would otherwise make something, such as a file."""

    @abc.abstractmethod
    def __init__(self, url: str, **settings: Any) -> None: ...

    @abc.abstractmethod
    def declare(self, route: Route) -> None:
        """Make the route's destinations, or attach to them. Raise `ConfigurationError` if the route can't work.

        A worker calls this again before each reconnect.
        """

    @abc.abstractmethod
    def send(self, destination: str, messages: Sequence[Outgoing]) -> Sequence[Exception | None]:
        """Send all, then wait (for a bounded time) for the broker's confirms. Raise only if nothing was sent.

        Return one result for each message, in order. A batch may hold the messages of many callers, so one bad message
        must not fail the others. Don't change the messages: they may be sent again.

        - `None`: the broker stored it.
        - `PublishError(text, at_fault="message")`, or `MessageTooLarge`: it was refused, and others would be taken.
        - `PublishError(text, at_fault="destination")`: any would be refused, as by a full queue; or it was never sent.
        - `PublishUnknown`: it was sent, and no answer came in time or the connection broke.

        Don't refuse one message with a `ConfigurationError`: the relay takes that for the destination's fault.
        """

    @abc.abstractmethod
    def consume(self, route: Route, prefetch: int) -> Consumer:
        """Start consuming the route's messages and retries. The engine asks for no more than `prefetch` at a time.

        With `Capabilities.resizes` it may ask for more later, after `Consumer.resize`. Messages that only wait in the
        worker don't count against `prefetch`. So if the broker's window is fixed, widen it, or tell your users how many
        waiting messages can be passed.
        """

    def send_retries(self, route: Route, copies: Sequence[Outgoing]) -> Sequence[Exception | None]:
        """As `send`, but only the route's own subscription may get these. Redrives come this way too."""
        return self.send(route.source, copies)

    def send_dead_letters(self, route: Route, copies: Sequence[Outgoing]) -> Sequence[Exception | None]:
        """As `send`. After `MessageTooLarge` the engine tries again with less of the error's text."""
        return self.send(route.dead_letter, copies)

    def browse(self, route: Route) -> Browser:
        """Open the route's dead letters. A destination that does not exist is empty.

        The default consumes them as a queue, holds up to 32,768 unacked, and releases those that stay.
        """
        if self.exists(route) is False:  # Consuming might make the queue.
            return _EmptyBrowser()
        queue = Route(source=route.dead_letter, dead_letter=route.dead_letter)
        return _ConsumingBrowser(self.consume(queue, 2**15))

    def read_record(self, route: Route, record: object) -> Delivery:
        """What another client has received on a guarded route. Never ack it: that client does.

        Return the `Delivery` that your own consumer would make of it.
        Raise `ConfigurationError`, naming the kinds that are taken, if it is none of them.
        """
        raise ConfigurationError(f"{type(self).__name__} declares guards, so it must implement read_record()")

    def capabilities_for(self, route: Route) -> Capabilities:
        """The capabilities of a declared route, where they depend on it."""
        return self.capabilities

    def dead_letter_name(self, source: str, subscription: str | None) -> str:
        """The broker's conventional dead-letter destination, for a policy that names none."""
        return f"{source}.dead" if subscription is None else f"{source}.{subscription}.dead"

    def canonical_name(self, destination: str) -> str:
        """One spelling for all names that mean the same destination."""
        return destination

    def canonical_subscription(self, source: str, subscription: str | None) -> str | None:
        """One spelling for all names, `None` included, that mean the same subscription. It decides whose a letter is.

        By default `None` and "redeliver" are one subscription only if `dead_letter_name` gives both the same name.
        """
        if subscription != DEFAULT_SUBSCRIPTION:
            return subscription
        same = self.dead_letter_name(source, None) == self.dead_letter_name(source, subscription)
        return None if same else subscription

    def explain(self, route: Route) -> Mapping[str, str]:
        """The destinations and native settings that the route maps to, for people. It changes nothing."""
        return {"source": route.source, "dead letters": route.dead_letter}

    def exists(self, route: Route) -> bool | None:
        """Whether the broker has the route's source or its dead letters, or `None` if unknown. It makes nothing."""
        return None

    def sources(self) -> Sequence[tuple[str, str | None]] | None:
        """Each source and subscription, without retry and dead-letter destinations. `None` if they can't be listed."""
        return None

    def letters_elsewhere(self, route: Route) -> Finding | None:
        """A sign that the source's dead letters are not in `route.dead_letter`, as in "some are in graveyard".

        `status` and the console ask before they show a count of 0. It changes nothing. With "failed" the count is
        unknown, which fails `status --max-dead`. Give "warning" if a healthy source may show the same sign.
        """
        return None

    def stats(self, route: Route) -> Stats:
        """Count the route's messages. It makes nothing, reads no message and disturbs no reader."""
        return Stats()

    def unfinished(self, route: Route) -> Stats:
        """The counts that a careful redrive watches, twice a second. It may try harder than `stats`, or count only the
        place where redrives and retries go. Where `ready` includes another state, give 0 for that, and not `None`.
        """
        return self.stats(route)

    def find_waits(self, route: Route) -> None:
        """Search for the places where retries wait, if that is too slow for `unfinished`. A careful redrive calls it
        at its start, and before it believes counts that can't prove that its messages are finished.
        """
        return None

    def check(self, route: Route) -> Sequence[Finding]:
        """Compare the broker's settings for a route with what production needs. It changes nothing."""
        return ()

    def span_attributes(self, route: Route, delivery: Delivery) -> Mapping[str, str | int]:
        """More of OpenTelemetry's attributes for an attempt's span, such as a partition. It must do no I/O."""
        return {}

    def usable_after_fork(self) -> bool:
        """Asked in a forked child, and the only call that an inherited adapter gets. It must take no inherited lock.

        With False the child connects again, with the same URL and settings. Return True only if the adapter holds no
        connection and no thread. Raise `ConfigurationError`, with the cure, if a child can't connect at all.
        """
        return False

    def close(self) -> None:  # noqa: B027
        """Drop all connections. Its consumers are closed by then."""


class Consumer(abc.ABC):
    """One worker's subscription. One thread, which runs no handlers, makes it and calls all but `wake` and `backlog`.

    After `BrokerUnavailable` from any method the engine closes it, forgets its deliveries and makes a new one.
    """

    keep_alive_interval: float = 1.0
    partly_stalled: str | None = None
    """Set this to the cause and the cure while some work can't move though the rest does. The worker is not ready."""

    @abc.abstractmethod
    def receive(self, limit: int, timeout: float) -> Sequence[Delivery]:
        """Return up to `limit` messages. Wait up to `timeout` seconds (maybe 0) for the first, and not for more.

        With `Capabilities.resizes`, take no more once the bodies come to 8 MiB.
        """

    @abc.abstractmethod
    def ack(self, deliveries: Sequence[Delivery]) -> None:
        """Remove these for good. They come in any order, and others between them may still be held."""

    @abc.abstractmethod
    def release(self, deliveries: Sequence[Delivery]) -> None:
        """Give these back unchanged, for any consumer to get. They come oldest first. This spends no attempt.

        `close` follows, except after `wanted_back` or with `Capabilities.hands_back`.
        """

    def wake(self) -> bool:
        """End the current `receive`, or else the next, without a wait; never block or raise. Return True if supported.

        Without this the engine calls `receive` with short timeouts while handlers run.
        """
        return False

    def resize(self, prefetch: int) -> bool:
        """From now on, let the broker hand over about this many unacked messages, and no fewer.

        Give back what the client has buffered beyond that. A consumer that fetches only what `receive` asks for has
        nothing to do. One that can't change, and is far from this size, returns False. The engine then lets its
        handlers end, and opens another. It may ask again with the same size.
        """
        return True

    def keep_alive(self, held: Sequence[Delivery]) -> None:  # noqa: B027
        """Exchange heartbeats and renew leases. Called every `keep_alive_interval` seconds, busy or idle."""

    def revoked(self) -> Sequence[Delivery]:
        """The deliveries that the broker took back since the last call, while the connection stayed up.

        The engine asks after each `receive` and `keep_alive`. It does not start, copy, ack or release these any more.
        """
        return ()

    def wanted_back(self) -> Sequence[Delivery]:
        """All held deliveries that another consumer is waiting for. The engine asks whenever it asks for `revoked`.

        It releases those that only wait, with no `close` to follow. Those that have started end as usual.
        """
        return ()

    def lost(self) -> int:
        """How many messages the broker is found to have deleted since the last call, before they were acked.

        The engine asks after each `keep_alive` and before `close`, and reports them. It must not wait or raise.
        """
        return 0

    def backlog(self) -> Backlog | None:
        """Ask the broker what waits for this consumer. With `None` the engine goes by `Adapter.stats`.

        The engine asks every 5 to 10 s while it has room and receives nothing, so this must be cheap. It asks on a
        second thread, beside any other call. Raise `BrokerUnavailable` only if the broker itself does not answer.

        Without `stats` either, no stall is noticed. `stats` can't tell that a consumer has no partition, so a broker
        with partitions needs this method. If one partition can be stuck while others flow, set `partly_stalled`.
        """
        return None

    def keep(self, delivery: Delivery, note: str) -> None:  # noqa: B027
        """Store a note with a message that waits unacked for its next attempt, if the broker can, and don't move it.

        This subscription's later deliveries of it have the note as `Header.NOTE`, so its count outlasts the worker.
        Where room is short, the note's first line is enough. That is digits and spaces, under 80 of them.
        """

    def reject(self, deliveries: Sequence[Delivery]) -> None:
        """Tell the broker that these failed. Only for `Capabilities.broker_retries`."""
        raise ConfigurationError(f"{type(self).__name__} declares broker_retries, so it must implement reject()")

    def close(self) -> None:  # noqa: B027
        """Flush the acks, give back whatever else the broker sent, and disconnect. The connection may be dead."""


class Browser(abc.ABC):
    """One pass over a dead-letter destination, by one thread. Whatever is not removed stays, even after a crash.

    Ctrl-C can arrive inside any call, and `close` then follows. So delete only the very letters that `remove` was
    given: never by their place, id or content, and never all up to a position.

    A lost or silent connection is not the end of the letters: raise `BrokerUnavailable`, or set `truncated`. A pass
    that saw fewer letters than `Adapter.stats` counts is taken for truncated too.
    """

    truncated: str | None = None
    """Set this to the cause and the cure if the broker may have ended the pass before the last letter."""

    counted: int | None = None
    """How much of `Stats.dead` the pass has covered, where that count is not one of letters."""

    still_readable: str | None = None
    """Set this by the end of `close` if other clients can still read removed letters. Say why, and until when."""

    @abc.abstractmethod
    def read(self, limit: int) -> Sequence[Delivery]:
        """The next letters, each once; none at the end. Earlier batches can no longer be removed, so forget them.

        For another writer's letter, fill in the `Header` fields that the broker's own convention gives.
        """

    @abc.abstractmethod
    def remove(self, letters: Sequence[Delivery]) -> int | None:
        """Delete these letters of the latest batch. If another pass took some first, return how many this one took."""

    def count_kept(self) -> int:
        """How many removed letters are still there; if any are, set `truncated` too. It comes last before `close`."""
        return 0

    @abc.abstractmethod
    def close(self) -> None:
        """Finish the removals and leave the rest for the next reader."""


class _EmptyBrowser(Browser):
    def read(self, limit: int) -> Sequence[Delivery]:
        return ()

    def remove(self, letters: Sequence[Delivery]) -> None:
        pass

    def close(self) -> None:
        pass


class _ConsumingBrowser(Browser):
    _QUIET = 0.5  # With no message for this long, the queue counts as read.

    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._held: dict[int, Delivery] = {}

    def read(self, limit: int) -> Sequence[Delivery]:
        self._consumer.keep_alive(list(self._held.values()))
        letters = self._consumer.receive(limit, self._QUIET)
        self._held.update((id(letter), letter) for letter in letters)
        if not letters and len(self._held) >= 2**15:
            self.truncated = "this adapter can pass over 32,768 letters at most; redrive or purge some to see the rest"
        return letters

    def remove(self, letters: Sequence[Delivery]) -> None:
        self._consumer.ack(letters)
        for letter in letters:
            del self._held[id(letter)]

    def close(self) -> None:
        try:
            if self._held:
                self._consumer.release(list(self._held.values()))
        finally:
            self._consumer.close()
