"""The adapter: it joins the topology, the publishers, the consumers and the browser."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from redeliver import AuthenticationError, ConfigurationError, MessageTooLarge, PublishError, RedeliverError
from redeliver.adapter import (
    Adapter,
    Browser,
    Capabilities,
    Consumer,
    Delivery,
    Finding,
    Header,
    Outgoing,
    Route,
    Stats,
)
from redeliver_kombu.rabbitmq import _messages, _names, _records
from redeliver_kombu.rabbitmq._admin import LOOK_UP_CURE, Admin
from redeliver_kombu.rabbitmq._browser import NoLetters, RabbitMQBrowser
from redeliver_kombu.rabbitmq._consumer import RabbitMQConsumer
from redeliver_kombu.rabbitmq._inspector import Inspector, Limits
from redeliver_kombu.rabbitmq._links import Links
from redeliver_kombu.rabbitmq._names import DelayQueue, Target
from redeliver_kombu.rabbitmq._publisher import Address, Parcel, Publishers, Unroutable
from redeliver_kombu.rabbitmq._settings import RabbitMQOptions, read_settings
from redeliver_kombu.rabbitmq._topology import Topology
from redeliver_kombu.rabbitmq._turns import Memory
from redeliver_kombu.rabbitmq._window import may_replace_consumer

_HEADERS_SIZE = 120 * 2**10  # All properties share one frame of 128 KiB.
_BROKERS_ROOM = 2048  # For the headers that RabbitMQ adds on the way: other clients refuse an oversized frame.


class RabbitMQAdapter(Adapter):
    """RabbitMQ over AMQP 0-9-1, for `amqp://` and `amqps://`.

    Beside the settings in docs/brokers/rabbitmq.md, `connect` takes:

    - `username`, `password` and `virtual_host`, in place of the URL's. The defaults are `guest` and `/`. `password` may
      be a function, which is called for each new connection.
    - `auth_mechanism`: `plain`, `amqplain`, or `external` to log in with the client certificate.
    - For TLS: `ca_file` (by default the system's authorities), `cert_file`, `key_file` and `key_password` are for PEM
      files. `tls_verify` and `tls_check_hostname` are true by default. An `ssl_context` replaces all of these. The
      older names `cacertfile`, `certfile` and `keyfile` work too.
    - A Celery project's `broker_transport_options`, `broker_use_ssl`, `broker_login_method` and
      `broker_failover_strategy`, as `transport_options`, `ssl`, `login_method` and `failover_strategy`. `ssl=True`
      means `amqps://`. As in Celery, a dictionary checks the host name only if it has `server_hostname`. Publishes are
      always confirmed. `pyamqp://` and `librabbitmq://` mean `amqp://`.

    A later URL with no login uses that of the first. So does `admin_url`, which may list several nodes too. Each worker
    and each pass over dead letters has a connection. So has each thread that publishes, up to 16, and each that
    declares or counts, up to 8.

    When a node dies, its workers move to another, and the messages that they held come again. A publish that waited
    for its confirm raises `PublishUnknown`. Quorum queues work while most of their nodes are up.

    A guard's copy comes through the exchange `QUEUE.redeliver1.redrive`, or the default one. A shovel changes no id.
    Celery's task id is not used as an id, because a task's own retries share it.

    `sources()` lists every queue but streams, exclusive queues, delay queues and dead-letter queues. A listing refuses
    a stream, and a queue that is seen to have a single active consumer or auto-delete.

    A header's value may be text, bytes, a boolean, `None`, a 64-bit integer, a finite float, a `Decimal`, a `datetime`,
    or a list or dict of those. A `datetime` arrives as naive UTC, in whole seconds. A value that Python can't hold
    arrives as a number or as bytes.

    The properties are `app_id`, `content_encoding`, `correlation_id`, `expiration`, `priority`, `reply_to`,
    `timestamp`, `type` and `user_id`. `timestamp` is stored in whole seconds. `expiration` is text, in milliseconds,
    and has no effect on a delayed publish.

    If no queue takes a message, the `PublishError` has the `at_fault` `"message"` where the exchange routes by keys or
    headers, and else `"destination"`. A queue that is deleted is made again. `broker.explain` shows a queue's
    arguments.
    """

    system = "rabbitmq"
    options_type = RabbitMQOptions

    def __init__(self, url: str, **settings: Any) -> None:
        self._settings = read_settings(url, settings)
        self.capabilities = Capabilities(
            longest_delay=_names.LONGEST_DELAY,
            early=0.05,  # The broker's clock and the worker's may drift apart during a wait.
            subscriptions=True,
            ordering=True,
            counts_deliveries=self._settings.queue_type == "quorum",
            typed_headers=True,
            resizes=True,
            guards=True,
            properties=frozenset(_messages.WRITABLE),
            max_message_size=self._settings.max_message_size,
            max_headers_size=_HEADERS_SIZE,
            max_header_size=_HEADERS_SIZE,
        )
        # With a certificate's login, or a different user on each node, there is no telling who the user is.
        users = {node.user for node in self._settings.nodes}
        self._user = users.pop().encode() if len(users) == 1 and self._settings.auth_mechanism != "external" else b""
        self._links = Links(self._settings)
        self._admin = Admin(self._links)
        self._header_room = self._admin.frame_max - _BROKERS_ROOM
        self._topology = Topology(self._admin, self._settings)
        self._publishers = Publishers(self._links)
        self._turns: dict[str, Memory] = {}
        self._limits: dict[str, Limits] = {}
        self._inspector = Inspector(self._admin, self._topology, self._settings)
        # A queue reports its figures every 5 s, and the HTTP API collects those every 5 s.
        self.counts_lag = 11.0 if self._settings.admin_api else 0.0

    def declare(self, route: Route) -> None:
        self._topology.declare(route)

    def capabilities_for(self, route: Route) -> Capabilities:
        source = self._topology.source(route)
        # A stop counts against every message in the window, and so does a message's return from it.
        limits = Limits()
        if not route.guarded:
            limits = self._limits[source.queue] = self._inspector.limits(source)
        # An ordered message gets no fresh copy, so its count only ever rises.
        may_leave = limits.returns >= _names.NO_DELIVERY_LIMIT if route.ordered else limits.are_safe
        # Only closing could change the window of a single active consumer. An ordered one's is deep from the start.
        may_replace = may_replace_consumer(self._links, source, ordered=route.ordered)
        return attrs.evolve(
            self.capabilities,
            counts_deliveries=source.is_quorum,
            resizes=limits.are_safe and (route.ordered or (may_replace and not limits.returns_are_a_guess)),
            hands_back=limits.are_safe and may_replace,
            stays_while_paused=not may_leave,
            needs_consumer=not limits.outlasts_its_consumers,
        )

    def dead_letter_name(self, source: str, subscription: str | None) -> str:
        return _names.dead_letter_queue(source, subscription)

    def canonical_subscription(self, source: str, subscription: str | None) -> str | None:
        return subscription or _names.NO_SUBSCRIPTION

    def send(self, destination: str, messages: Sequence[Outgoing]) -> Sequence[Exception | None]:
        return self._send(lambda: self._topology.target(destination), messages, fresh=True)

    def send_retries(self, route: Route, copies: Sequence[Outgoing]) -> Sequence[Exception | None]:
        if not route.guarded:
            return self._send_copies(lambda: Target(self._topology.source(route).queue), copies)
        if self._settings.delay_queue_type == "quorum":
            # A full queue would refuse the retry, and so stop the loop that drains it. A delay queue keeps it.
            copies = [copy if copy.delay > 0 else attrs.evolve(copy, delay=0.001) for copy in copies]
        return self._send_copies(lambda: Target(self._topology.guarded_queue(route)), copies)

    def send_dead_letters(self, route: Route, copies: Sequence[Outgoing]) -> Sequence[Exception | None]:
        return self._send_copies(lambda: self._topology.target(route.dead_letter, for_dead_letters=True), copies)

    def consume(self, route: Route, prefetch: int) -> Consumer:
        source = self._topology.source(route)
        memory = self._turns.setdefault(source.queue, Memory())
        limits = self._limits.get(source.queue) or self._inspector.limits(source)
        return RabbitMQConsumer(self._links, self._admin, source, limits, prefetch, route.ordered, memory)

    def read_record(self, route: Route, record: object) -> Delivery:
        return _records.read_record(record)

    def browse(self, route: Route) -> Browser:
        source_queue, queue = self._topology.queue_name(route), route.dead_letter
        if not self._admin.has_queue(queue):
            return NoLetters()
        found = self._inspector.dead_letter_queue(queue)
        if found and found.auto_delete:
            raise ConfigurationError(
                f"{queue!r} has auto-delete, so RabbitMQ would delete it with its letters at the end of a look; "
                "use a dead-letter queue without auto-delete"
            )
        if found and (found.is_stream or found.arguments.get("x-single-active-consumer")):
            raise ConfigurationError(
                f"{queue!r} is a stream or has a single active consumer, so it can't be browsed; "
                "name a plain quorum or classic queue as dead_letter"
            )

        def requeue(letters: Sequence[Delivery]) -> Sequence[Exception | None]:
            copies = (
                _messages.write_copy(_messages.same_properties(letter, self._user), letter.body, self._header_room)
                for letter in letters
            )
            return self._publishers.send([(Address("", queue), *copy) for copy in copies])

        link = self._links.open(f"reader of {queue}")
        return RabbitMQBrowser(link, route, source_queue, found, requeue, self._inspector.hides_messages)

    def explain(self, route: Route) -> Mapping[str, str]:
        return self._inspector.explain(route)

    def exists(self, route: Route) -> bool:
        return self._inspector.exists(route)

    def sources(self) -> Sequence[tuple[str, str | None]] | None:
        return self._inspector.sources()

    def letters_elsewhere(self, route: Route) -> Finding | None:
        return self._inspector.letters_elsewhere(route)

    def stats(self, route: Route) -> Stats:
        return self._inspector.stats(route)

    def unfinished(self, route: Route) -> Stats:
        return self._inspector.unfinished(route)

    def find_waits(self, route: Route) -> None:
        self._inspector.find_waits(route)

    def check(self, route: Route) -> Sequence[Finding]:
        return list(self._inspector.check(route))

    def close(self) -> None:
        self._links.close()

    def _send_copies(self, find: Callable[[], Target], copies: Sequence[Outgoing]) -> Sequence[Exception | None]:
        try:
            return self._send(find, copies, fresh=False)
        except (AuthenticationError, ConfigurationError) as error:
            # One queue that can't be declared must not end a worker whose other messages are fine.
            return [PublishError(str(error), at_fault="destination") for _ in copies]

    def _send(
        self, find: Callable[[], Target], messages: Sequence[Outgoing], *, fresh: bool
    ) -> Sequence[Exception | None]:
        """`fresh` is false for retries and dead letters, which may come from a file and have no original."""
        results = self._send_once(find(), messages, fresh)
        if lost := [index for index, result in enumerate(results) if isinstance(result, Unroutable)]:
            # What was declared may have been deleted since, or a queue may have given way to an exchange.
            self._topology.forget()
            try:
                target = find()
                again = self._send_once(target, [messages[index] for index in lost], fresh)
            except RedeliverError as error:
                again = [PublishError(f"{results[index]} ({error})", at_fault="destination") for index in lost]
            ignores_keys = functools.cache(lambda: self._ignores_keys(target.name))
            for index, result in zip(lost, again, strict=True):
                results[index] = _returned(result, target, ignores_keys) if isinstance(result, Unroutable) else result
        return results

    def _ignores_keys(self, exchange: str) -> bool:
        """Where that is not known, the message is given the benefit of the doubt."""
        try:
            return self._admin.make_exchange(exchange, "fanout") == "fanout"
        except RedeliverError:
            return True

    def _send_once(self, target: Target, messages: Sequence[Outgoing], fresh: bool) -> list[Exception | None]:
        parcels: list[Parcel] = []
        refused: dict[int, Exception] = {}
        delay_queues: dict[DelayQueue, str] = {}
        way_back = functools.cache(lambda: self._way_back(target.name))
        for index, message in enumerate(messages):
            try:
                parcels.append(self._pack(target, message, fresh and message.original is None, delay_queues, way_back))
            except PublishError as error:
                refused[index] = error
        if delay_queues:
            self._topology.prepare_delays(delay_queues)
        results = self._publishers.send(parcels) if parcels else []
        for index, refusal in refused.items():
            results.insert(index, refusal)
        return results

    def _way_back(self, queue: str) -> str | AuthenticationError:
        try:
            return self._topology.prepare_redrive(queue)
        except AuthenticationError as error:
            return error

    def _pack(
        self,
        target: Target,
        message: Outgoing,
        fresh: bool,
        delay_queues: dict[DelayQueue, str],
        way_back: Callable[[], str | AuthenticationError],
    ) -> Parcel:
        properties = _messages.properties_for(message, self._user, may_expire=fresh and not message.delay)
        name = target.name
        key = None if target.is_exchange else _messages.key_to_restore(message)
        if message.delay > 0:
            if key == name:  # The usual way gives it that.
                key = None
            milliseconds = _names.to_milliseconds(message.delay)
            _messages.expire_after(properties, milliseconds)
            after = target if key is None else _names.way_back(name)
            kind = (after, _names.bucket_of(milliseconds), _messages.is_urgent(properties))
            if kind not in delay_queues:
                delay_queues[kind] = _names.delay_queue(*kind)
            name = delay_queues[kind]
        if not target.is_exchange:
            address = Address("", name)
            if key is not None:
                if isinstance(exchange := name if message.delay > 0 else way_back(), str):
                    address = Address(exchange, key)
                elif message.original and Header.REASON not in message.original.headers:  # Ours read the header.
                    raise PublishError(
                        f"a message's consumer may need its routing key, which can't be kept: {exchange}",
                        at_fault="message",
                    )
        elif len((message.key or "").encode()) <= 255:
            address = Address(name, message.key or "")
        else:
            raise PublishError(
                f"on the exchange {target.name!r} a key is the routing key; keep it to 255 bytes", at_fault="message"
            )
        if not fresh:
            return address, *_messages.write_copy(properties, message.body, self._header_room)
        header = _messages.write_header(properties, len(message.body))
        if len(header) > self._header_room:  # RabbitMQ would close the connection.
            raise MessageTooLarge(
                f"the headers take {len(header):,} bytes, and RabbitMQ's frame has room for {self._header_room:,}; "
                "move the large values into the body"
            )
        return address, header, message.body


def _returned(error: Unroutable, target: Target, ignores_keys: Callable[[], bool]) -> PublishError:
    if target.is_guess:
        text = f"there is no queue {target.name!r}, and the user may not look up an exchange; {LOOK_UP_CURE}"
        return PublishError(text, at_fault="destination")
    by_key = target.is_exchange and error.at_fault == "message" and not ignores_keys()
    return PublishError(*error.args, at_fault="message" if by_key else "destination")
