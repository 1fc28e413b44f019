"""One worker's subscription, on a connection of its own."""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from collections.abc import Sequence

from redeliver import RedeliverError
from redeliver.adapter import Backlog, Consumer, Delivery, Waker
from redeliver_kombu.rabbitmq import _client, _turns
from redeliver_kombu.rabbitmq._admin import Admin
from redeliver_kombu.rabbitmq._backlog import Lookout
from redeliver_kombu.rabbitmq._inspector import Limits
from redeliver_kombu.rabbitmq._link import MOST_BYTES, Link
from redeliver_kombu.rabbitmq._links import Links
from redeliver_kombu.rabbitmq._messages import read_delivery
from redeliver_kombu.rabbitmq._topology import Source
from redeliver_kombu.rabbitmq._trial import Trial
from redeliver_kombu.rabbitmq._window import Window, may_replace_consumer

log = logging.getLogger("redeliver.rabbitmq")

_ACK_GRACE = 0.25
_MANY_ACKS = 50
_LONGEST_ACK_WAIT = 0.1  # A busy broker confirms a retry within this. A kill repeats the messages whose acks wait.


class RabbitMQConsumer(Consumer):
    def __init__(
        self,
        links: Links,
        admin: Admin,
        source: Source,
        limits: Limits,
        prefetch: int,
        ordered: bool,
        memory: _turns.Memory,
    ) -> None:
        link = links.open(f"consumer of {source.queue}")
        self.keep_alive_interval = min(2 * link.tick, 5.0)
        self._links, self._link = links, link
        self._admin = admin
        self._source = source
        self._lookout = Lookout(links, admin, source)
        takes_turns = ordered and not source.has_single_active_consumer
        self._turn = _turns.Turn(links, admin, source, memory) if takes_turns else None
        self._held: dict[int, None] = {}  # The tags that the engine has, in rising order.
        self._unsent: dict[int, float] = {}
        """Acks that wait for an older message, so that one frame can cover them all, and since when."""
        self._send_by = math.inf
        self._slow_below = 0  # A held message with a lower tag has outlasted one such wait, and gets no other.
        self._released: list[int] = []
        self._kept: list[Delivery] = []
        """Released, but the queue might drop them. They stay in `_held`, and are received again."""
        self._trial = Trial(link, source, limits)
        self._window = Window(link, source, prefetch, self._held, self._trial)
        self._ordered = ordered
        self._may_replace = may_replace_consumer(links, source, ordered=ordered)
        self._woken = False
        self._acked_at = -math.inf
        with link:
            self._start(link)
        if not self._window.is_open:
            log.warning("the queue %r has a consumer; to keep its order, this worker waits for its turn", source.queue)
        self._waker = link.transport.waker = Waker()

    def receive(self, limit: int, timeout: float) -> Sequence[Delivery]:
        deliveries: list[Delivery] = []
        with self._link as link:
            inbox, held, size = link.inbox, self._held, 0
            self._requeue(link)
            if self._kept and limit:
                deliveries, self._kept = self._kept[:limit], self._kept[limit:]
                return deliveries
            if not inbox:
                if not self._window.is_open:
                    self._start(link)
                    timeout = min(timeout, _turns.INTERVAL)
                elif self._may_replace:
                    self._window.widen(limit)
                self._await_message(link, min(timeout, max(self._send_by - time.monotonic(), 0)))
            self._send_overdue_acks(link)
            if self._trial.holds_the_inbox(timeout):
                return []
            for _ in range(min(limit, len(inbox))):
                deliveries.append(delivery := read_delivery(inbox.popleft()))
                held[delivery.receipt.tag] = None
                if (size := size + len(delivery.body)) >= MOST_BYTES:
                    break
        return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        tags = self._let_go([delivery.receipt.tag for delivery in deliveries])
        with self._link as link:
            self._acked_at = time.monotonic()
            self._unsent |= dict.fromkeys(self._trial.ack_stand_ins(tags), self._acked_at)
            self._send_acks(link)
            self._window.tend()

    def release(self, deliveries: Sequence[Delivery]) -> None:
        """If `close` follows, a nack now could bring them here again, and count twice. It follows a release of all."""
        if self._may_replace:
            for delivery in deliveries:
                if self._trial.may_go_back(delivery.receipt.tag):
                    self._released.append(delivery.receipt.tag)
                else:
                    self._kept.append(delivery)
            if len(self._released) + len(self._kept) < len(self._held):
                with self._link as link:
                    self._window.give_way()
                    self._requeue(link)

    def resize(self, prefetch: int) -> bool:
        with self._link as link:
            self._send_overdue_acks(link)  # When handlers turn slow, no other call comes for a while.
            if self._may_replace:
                self._window.resize(prefetch)
        return self._may_replace

    def wake(self) -> bool:
        self._woken = True
        self._waker.wake()
        return True

    def keep_alive(self, held: Sequence[Delivery]) -> None:
        with self._link as link:
            self._send_acks(link)
            self._requeue(link)
            self._window.tend()
            self._window.read_ahead()
            if self._turn and self._window.is_open:
                self._turn.keep(link)

    def backlog(self) -> Backlog:
        if self._link.failure:
            return Backlog(ready=0, broken=str(self._link.failure))
        if self._window.is_unanswered:
            return Backlog(ready=0, broken=f"the channel that reads {self._source.queue!r} does not answer")
        if self._turn and not self._window.is_open:
            return self._turn.backlog(*self._admin.depth(self._source.queue))
        return self._lookout.backlog(window_is_full=not self._may_replace and len(self._held) >= self._window.size)

    def close(self) -> None:
        if not self._link.failure:
            try:
                self._leave()
            except RedeliverError as error:
                log.warning(
                    "the last acks for %r may be lost, so messages may come again: %s", self._source.queue, error
                )
        if "consumers per channel" in str(self._link.failure):
            self._links.allows_two_consumers = False
        self._link.close()
        self._waker.close()

    def _leave(self) -> None:
        with self._link as link:
            link.allow(5.0)
            link.inbox = deque(maxlen=0)  # What is still on its way may be large.
            self._send_acks(link, patient=False)
            self._flush_acks(link)
            link.channel.close()
        if self._turn and self._window.is_open:
            self._turn.give_up()

    def _send_acks(self, link: Link, *, patient: bool = True) -> None:
        """One ack covers a tag and all before it, so it may reach only as far as the oldest that is still held.

        The others need a frame each, which is slow for both sides. So many of those wait a moment for the oldest.
        """
        if not self._unsent:
            return
        now, oldest = time.monotonic(), next(iter(self._held), 2**64)
        run = max((tag for tag in self._unsent if tag < oldest), default=0)
        self._unsent = {tag: since for tag, since in self._unsent.items() if tag > oldest}
        self._send_by = next(iter(self._unsent.values()), now) + _LONGEST_ACK_WAIT
        if run:
            link.channel.basic_ack(run, multiple=True)
        if now >= self._send_by:
            self._slow_below = max(self._slow_below, *self._unsent)
        if not patient or len(self._unsent) < _MANY_ACKS or oldest < self._slow_below:
            for tag in self._unsent:
                link.channel.basic_ack(tag)
            self._unsent, self._send_by = {}, math.inf
        self._acked_at = now
        link.flush()

    def _send_overdue_acks(self, link: Link) -> None:
        if time.monotonic() >= self._send_by:
            self._send_acks(link)

    def _await_message(self, link: Link, timeout: float) -> None:
        began, waited = time.monotonic(), 0.0
        while True:
            link.poll(0 if self._woken else timeout - waited)
            waited = time.monotonic() - began
            if link.inbox or self._woken or waited >= timeout:
                self._woken = False
                self._window.waited(waited)
                return

    def _start(self, link: Link) -> None:
        if not self._turn or self._turn.take(link):
            self._window.open()

    def _let_go(self, tags: list[int]) -> list[int]:
        held = self._held
        for tag in tags:
            del held[tag]
        self._window.settled(tags)
        return tags

    def _requeue(self, link: Link) -> None:
        if self._released:
            released, self._released = self._released, []
            for tag in self._let_go(released):
                _client.requeue(link.channel, tag)
            link.flush()

    def _flush_acks(self, link: Link) -> None:
        """A channel holds back acks while a quorum queue is busy, and drops them if it is closed meanwhile."""
        if not (self._window.is_open and self._source.may_be_quorum):
            return
        if not self._ordered:  # A cancel would let the next consumer start too soon, and shuffle what goes back.
            self._window.close()
        if self._ordered or self._window.rests:  # Only the cancel of a consumer waits for the queue.
            while (left := self._acked_at + _ACK_GRACE - time.monotonic()) > 0:
                link.poll(left)
