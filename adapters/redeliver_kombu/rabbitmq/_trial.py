"""Whether a quorum queue keeps a message that goes back. A policy can have it dropped, and AMQP does not show policies.

A change of window sends some back, so it waits for a trial. An extra consumer gets one message, and returns it. That
consumer has room for just one, and outranks all others, so it gets the message again if the queue has kept it.
Meanwhile the first delivery stays in the inbox, so the message keeps its place, and is handled either way.
"""

from __future__ import annotations

import logging
import math
import time

from redeliver_kombu.rabbitmq import _client
from redeliver_kombu.rabbitmq._inspector import Limits
from redeliver_kombu.rabbitmq._link import BREATH, Content, Link
from redeliver_kombu.rabbitmq._messages import read_delivery, read_envelope
from redeliver_kombu.rabbitmq._topology import Source

log = logging.getLogger("redeliver.rabbitmq")

_TAG = "redeliver--trial"  # It sorts before the window's tags.
_LONGEST_SILENCE = 5.0
_FIRST_PAUSE = 10.0  # A time to live can drop the message too, so it tries again.


class Trial:
    """Call it with the link in use."""

    def __init__(self, link: Link, source: Source, limits: Limits) -> None:
        self.has_passed = not source.may_be_quorum or (limits.are_safe and limits.policy_is_seen)
        self.is_open = False
        self.is_pending = False
        """It has begun and has not passed, so no other message may go back."""

        self.tags: set[int] = set()
        """Of what its consumers got."""

        self._stand_ins: dict[int, int | None] = {}
        """The tags of returned messages, which the broker has forgotten, and the tags with which they came again."""

        self._link, self._queue = link, source.queue
        self._returned = 0
        self._awaited_since: float | None = None
        self._next_at, self._pause = -math.inf if limits.are_safe else math.inf, _FIRST_PAUSE

    def begin(self) -> None:
        if not self.is_open and time.monotonic() >= self._next_at:
            self.is_open = self.is_pending = True
            # An earlier trial outranks a later one, which could otherwise take its message.
            _client.consume(self._link.channel, self._queue, _TAG, 1, {"x-priority": 2**62 - time.time_ns() // 1000})
            self._link.flush()

    def may_go_back(self, tag: int) -> bool:
        return not self.is_pending and tag not in self._stand_ins

    def ack_stand_ins(self, tags: list[int]) -> list[int]:
        """Returns the other tags. A stand-in is out of order, so its ack must not cover the tags before it."""
        if not self._stand_ins:
            return tags
        others = [tag for tag in tags if tag not in self._stand_ins]
        for stand_in in filter(None, [self._stand_ins.pop(tag, None) for tag in tags]):
            self._link.channel.basic_ack(stand_in)
            self._link.flush()
        return others

    def holds_the_inbox(self, timeout: float) -> bool:
        """Ask before anything is taken from the inbox."""
        if not self.is_open:
            return False
        self._advance()
        if (since := self._awaited_since) is not None:
            self._link.poll(min(timeout, BREATH))
            self._advance()
            if time.monotonic() >= max(since, self._link.heard_at) + _LONGEST_SILENCE:
                self._awaited_since = None
        return self._awaited_since is not None

    def _advance(self) -> None:
        link, ours = self._link, {}
        for content in link.inbox:
            consumer, tag, _ = read_envelope(content[0])
            if consumer == _TAG:
                ours[tag] = content
        if (tag := max(ours, default=0)) <= self._returned:
            return
        self.tags.add(tag)
        _, _, redelivered = read_envelope(ours[tag][0])
        self.has_passed = bool(redelivered)
        if not (self.has_passed or self._returned):
            self._returned, self._awaited_since, self._stand_ins[tag] = tag, time.monotonic(), None
            _client.requeue(link.channel, tag)
            link.flush()
            return
        _client.cancel(link.channel, _TAG)  # It is full, so nothing is on its way to it that would go back.
        link.flush()
        if not self.has_passed:
            self._fail()
        elif first := ours.get(self._returned):
            if _is_the_same(first, ours[tag]):
                self._stand_ins[self._returned] = tag
                link.inbox.remove(ours[tag])
            else:  # Another returned message was ahead of it.
                del self._stand_ins[self._returned]
                link.inbox.remove(first)
        self.is_open, self.is_pending = False, not self.has_passed
        self._returned, self._awaited_since = 0, None

    def _fail(self) -> None:
        self._next_at, self._pause = time.monotonic() + self._pause, 4 * self._pause
        log.warning(
            "the queue %r did not keep a message that went back, so this worker's window stays small; unless that "
            "message expired, check for a policy with delivery-limit=0, which drops prefetched messages at each stop",
            self._queue,
        )


def _is_the_same(first: Content, second: Content) -> bool:
    one, other = (
        (each.body, each.id, each.key, each.content_type, each.headers, each.properties)
        for each in map(read_delivery, (first, second))
    )
    return one == other
