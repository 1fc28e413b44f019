"""One worker's consumers on a source and on its retry topic."""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import pulsar

from redeliver import BrokerUnavailable
from redeliver.adapter import Consumer, Delivery
from redeliver_pulsar import _binding, _reading
from redeliver_pulsar._acks import AckRepeater, RecentAcks
from redeliver_pulsar._client import Connection, Pool, refuse_at_exit
from redeliver_pulsar._errors import Busy
from redeliver_pulsar._feed import Feed
from redeliver_pulsar._plan import Plan
from redeliver_pulsar._schemas import Decoders

_log = logging.getLogger("redeliver.pulsar")
_LONGEST_QUEUE = 1000

# From a client's thread: a feed, its consumer, and how its `receive_async` ended. None is a wake-up call.
_Arrivals = queue.SimpleQueue[tuple[Feed, Any, pulsar.Result, Any] | None]


class PulsarConsumer(Consumer):
    """Drains each feed without blocking. One that runs dry gets a single `receive_async`, and is left alone until
    that ends: so a busy topic costs no thread hand-off, an idle one no polling, and `wake` can end the wait.
    """

    def __init__(
        self, pool: Pool[Connection], repeater: AckRepeater, plan: Plan, prefetch: int, *, ordered: bool
    ) -> None:
        self._pool, self._repeater, self._plan, self._ordered = pool, repeater, plan, ordered
        self._arrivals: _Arrivals = queue.SimpleQueue()
        self._held: dict[str, Delivery] = {}
        self._acked_early: set[str] = set()
        """Acked after its feed subscribed again, and before the broker's second copy was read."""

        self._locked_keys: set[str | None] = set()
        self._feeds: dict[Feed, RecentAcks] = {}
        self._pulse: list[pulsar.Result] = [pulsar.Result.Ok]
        self._heard = time.monotonic()
        self._lost = self._closed = False
        repeater.before_reading(plan)
        # With one name on both topics, Key_Shared gives a key's retries to the worker that has the key.
        configuration = _binding.consumer_configuration(
            plan.consumer_type,
            min(max(1, prefetch), _LONGEST_QUEUE),
            name=next(plan.consumer_names),
            key_reader=plan.key_reader,
        )
        self._connection = pool.take()
        self._decoders = None if plan.schema is None else Decoders(self._connection, plan.schema)
        try:
            for topic in (plan.source, plan.retries.topic):
                self._feeds[Feed(self._connection, topic, plan.subscription, configuration)] = RecentAcks(topic)
        except BaseException as error:
            self._connection.silent |= isinstance(error, BrokerUnavailable) and not isinstance(error, Busy)
            self.close()
            raise
        self._source, self._retries = self._turns = list(self._feeds)

    def receive(self, limit: int, timeout: float) -> Sequence[Delivery]:
        refuse_at_exit()
        deliveries: list[Delivery] = []
        try:
            woken = self._collect(deliveries, limit, 0)
            self._drain(deliveries, limit)
            if not deliveries and not woken and timeout > 0:
                self._collect(deliveries, limit, timeout)
                self._drain(deliveries, limit)
        except pulsar.PulsarException as error:
            raise self._lose(type(error).__name__) from None
        if deliveries:
            self._heard = time.monotonic()
        return deliveries

    def _collect(self, deliveries: list[Delivery], limit: int, timeout: float) -> bool:
        woken = False
        while len(deliveries) < limit and (timeout or not self._arrivals.empty()):
            try:
                arrival = self._arrivals.get(timeout=min(timeout, 3600))
            except queue.Empty:
                break
            timeout = 0
            if arrival is None:
                woken = True
                continue
            feed, asked, result, message = arrival
            with feed.open() as consumer:
                if consumer is not asked:
                    continue
                if result != pulsar.Result.Ok:
                    raise self._lose(result.name)
                feed.end_wait()
                self._take(feed, message, deliveries)
        return woken

    def _drain(self, deliveries: list[Delivery], limit: int) -> None:
        self._turns.reverse()  # so that neither topic starves the other
        for feed in self._turns:
            if feed.waiting:
                continue
            with feed.open() as consumer:
                try:
                    while len(deliveries) < limit:
                        self._take(feed, consumer.receive(0), deliveries)
                except pulsar.Timeout:
                    feed.ask(partial(_arrive, self._arrivals, feed, consumer))

    def _take(self, feed: Feed, message: Any, deliveries: list[Delivery]) -> None:
        on_retry_topic = feed is self._retries
        delivery, native = _reading.read(message, feed, copy_of=self._plan.source if on_retry_topic else None)
        receipt = delivery.receipt
        # Another subscription's retry is still on its own subscription to the retry topic.
        if receipt.position in self._acked_early or (
            native and not _reading.resume(delivery, native, self._plan, on_retry_topic=on_retry_topic)
        ):
            self._acked_early.discard(receipt.position)
            feed.consumer.acknowledge(receipt.message)
            return
        if held := self._held.get(receipt.position):
            # The consumer has subscribed again, and the broker sends once more what the worker still has.
            held.receipt.message, held.receipt.consumer = message, receipt.consumer
            return
        if self._ordered and delivery.key is None:
            delivery.key = _reading.ordering_key(message)
        if (receipt.locked or self._locked_keys) and self._sets_aside(delivery):
            return
        if self._decoders:
            delivery.decode = self._decoders.of(delivery)
        self._held[receipt.position] = delivery
        deliveries.append(delivery)

    def _sets_aside(self, delivery: Delivery) -> bool:
        """What can't be decrypted can't be copied either, so it stays on the broker, unacked.

        The worker gets only the first, which it reports and fails to dead-letter. More would fill its prefetch.
        """
        key = delivery.key if self._ordered else None
        if not delivery.receipt.locked:
            return key is not None and key in self._locked_keys
        first = not self._locked_keys
        self._locked_keys.add(key)
        if first:
            _log.error("%s has a message that can't be read: %s", delivery.receipt.feed.topic, delivery.unreadable)
        return not first

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        refuse_at_exit()
        try:
            for feed, recent in self._feeds.items():
                if receipts := [each.receipt for each in deliveries if each.receipt.feed is feed]:
                    recent.add(receipts)
                    self._ack(feed, receipts)
        except pulsar.Interrupted:
            raise KeyboardInterrupt from None
        except pulsar.PulsarException as error:
            raise self._lose(type(error).__name__) from None

    def _ack(self, feed: Feed, receipts: list[_reading.Receipt]) -> None:
        with feed.open() as consumer:
            for receipt in receipts:
                consumer.acknowledge(receipt.message)
                self._held.pop(receipt.position, None)
                if receipt.consumer is not consumer:
                    self._acked_early.add(receipt.position)
            self._check(consumer)  # without a connection, the client drops an ack in silence

    def release(self, deliveries: Sequence[Delivery]) -> None:
        """The close that follows hands them back in order. A nack would be slower, and Java counts nacks."""

    def wake(self) -> bool:
        self._arrivals.put(None)
        return True

    def keep_alive(self, held: Sequence[Delivery]) -> None:
        refuse_at_exit()
        for feed in self._feeds:
            with feed.open() as consumer:
                self._check(consumer)
        # The client's own pings take a minute to notice a silent broker, and can't be set.
        if self._pulse and self._pulse[0] == pulsar.Result.Timeout:
            self._connection.silent = True
            raise self._lose("it stopped answering")
        if self._pulse and time.monotonic() - self._heard > self._connection.settings.timeout:
            self._pulse, self._heard = [], time.monotonic()
            _ask([self._retries.consumer, self._source.consumer], self._pulse)

    def _check(self, consumer: Any) -> None:
        if not consumer.is_connected():
            raise self._lose("the connection closed, or the topic moved")

    def _lose(self, cause: str) -> BrokerUnavailable:
        self._lost = True
        return BrokerUnavailable(
            f"lost {self._plan.source} on Pulsar at {self._connection.settings.service_url}: {cause}"
        )

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        cut_off = [feed for feed in self._feeds if not feed.retire()]
        troubled = self._lost or bool(cut_off) or self._connection.silent
        try:
            if not self._connection.drop(*(feed.consumer for feed in self._feeds), patience=1 if troubled else None):
                self._connection.silent = True
            if troubled:
                self._repeater.lost(self._plan, list(self._feeds.values()))
        finally:
            self._pool.give_back(self._connection)
        self._held.clear()
        with suppress(queue.Empty):
            while True:
                self._arrivals.get_nowait()


def _arrive(arrivals: _Arrivals, feed: Feed, consumer: Any, result: pulsar.Result, message: Any) -> None:
    arrivals.put((feed, consumer, result, message))


def _ask(consumers: list[Any], pulse: list[pulsar.Result]) -> None:
    """Put the result of a round trip to the broker in `pulse`. A partitioned consumer can't make one."""

    def answered(result: pulsar.Result, _: object) -> None:
        if result == pulsar.Result.OperationNotSupported and consumers[1:]:
            _ask(consumers[1:], pulse)
        else:
            pulse.append(result)

    _binding.last_message_id_async(consumers[0], answered)
