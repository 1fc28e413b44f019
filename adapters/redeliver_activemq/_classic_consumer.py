"""A worker's subscriptions on Classic, where each has a window that can't change."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from redeliver.adapter import Backlog, Delivery, Header
from redeliver_activemq._connection import Connection, Refused
from redeliver_activemq._consumer import FAR_OFF, OPAQUE, StompConsumer
from redeliver_activemq._frames import Frame
from redeliver_activemq._gauge import Gauge, Load
from redeliver_activemq._log import log, tell
from redeliver_activemq._messages import may_be_opaque
from redeliver_activemq._names import Destination

NO_SCHEDULER = 'set schedulerSupport="true" on the <broker> element of activemq.xml'
WAITING_WINDOW = 10_000
_OVERFLOW = 10  # Times the prefetch: the room for short retries with no key, which wait in the worker.
_RENEW_AFTER = 10.0
_SHORT_RETRIES = f"{Header.DUE} IS NOT NULL AND scheduledJobId IS NULL AND JMSXGroupID IS NULL"
_RETURNED = "JMSXDeliveryCount > 1"
_FEW = 8  # After this many, a subscription that has had none is being passed over.
_MODEST, _WIDEST = 32, 2**15 - 1
_WIDEST_ALONE = 256  # What it gives back must pass through the next consumer before that can grow.
_DRAIN_PATIENCE = 0.5
_HALF_A_PAGE = 100
_TURN_FOR = 0.25  # Each page takes a round trip, and the worker does nothing else meanwhile.


def mark_opaque_on_classic(deliveries: Sequence[Delivery]) -> None:
    for delivery in deliveries:
        if not delivery.body and may_be_opaque(delivery.receipt, False):
            delivery.unreadable = (
                f"{OPAQUE} (or an empty JMS text, which looks the same: see the setting empty_is_text); "
                "it goes to the broker's own dead-letter queue"
            )


def _went_back(frame: Frame) -> bool:
    return "redelivered" in frame.raw


class _Window(NamedTuple):
    size: int
    selector: str | None
    when_full: str | None
    """What to tell the user, unless another window takes the same messages."""
    priority: int = 0
    """The highest becomes a queue's exclusive consumer."""


_PAGE_TURNER = _Window(1, "JMSMessageID IS NULL", None, priority=-2)


class ClassicConsumer(StompConsumer):
    """Classic says nothing when it drops a slow consumer or deletes its queue. So one in doubt subscribes anew.

    That is the last resort: whenever a subscription ends, an exclusive queue goes to the consumer with fewest groups.
    And all that it held count as redelivered.

    Only a lone subscription gives its messages back in order, so the prefetch grows by replacing that one. With keys,
    or behind a message that is held for long, it grows by a further subscription.
    """

    def __init__(self, connection: Connection, queue: Destination, gauge: Gauge) -> None:
        super().__init__(connection, queue, gauge)
        self._windows: dict[str, _Window] = {}
        self._held: collections.Counter[str] = collections.Counter()
        self._arrived: collections.Counter[str] = collections.Counter()
        """Since the prefetch last grew. All three are by subscription."""
        self._fresh: list[str] = []
        """The subscriptions that make up the prefetch, oldest first."""
        self._wanted = 0
        self._has_keys = self._is_pinned = self._is_idle = False
        """It is pinned if the broker won't use a further subscription: the queue is exclusive, or has few groups."""
        self._may_give_back = False
        """Its latest message was new. What goes back a second time lands behind the rest of what went back."""
        self._in_doubt = False
        self._renew_at = self._drain_by = math.inf
        self._may_strand_retries = self._strands_retries = False
        """With no scheduler they have a window of their own, to which an exclusive queue gives nothing."""
        self._turned = self._unacked_before = 0
        """How many pages it has made the broker load for what it holds, and what it held at the last `keep_alive`."""

    def start(self, prefetch: int, *, scheduler: bool) -> None:
        full = (
            f"it holds {prefetch:,} unacked messages of {self._queue.name}, which is all that its prefetch allows; "
            "look for a blocked key or a refused copy, or raise prefetch"
        )
        if scheduler:
            self._subscribe(_Window(prefetch, None, full))
            # Short retries wait in the worker, where they would use up the prefetch. Leaving groups out keeps this
            # from becoming a group's owner.
            self._subscribe(_Window(min(_OVERFLOW * prefetch, WAITING_WINDOW), _SHORT_RETRIES, None, priority=-1))
        else:
            waiting = f"{WAITING_WINDOW:,} retries wait in it, and more than that block the queue; {NO_SCHEDULER}"
            self._subscribe(_Window(prefetch, f"{Header.DUE} IS NULL", full))
            self._subscribe(_Window(WAITING_WINDOW, f"{Header.DUE} IS NOT NULL", waiting, priority=-1))
            self._renew_at, self._may_strand_retries = 0.0, True

    def resize(self, prefetch: int) -> bool:
        """With groups it stays modest, since a surplus that goes back may lose its order."""
        self._wanted = prefetch - sum(count for each, count in self._held.items() if self._windows[each].priority < 0)
        if self._has_keys:
            if self._wanted > (newest := self._windows[self._fresh[-1]].size) and newest < _MODEST:
                self._add(_MODEST)
        elif len(self._fresh) > 1:
            self._widen()
        must_stay = self._is_pinned or self._has_keys or not self._may_give_back
        return self._prefetch() <= FAR_OFF * prefetch or must_stay

    def receive(self, limit: int, timeout: float) -> Sequence[Delivery]:
        if self._strands_retries and not self._unacked() and not self._connection.messages:
            self._take_retries_too()
        if self._in_doubt:
            self._in_doubt = False
            self._renew([each for each in self._subscriptions if self._windows[each] != _PAGE_TURNER])
        if self._drains():
            self._pause(min(timeout, _DRAIN_PATIENCE))
            return ()
        self._await_messages(limit, timeout)
        if len(self._fresh) > 1:
            self._retire()
        elif self._is_outgrown():
            self._replace()
        deliveries = self._take(limit)
        arrived = collections.Counter(delivery.receipt.raw["subscription"] for delivery in deliveries)
        self._held.update(arrived)
        self._arrived.update(arrived)
        for delivery in deliveries:
            self._is_idle, self._may_give_back = False, not delivery.redeliveries
            if Header.KEY in delivery.headers:
                self._has_keys = True
            if Header.DUE in delivery.receipt.raw:
                self._may_strand_retries = False
        if not self._connection.settings.empty_is_text:
            mark_opaque_on_classic(deliveries)
        return deliveries

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._settle([delivery for delivery in deliveries if delivery.unreadable is None])
        # No copy can stand in for these, so the broker is told to dead-letter the originals.
        if opaque := [delivery for delivery in deliveries if delivery.unreadable is not None]:
            self.reject(opaque)

    def keep_alive(self, held: Sequence[Delivery]) -> None:
        """Waiting retries make their subscription look slow, and its loss would go unseen while fresh messages flow."""
        super().keep_alive(held)
        if self._is_idle and held:  # What it holds may be set aside, and must not keep the rest out.
            self._widen()
        elif self._is_idle and not self._connection.messages:
            # Now an end costs nothing. One that never had a message stays, or it could move an exclusive queue.
            for old in [each for each in self._fresh[:-1] if each in self._held]:
                self._drop(old)
        self._turn_pages()
        self._is_idle = True
        if (now := time.monotonic()) >= self._renew_at and self._may_read_ahead():
            self._renew_at = now + _RENEW_AFTER
            self._renew([each for each in self._held if self._windows[each].priority < 0])

    def reject(self, deliveries: Sequence[Delivery]) -> None:
        self._settle(deliveries, failed=True)

    def _settle(self, deliveries: Sequence[Delivery], *, failed: bool = False) -> None:
        self._held.subtract(delivery.receipt.raw["subscription"] for delivery in deliveries)
        self._connection.settle((delivery.receipt for delivery in deliveries), failed=failed)

    def _subscribe(self, window: _Window) -> None:
        subscription = self._connection.attach(self._queue, window.size, window.selector, priority=window.priority)
        self._windows[subscription] = window
        self._subscriptions.append(subscription)
        if window.priority >= 0:
            self._fresh.append(subscription)

    def _unsubscribe(self, timeout: float | None = None) -> None:
        """What one subscription gives back would pass through the others, count in each, and lose its order."""
        if len(self._fresh) > 1:
            last = self._connection.attach(self._queue, _WIDEST, _RETURNED, priority=2, wait=False)
            self._subscriptions.insert(0, last)
        for turner in self._turners():
            self._subscriptions.remove(turner)
            self._connection.unsubscribe_unused(turner)
        super()._unsubscribe(timeout)

    def _prefetch(self) -> int:
        return sum(self._windows[each].size for each in self._fresh)

    def _widen(self) -> None:
        if self._wanted > (have := self._prefetch()):
            self._add(max(self._wanted - have, have))

    def _add(self, size: int) -> None:
        self._subscribe(self._windows[self._fresh[-1]]._replace(size=size))
        self._arrived.clear()

    def _turn_pages(self) -> None:
        """The broker loads one page of a queue for each ack, send or subscription. What is only held causes none."""
        before, self._unacked_before = self._unacked_before, self._unacked()
        pages = self._unacked() // _HALF_A_PAGE
        self._turned = min(self._turned, pages)
        if not self._is_idle or self._unacked() != before or self._connection.messages or self._limit():
            return
        # Only a queue that is not exclusive feeds a lower priority. On any other, an end could move the queue.
        may_end = any(count and self._windows[each].priority < 0 for each, count in self._held.items())
        self._turned = max(self._turned, len(self._turners()))
        until = time.monotonic() + _TURN_FOR
        while self._turned < pages and self._may_read_ahead() and time.monotonic() < until:
            self._turned += 1
            self._subscribe(_PAGE_TURNER)
            if may_end:
                self._drop(self._subscriptions[-1])

    def _turners(self) -> list[str]:
        return [each for each in self._subscriptions if self._windows.get(each) == _PAGE_TURNER]

    def _is_outgrown(self) -> bool:
        most = _MODEST if self._has_keys else _WIDEST_ALONE
        return len(self._fresh) == 1 and self._prefetch() < min(self._wanted, most)

    def _drains(self) -> bool:
        """Whether to let the engine run dry, so that the subscription can be replaced. What went back passes first."""
        lone = self._fresh[0]
        if not (self._is_outgrown() and self._held[lone]) or any(map(_went_back, self._in_sight(lone))):
            self._drain_by = math.inf
            return False
        self._drain_by = min(self._drain_by, (now := time.monotonic()) + _DRAIN_PATIENCE)
        if now >= self._drain_by:
            self._widen()
        return now < self._drain_by

    def _replace(self) -> None:
        """A message in sight shows that an exclusive queue is ours, and a new one that none would go back twice."""
        [old], window = self._fresh, self._windows[self._fresh[0]]
        frames = self._in_sight(old)
        if self._has_keys:  # They came after the last `resize`.
            self._add(_MODEST)
        elif frames and not any(_went_back(frame) or Header.KEY in frame.raw for frame in frames):
            self._may_give_back = False  # The queue may go to another, who later gives back to us.
            self._drop(old)
            self._subscribe(window._replace(size=min(max(self._wanted, 2 * window.size), _WIDEST_ALONE)))

    def _retire(self) -> None:
        """A group or an exclusive queue stays with its subscription, however narrow that is, until it ends."""
        *older, newest = self._fresh
        if self._arrived[newest] and any(map(self._arrived.get, older)):
            self._is_pinned = False
        for old in older:
            if is_tried := self._arrived[old] > self._windows[old].size + _FEW:
                self._is_pinned = not self._arrived[newest]
            if (self._has_keys or (is_tried and self._is_pinned)) and self._can_end(old):
                self._drop(old)

    def _can_end(self, subscription: str) -> bool:
        """A message that goes back twice lands behind those that followed it. So all must be in sight, and new."""
        if self._held[subscription]:
            return False
        frames = self._in_sight(subscription)
        return len(frames) >= self._windows[subscription].size and not any(map(_went_back, frames))

    def _in_sight(self, subscription: str) -> list[Frame]:
        return [frame for frame in self._connection.messages if frame.raw["subscription"] == subscription]

    def _unacked(self) -> int:
        return sum(list(self._held.values()))

    def _limit(self) -> str | None:
        older = self._fresh[:-1]
        windows = (item for item in list(self._windows.items()) if item[0] not in older)
        full = (window for each, window in windows if self._held[each] >= window.size)
        return next(filter(None, (window.when_full for window in full)), None)

    def _open_backlog(self, load: Load | None) -> Backlog:
        """A count of consumers does not say whose they are."""
        subscriptions, session = list(self._subscriptions), self._connection.session
        sessions = self._gauge.subscribers(self._queue.name, session)
        ours = sessions.count(session)
        if subscriptions != self._subscriptions:
            return Backlog(ready=0)
        if sessions and ours < len(subscriptions):
            return Backlog(ready=0, broken=f"the broker has dropped its subscription to {self._queue.name}")
        if self._may_strand_retries and not self._unacked():
            self._strands_retries = self._gauge.strands_retries(self._queue, alone=0 < ours == len(sessions))
            self._may_strand_retries &= not self._strands_retries
        self._in_doubt = not sessions
        return super()._open_backlog(load)

    def _take_retries_too(self) -> None:
        name, size = self._queue.name, max(self._prefetch(), _MODEST)
        log.warning("%s has one exclusive consumer, so waiting retries use up its prefetch; %s", name, NO_SCHEDULER)
        full = f"it is the exclusive consumer of {name}, and its prefetch of {size:,} is full; {NO_SCHEDULER}"
        self._strands_retries = False
        self._subscribe(_Window(size, None, full, priority=1))
        for old in self._subscriptions[:-1]:
            self._drop(old)

    def _renew(self, subscriptions: list[str]) -> None:
        """Replace those that hold nothing. The queue is never without a consumer meanwhile."""
        for old in subscriptions:
            if not self._held[old] and not self._in_sight(old):
                self._subscribe(self._windows[old])
                self._drop(old)

    def _drop(self, replaced: str) -> None:
        self._subscriptions.remove(replaced)
        self._fresh = [each for each in self._fresh if each != replaced]
        del self._windows[replaced], self._held[replaced], self._arrived[replaced]
        try:
            self._connection.unsubscribe(replaced)
        except Refused as error:
            tell(f"subscribed to {self._queue.name} again, since the broker had dropped the consumer", error)
