"""Classic's queues, counts and settings, as far as STOMP shows them."""

from __future__ import annotations

from collections.abc import Iterator

from redeliver.adapter import Finding, Stats
from redeliver_activemq import _names
from redeliver_activemq._names import Destination
from redeliver_activemq._statistics import Counts, Statistics


class ClassicInspector:
    def __init__(self, statistics: Statistics) -> None:
        self._statistics = statistics

    def has(self, queue: Destination) -> bool | None:
        names = self._statistics.queues(queue.name)
        return None if names is None else queue.name in names

    def sources(self) -> list[tuple[str, str | None]] | None:
        names = self._statistics.queues(">")
        return None if names is None else _names.sources_among(names, artemis=False)

    def stats(self, queue: Destination, dead_letters: Destination) -> Stats:
        """The scheduler's jobs can be counted only by reading them all, so `waiting` is unknown."""
        source, dead = self._counts(queue), self._counts(dead_letters)
        if source is None or dead is None:
            return Stats()
        in_flight = min(source.in_flight, source.size)
        return Stats(ready=source.size - in_flight, in_flight=in_flight, dead=dead.size)

    def check(self, queue: Destination, dead_letters: Destination, *, subscribed: bool) -> Iterator[Finding]:
        source, dead = self._counts(queue), self._counts(dead_letters)
        if source is None or dead is None:
            yield Finding(
                "counts",
                "warning",
                "the broker gives no counts, so `status` shows none, and a memory limit can end a listing unnoticed",
                "add <statisticsBrokerPlugin/> to <plugins>, and let this user write to the queues "
                "ActiveMQ.Statistics.> and use temporary destinations",
            )
        else:
            yield Finding("counts", "ok", "the statistics plugin answers")
            for name, counts in ((queue.name, source), (dead_letters.name, dead)):
                if counts.expired:
                    yield Finding(
                        "expiry",
                        "warning",
                        f"{counts.expired:,} messages of {name} have expired since the broker started",
                        'keep processExpired="true" in the dead-letter strategy and give it no expiration, or turn '
                        "off the timeStampingBrokerPlugin's zeroExpirationOverride",
                    )
        if subscribed:
            if self.has(queue) is False:
                detail = f"{queue.name} does not exist, so it gets nothing that is published now"
                yield Finding("subscription", "warning", detail, "declare it before you publish")
            yield Finding(
                "auto-delete",
                "warning",
                f"STOMP can't see whether gcInactiveDestinations deletes {queue.name} when it is empty and "
                "has no worker, and a deleted subscription misses messages",
                'keep gcInactiveDestinations="false" in the policyEntry for queue="Consumer.>"',
            )

    def _counts(self, queue: Destination) -> Counts | None:
        counts = self._statistics.counts(queue.name)
        return None if counts is None else counts.get(queue.name, Counts())
