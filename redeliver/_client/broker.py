"""`connect`, and what a user does with a broker."""

from __future__ import annotations

import contextvars
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, Self, runtime_checkable

import attrs

from redeliver._client.connection import Connection
from redeliver._client.lifespans import Lifespan
from redeliver._client.listener import Listener
from redeliver._client.publishing.publisher import Publisher
from redeliver._errors import ConfigurationError, PolicyError
from redeliver._guard.guard import Guard
from redeliver._letters.identity import is_read_by
from redeliver._letters.view import DeadLetters
from redeliver._message import properties as _properties
from redeliver._message.records import Event, Message
from redeliver._policy.policy import RedeliveryPolicy
from redeliver._shared import arguments, outgoing, threads
from redeliver._shared.clock import Clock
from redeliver._shared.durations import Duration, show
from redeliver._shared.urls import scheme_of
from redeliver._telemetry.tally import Tally
from redeliver._worker.lifetime import Host, Listening
from redeliver._worker.settings import Batch, Breaker, ContextOf, OnDeadLetter, WorkerSettings
from redeliver._worker.worker import Worker
from redeliver.adapter import Adapter, Capabilities, Outgoing, Route, Stats

_DEFAULT_POLICY = RedeliveryPolicy()


def connect(url: str, **settings: Any) -> Broker:
    """Connect to the broker that the URL's scheme names. `settings` go to its adapter."""
    return Broker(Connection(url, settings), settings.get("clock") or Clock())


@runtime_checkable
class _App(Protocol):
    """An `App`, which is built on this module."""

    def _workers_on(self, broker: Broker) -> Worker: ...


class Broker:
    """Made by `connect`. Any thread may use it. Closing it stops its workers first."""

    def __init__(self, connection: Connection, clock: Clock) -> None:
        self._connection = connection
        self._url = connection.url
        self._clock = clock
        self._host = Host(connection, clock)
        self._publisher = Publisher(connection, clock)
        self._workers: weakref.WeakValueDictionary[int, Worker] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        return f"<Broker {self._url}>"

    @property
    def url(self) -> str:
        """The URL, with its password hidden."""
        return self._url

    @property
    def capabilities(self) -> Capabilities:
        return self._adapter.capabilities

    def publish(
        self,
        destination: str,
        body: bytes | str,
        *,
        headers: Mapping[str, Any] | None = None,
        key: str | None = None,
        id: str | None = None,
        content_type: str | None = None,
        properties: Mapping[str, Any] | None = None,
        delay: Duration | None = None,
    ) -> str:
        """Send one message, and return its id once the broker has confirmed it. Text is sent as UTF-8.

        `properties` become `message.properties`. Where the broker has no field for one, it travels in a header.
        """
        message = outgoing.prepare(self.capabilities, body, headers, key, id, content_type, properties)
        return self._publisher.send(destination, message, self._check_send(destination, delay))

    async def apublish(
        self,
        destination: str,
        body: bytes | str,
        *,
        headers: Mapping[str, Any] | None = None,
        key: str | None = None,
        id: str | None = None,
        content_type: str | None = None,
        properties: Mapping[str, Any] | None = None,
        delay: Duration | None = None,
    ) -> str:
        """As `publish`, without blocking the event loop. If it is cancelled, the message may still be sent."""
        message = outgoing.prepare(self.capabilities, body, headers, key, id, content_type, properties)
        return await self._publisher.asend(destination, message, self._check_send(destination, delay))

    def publish_many(
        self,
        destination: str,
        bodies: Iterable[bytes | str | Message],
        *,
        headers: Mapping[str, Any] | None = None,
        key: str | None = None,
        content_type: str | None = None,
        properties: Mapping[str, Any] | None = None,
        delay: Duration | None = None,
    ) -> list[str]:
        """Send many with pipelined confirms, and return their ids. A `Message` brings its own headers, key and id."""
        if isinstance(bodies, bytes | bytearray | str | Mapping) or not isinstance(bodies, Iterable):
            raise ConfigurationError("publish_many takes a list of bodies; for a single one, use publish")
        capabilities = self.capabilities

        def prepare(item: bytes | str | Message) -> Outgoing:
            if not isinstance(item, Message):
                return outgoing.prepare(capabilities, item, headers, key, None, content_type, properties)
            own_key = key if item.key is None else item.key
            merged = {**(headers or {}), **item.headers}
            fields = {**(properties or {}), **_properties.writable(item.properties, capabilities.properties)}
            return outgoing.prepare(
                capabilities, item.body, merged, own_key, item.id or None, item.content_type or content_type, fields
            )

        return self._publisher.send_many(destination, map(prepare, bodies), self._check_send(destination, delay))

    def declare(
        self,
        source: str,
        *,
        subscription: str | None = None,
        policy: RedeliveryPolicy | None = None,
        options: object = None,
    ) -> None:
        """Make the destinations. What is published after this is delivered, even if no worker runs yet."""
        self._adapter.declare(self._route(source, subscription, policy, options))

    def worker(
        self,
        source: str,
        listener: Listener | Callable[[Any], object],
        *,
        policy: RedeliveryPolicy | None = None,
        subscription: str | None = None,
        concurrency: int = 1,
        prefetch: int | None = None,
        options: object = None,
        ordered: bool = False,
        breaker: Breaker | None = None,
        max_crashes: int = 3,
        state_dir: str | os.PathLike[str] | None = None,
        on_event: Callable[[Event], object] | None = None,
        on_dead_letter: OnDeadLetter | None = None,
        context: ContextOf | None = None,
        redact: Callable[[str], str] | None = None,
        timeout: Duration | None = None,
        rate: float | str | None = None,
        batch: Batch | None = None,
    ) -> Worker:
        """Declare the source, and return a worker for it that has not started yet.

        Each attempt starts with a copy of the context variables that the worker was started with.

        Args:
            policy: What follows a failure. The default is `RedeliveryPolicy()`.
            subscription: A name under which this service gets its own copy of every message.
            concurrency: Handlers at once: threads for a plain handler, tasks for an `async def`.
            prefetch: Messages taken from the broker ahead, running ones included. By default it follows the work: 25 ms
                of it or a few round trips, and at least 32 while the breaker is open. Where the broker counts
                deliveries, a surplus message goes back only once, so that it can't look like a crash.
            options: The adapter's own, such as `PulsarOptions`.
            ordered: Later messages of a key wait until the failing one is handled or dead-lettered.
            breaker: Pauses the worker in an outage.
            max_crashes: A message that kills the process this often is dead-lettered as `crashed`.
            state_dir: Where crashes, the counts of ordered messages and the breaker's state outlast the process.
                `memory://` uses one only if it is given.
            on_event: Gets each `Event`.
            on_dead_letter: Gets each stored letter, undecoded, before its original is acked. Up to eight calls run at
                once, beside the handlers. While 64 letters wait for it, no more messages are taken. With `ordered`,
                the key waits for the first call. One that raises is made again for five minutes, or once more at a
                stop, with no second letter. It is refused where the broker itself makes the letters.
            context: Gives a context manager that is around a message's whole attempt, hooks and log records included.
                If it raises after a success, the attempt fails. Its other errors are only logged.
            redact: Gets an error's text before that is logged or stored.
            timeout: An attempt that lasts longer fails with `HandlerTimeout`.
            rate: The most starts, such as `"5/s"`.
            batch: The handler gets a list of messages.
        """
        settings = WorkerSettings(
            source=source,
            policy=policy,
            subscription=subscription,
            concurrency=concurrency,
            prefetch=prefetch,
            options=options,
            ordered=ordered,
            breaker=breaker,
            max_crashes=max_crashes,
            state_dir=state_dir,
            on_event=on_event,
            on_dead_letter=on_dead_letter,
            context=context,
            redact=redact,
            timeout=timeout,
            rate=rate,
            batch=batch,
        )
        return self._worker([(settings, _as_listener(listener))], None)

    def workers(self, app: _App) -> Worker:
        """Declare the app's sources, and return one worker for all of them that has not started yet."""
        if not isinstance(app, _App):
            raise ConfigurationError(f"workers takes an App, not {show(app)}; for one listener, use worker")
        return app._workers_on(self)

    def guard(
        self,
        source: str,
        listener: Listener | Callable[[Any], object],
        *,
        policy: RedeliveryPolicy | None = None,
        subscription: str | None = None,
        options: object = None,
        on_event: Callable[[Event], object] | None = None,
        on_dead_letter: OnDeadLetter | None = None,
        context: ContextOf | None = None,
        redact: Callable[[str], str] | None = None,
    ) -> Guard:
        """Declare the source, and return a guard for a loop of your own that reads it. Open it with `with`."""
        settings = WorkerSettings(
            source=source, on_event=on_event, on_dead_letter=on_dead_letter, context=context, redact=redact
        )
        route = attrs.evolve(self._route(source, subscription, policy, options), guarded=True)
        listening = Listening(route, _as_listener(listener), settings)
        if not self.capabilities.guards:
            raise ConfigurationError(f"{scheme_of(self._url)}:// has no other client to guard; use broker.worker()")
        self._adapter.declare(route)
        capabilities = self._adapter.capabilities_for(route)
        if capabilities.broker_retries:
            raise ConfigurationError(
                f"the broker itself applies the policy to {source}, so a guard has nothing to do; "
                "nack in your loop, or leave out the options that give the policy to the broker"
            )
        return Guard(listening, capabilities, self._host)

    def dead_letters(
        self,
        source: str,
        *,
        subscription: str | None = None,
        policy: RedeliveryPolicy | None = None,
        options: object = None,
    ) -> DeadLetters:
        """A view of this source's and subscription's dead letters. Pass the policy if it names their destination."""
        return DeadLetters(self, self._route(source, subscription, policy, options))

    def sources(self) -> list[tuple[str, str | None]]:
        """Each `(source, subscription)` that the broker has. Raises `ConfigurationError` where it can't list them."""
        self._check_open()
        found = self._adapter.sources()
        if found is None:
            raise ConfigurationError(
                f"{self._url} can't list its sources; name them, or give the URL an admin_url where its page has one"
            )
        return sorted(set(found), key=lambda pair: (pair[0], pair[1] or ""))

    def stats(
        self,
        source: str,
        *,
        subscription: str | None = None,
        policy: RedeliveryPolicy | None = None,
        options: object = None,
    ) -> Stats:
        """Count the source's messages without reading any. A count that the broker can't give is `None`."""
        return self._adapter.stats(self._route(source, subscription, policy, options))

    def explain(
        self,
        source: str,
        *,
        subscription: str | None = None,
        policy: RedeliveryPolicy | None = None,
        options: object = None,
    ) -> Mapping[str, str]:
        """The destinations and native settings that a policy maps to, for people to read. It changes nothing."""
        return self._adapter.explain(self._route(source, subscription, policy, options))

    def close(self) -> None:
        runs = self._host.runs()
        if not all([run.stop(None) for run in runs]):  # noqa: C419  (Each must be stopped.)
            # This is a handler or the workers' loop, and they need the connection until it has returned.
            threads.start(
                threading.Thread(target=contextvars.Context().run, args=(self.close,), name="redeliver-close")
            )
            return
        for run in runs:
            run.ended.wait()
        self._publisher.close()
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await threads.to_thread(self.close)

    @property
    def _adapter(self) -> Adapter:
        return self._connection.adapter

    def _worker(self, listeners: Sequence[tuple[WorkerSettings, Listener]], lifespan: Lifespan | None) -> Worker:
        listeners = [(attrs.evolve(settings, tally=Tally()), listener) for settings, listener in listeners]
        sources = [
            Listening(self._route(s.source, s.subscription, s.policy, s.options, ordered=s.ordered), listener, s)
            for s, listener in listeners
        ]
        routes = [source.route for source in sources]
        self._check_apart(routes)
        threads.side_by_side(self._adapter.declare, routes, "redeliver-declare")
        for route in routes:  # A source that only a redrive or a guard can use is refused here, before the start.
            self._adapter.capabilities_for(route)
        worker = Worker(sources, lifespan, self._host)
        self._workers[id(worker)] = worker
        return worker

    def _check_apart(self, routes: Sequence[Route]) -> None:
        """Workers that give a subscription one name mean to compete. With two names, each expects every message."""
        workers = filter(None, (reference() for reference in self._workers.valuerefs()))  # Any thread may add one.
        others = [source.route for each in workers if each._run is None or each._run.active for source in each._sources]
        pairs = [(other, route) for other in others for route in routes if other.subscription != route.subscription]
        for first, second in (*pairs, *itertools.combinations(routes, 2)):
            if is_read_by(self._adapter, first, second.source, second.subscription):
                raise ConfigurationError(
                    f"on this broker, two listeners of {second.source!r} name the same subscription, and each message "
                    "would go to only one of them; give each listener a subscription of its own"
                )

    def _check_open(self) -> None:
        self._connection.check_open()

    def _check_send(self, destination: str, delay: Duration | None) -> float:
        """Returns the delay in seconds."""
        self._check_open()
        outgoing.check_name("destination", destination)
        return 0.0 if delay is None else arguments.wait("delay", delay).total_seconds()

    def _route(
        self,
        source: str,
        subscription: str | None,
        policy: RedeliveryPolicy | None,
        options: object,
        *,
        ordered: bool = False,
    ) -> Route:
        self._check_open()
        adapter, scheme = self._adapter, scheme_of(self._url)
        outgoing.check_name("source", source)
        arguments.check_type("policy", policy, RedeliveryPolicy)
        if options is not None and adapter.options_type is None:
            raise ConfigurationError(f"{scheme}:// takes no options, but got a {type(options).__name__}; leave it out")
        arguments.check_type("options", options, adapter.options_type or object)
        if subscription is not None:
            outgoing.check_name("subscription", subscription)
            if not adapter.capabilities.subscriptions:
                raise ConfigurationError(
                    f"a source on {scheme}:// is a plain queue, which can't give a subscription its own copy of each "
                    "message; leave subscription out, and give each service a queue of its own"
                )
        if ordered and not adapter.capabilities.ordering:
            raise ConfigurationError(f"{scheme}:// can't keep messages in order; leave ordered out")
        policy = policy or _DEFAULT_POLICY
        target = policy.dead_letter_for(source, subscription) or adapter.dead_letter_name(source, subscription)
        if adapter.canonical_name(target) == adapter.canonical_name(source):
            raise PolicyError(f'dead_letter is the source {source!r} itself; use a name such as "{{source}}.dead"')
        return Route(
            source=source,
            subscription=subscription,
            dead_letter=target,
            policy=policy,
            options=options,
            ordered=ordered,
        )


def _as_listener(listener: Listener | Callable[[Any], object]) -> Listener:
    return listener if isinstance(listener, Listener) else Listener(listener)
