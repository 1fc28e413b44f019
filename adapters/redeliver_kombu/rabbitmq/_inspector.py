"""Answers questions about a route. It makes nothing and reads no message."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import time
from collections.abc import Iterator, Mapping

import attrs

from redeliver import RedeliverError
from redeliver.adapter import Finding, Route, Stats
from redeliver_kombu.rabbitmq import _checks, _names
from redeliver_kombu.rabbitmq._admin import Admin
from redeliver_kombu.rabbitmq._effective import DEFAULT_DELIVERY_LIMIT, Queue
from redeliver_kombu.rabbitmq._management import Management
from redeliver_kombu.rabbitmq._names import Arguments, Target
from redeliver_kombu.rabbitmq._settings import Settings
from redeliver_kombu.rabbitmq._topology import Source, Topology

log = logging.getLogger("redeliver.rabbitmq")

_STATISTICS_LAG = 15.0
_ARGUMENTS_KEPT = 300.0
_SHORTEST_WAIT_SOUGHT = 2.0
_SAFE_DELIVERY_LIMIT = 10
_TWINS = (None, _names.NO_SUBSCRIPTION)


@attrs.frozen
class Limits:
    """What a source puts up with. The defaults are the worst case."""

    returns: float = 0
    """How often a message may come back."""

    returns_are_a_guess: bool = True
    policy_is_seen: bool = False
    outlasts_its_consumers: bool = False

    @property
    def are_safe(self) -> bool:
        """Whether messages may go back, as far as can be seen."""
        return self.returns >= _SAFE_DELIVERY_LIMIT


class Inspector:
    def __init__(self, admin: Admin, topology: Topology, settings: Settings) -> None:
        self._admin = admin
        self._topology = topology
        self._settings = settings
        self._management = Management(settings.admin_api, settings.virtual_host) if settings.admin_api else None
        self._exchanges: dict[str, tuple[bool, float]] = {}
        self._found_waits: dict[str, list[str]] = {}

    def exists(self, route: Route) -> bool:
        return self._admin.has_queue(self._topology.queue_name(route)) or self._admin.has_queue(route.dead_letter)

    def sources(self) -> list[tuple[str, str | None]] | None:
        return self._management.sources() if self._management else None

    def letters_elsewhere(self, route: Route) -> Finding | None:
        queue, unseen = self._topology.queue_name(route), "without admin_url"
        missing = None if self._admin.has_queue(route.dead_letter) else f"there is no queue {route.dead_letter}"
        if management := self._management:
            try:
                if name := self._filled_by_exchange(management, queue, route):
                    # Many queues may share that one, so it proves nothing about a source that has its own.
                    detail = f"its dead-letter exchange leads to {name}, which is not empty"
                    return Finding("dead letters", "failed" if missing else "warning", detail)
                if missing and management.delay_queues(_targets(route, queue)):
                    return Finding("dead letters", "warning", f"it has delay queues, and {missing}")
                return None
            except RedeliverError as error:
                unseen = f"({error})"
        if not missing:
            return None
        if self._names_an_exchange(queue, route):
            return Finding("dead letters", "failed", f"{missing}, and its dead-letter exchange can't be seen {unseen}")
        return Finding("dead letters", "warning", f"{missing}, and its policy can't be seen {unseen}")

    def _filled_by_exchange(self, management: Management, queue: str, route: Route) -> str | None:
        source = management.queue(queue)
        if source and (exchange := source.dead_letter("exchange")) is not None:
            for name in management.queues_behind(exchange, source.dead_letter("routing-key")):
                if name not in (queue, route.dead_letter) and self._admin.depth(name)[0]:
                    return name
        return None

    def _names_an_exchange(self, queue: str, route: Route) -> bool:
        """The answer is kept for a while, because each question leaves errors in the broker's log."""
        answer, until = self._exchanges.get(queue, (False, -math.inf))
        if time.monotonic() > until:
            found = self._as_declared(queue, self._topology.source_arguments(route))
            answer = found is not None and found.dead_letter("exchange") is not None
            self._exchanges[queue] = answer, time.monotonic() + _ARGUMENTS_KEPT
        return answer

    def stats(self, route: Route) -> Stats:
        queue = self._topology.queue_name(route)
        ready, _ = self._admin.depth(queue)
        dead, readers = self._admin.depth(route.dead_letter)
        # AMQP's count leaves out the letters that a reader holds.
        stats = Stats(ready=ready, dead=None if readers else dead)
        if self._management is None:
            return stats
        try:
            delays = self._management.delay_queues(_targets(route, queue))
            waiting = sum(self._admin.depth(name)[0] + overdue for name, overdue in delays.items())
            in_flight = self._management.counts(queue).in_flight if self._admin.has_queue(queue) else 0
        except RedeliverError as error:
            log.warning("some counts of %s are unknown: %s", route.source, error)
            return stats
        return attrs.evolve(stats, in_flight=in_flight, waiting=waiting)

    def unfinished(self, route: Route) -> Stats:
        stats, names = self.stats(route), self._found_waits.get(self._topology.queue_name(route))
        if stats.waiting is not None or names is None:
            return stats
        return attrs.evolve(stats, waiting=sum(self._admin.depth(name)[0] for name in names))

    def find_waits(self, route: Route) -> None:
        """AMQP can't list the delay queues, so it tries their names. The broker logs an error for each missing one."""
        if self.stats(route).waiting is not None:
            return
        queue = self._topology.queue_name(route)
        targets = [Target(queue), *[_names.way_back(queue)] * self._admin.has_exchange(_names.redrive_exchange(queue))]
        buckets = {*_names.expected_buckets(route.policy), *_names.buckets_from(_SHORTEST_WAIT_SOUGHT)}
        names = itertools.starmap(_names.delay_queue, itertools.product(targets, buckets, (False, True)))
        self._found_waits[queue] = list(filter(self._admin.has_queue, names))

    def check(self, route: Route) -> Iterator[Finding]:
        version, queue = self._admin.version, self._topology.queue_name(route)
        yield from _checks.check_connection(self._settings, version)
        if queue != route.source and route.subscription in _TWINS:
            letters = [_names.dead_letter_queue(route.source, each) for each in _TWINS]
            if self._admin.has_queues(letters):
                yield _checks.shared_queue(queue, letters)
        unseen, targets = "admin_url is not set", _targets(route, queue)
        expected = {name: wanted for _, name, wanted in self._delay_queues(route, queue)}
        if management := self._management:
            look_up = functools.partial(management.queue, patience=_STATISTICS_LAG)
            try:
                delays = list(filter(None, map(look_up, sorted({*expected, *management.delay_queues(targets)}))))
                source, dead = look_up(queue), look_up(route.dead_letter)
                seen = list(_checks.check_queues(source, delays, dead, version, targets, management.reaches_a_queue))
            except RedeliverError as error:
                unseen = str(error)
            else:
                yield from seen
                if not (source and dead):
                    detail = f"{route.dead_letter if source else queue} does not exist, so its policy can't be seen"
                    yield Finding("policies", "warning", detail, "start a worker once, and check again")
                return
        yield _checks.policies_unseen(unseen)
        source = self._as_declared(queue, self._topology.source_arguments(route))
        delays = list(filter(None, map(self._as_declared, expected, expected.values())))
        dead = self._as_declared(route.dead_letter, self._topology.dead_letter_arguments)
        # All is well only as far as can be seen, so only faults are reported.
        findings = _checks.check_queues(source, delays, dead, version, targets, lambda exchange, key: True)
        yield from (finding for finding in findings if finding.status != "ok")

    def dead_letter_queue(self, name: str) -> Queue | None:
        """The settings of a dead-letter queue that exists, or None if the broker won't tell."""
        if self._management:
            try:
                return self._management.queue(name)
            except RedeliverError as error:
                log.warning("the policy of %s can't be seen: %s", name, error)
        queue = self._as_declared(name, self._topology.dead_letter_arguments)
        if queue and self._management:  # Assume that it has a limit, as the user has asked for policies to count.
            return attrs.evolve(queue, policy={"delivery-limit": DEFAULT_DELIVERY_LIMIT})
        return queue

    def limits(self, source: Source) -> Limits:
        if source.arguments is None:
            return Limits()
        queue = Queue(source.queue, source.arguments)
        if self._management:
            try:
                queue = self._management.queue(source.queue) or queue
            except RedeliverError as error:
                log.debug("the policy of %s can't be seen: %s", source.queue, error)
        limit = queue.delivery_limit(self._admin.version)
        return Limits(
            returns=math.inf if limit is None else limit,
            returns_are_a_guess=queue.delivery_limit_is_a_guess,
            policy_is_seen=queue.policy_is_seen,
            outlasts_its_consumers=source.outlasts_its_consumers and queue.limit("expires") is None,
        )

    def hides_messages(self, name: str, ready: int) -> bool:
        """Whether the statistics show held messages that have not come back since, given how many are ready now."""
        if self._management:
            try:
                counts = self._management.counts(name)
                return bool(counts.in_flight and (counts.ready or 0) + counts.in_flight > ready)
            except RedeliverError as error:
                log.warning("it is not known whether another client holds letters of %s: %s", name, error)
        return False

    def explain(self, route: Route) -> Mapping[str, str]:
        queue = self._topology.queue_name(route)
        facts = {"source": f"{'queue' if queue == route.source else 'exchange'} {route.source}"}
        facts["queue"] = self._describe(queue, self._topology.source_arguments(route))
        if queue != route.source:
            keys = route.options.binding_keys if route.options else ()
            facts["bindings"] = ", ".join(keys) or "every message, unless the queue is bound already"
        for bucket, name, wanted in self._delay_queues(route, queue):
            facts[f"waits up to {bucket} ms"] = self._describe(name, wanted)
        facts["dead letters"] = self._describe(route.dead_letter, self._topology.dead_letter_arguments)
        return facts

    def _delay_queues(self, route: Route, queue: str) -> Iterator[tuple[int, str, Arguments]]:
        for bucket in _names.expected_buckets(route.policy):
            arguments = _names.delay_arguments(Target(queue), bucket, self._settings.delay_queue_type)
            yield bucket, _names.delay_queue(Target(queue), bucket), arguments

    def _as_declared(self, name: str, guess: Arguments) -> Queue | None:
        return self._admin.as_declared(name, guess) if self._admin.has_queue(name) else None

    def _describe(self, queue: str, wanted: Arguments) -> str:
        exists = self._admin.has_queue(queue)
        found = self._admin.as_declared(queue, wanted) if exists else Queue(queue, wanted)
        arguments = found.arguments if found else {}
        guessed = ("x-consumer-timeout", _names.ROLE) if exists else ()  # The broker doesn't compare these.
        listed = ", ".join(f"{name}={value!r}" for name, value in arguments.items() if name not in guessed)
        return f"{queue} ({'exists' if exists else 'to be declared'}{': ' if listed else ''}{listed})"


def _targets(route: Route, queue: str) -> list[Target]:
    """Where the route's retries and delayed publishes go."""
    retries = [Target(queue), _names.way_back(queue)]
    return retries if queue == route.source else [*retries, Target(route.source, is_exchange=True)]
