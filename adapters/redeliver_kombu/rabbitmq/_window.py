"""How many unacked messages the broker may send.

A consumer's prefetch can't change. But a new consumer on the same channel has its own, and a cancelled one keeps what
it holds. So the window changes by replacing its consumer.
"""

from __future__ import annotations

import contextlib
import math
import mmap
import tempfile
import time
from collections import deque
from collections.abc import Collection
from typing import cast

from redeliver_kombu.rabbitmq import _client
from redeliver_kombu.rabbitmq._link import BREATH, LONGEST_PAUSE, MOST_BYTES, Content, Link
from redeliver_kombu.rabbitmq._links import Links
from redeliver_kombu.rabbitmq._messages import read_envelope
from redeliver_kombu.rabbitmq._topology import Source
from redeliver_kombu.rabbitmq._trial import Trial

MOST_PREFETCH = 2**16 - 1
_MOST_KEPT, _MOST_READ_AHEAD = 32 * 2**20, 512 * 2**20
_READ_INTERVAL = _LONGEST_REST = 9.0
_LONGEST_ANSWER = 10.0
_MOST_UNTRIED = 32  # With less, a worker might never catch up with a time to live, which fails each trial.
_SLOW, _PERIODS_TO_DRAIN = 0.4, 5  # Handlers are slow if the wider window would last them for more periods.


class Window:
    """Call it with the link in use. `held` has the tags that the engine holds, in rising order."""

    def __init__(self, link: Link, source: Source, prefetch: int, held: dict[int, None], trial: Trial) -> None:
        self.size = self._wanted = self._next_size = min(prefetch, MOST_PREFETCH)
        self.is_open = False
        self._link, self._source, self._held, self._trial = link, source, held, trial
        self._number = 0  # Of the current consumer.
        self._outside = 0  # How many held messages earlier consumers got, and so take no room in this one's window.
        self._last_outside = 0
        self._wide_number = self._wide_size = 0  # Of the consumers that were replaced by smaller ones.
        self._shed_at, self._settled = math.inf, 0
        self._read_at = self._settled_at = time.monotonic()
        self._rests_until: float | None = None  # Meanwhile there is no consumer.
        self._last_cancel = "", math.inf  # Its tag, and when it was sent.

    @property
    def is_unanswered(self) -> bool:
        """Any thread may ask. A channel that meets a frozen leader waits for a minute, and delivers nothing.

        On a slow link an answer waits behind messages.
        """
        link, (tag, sent_at) = self._link, self._last_cancel
        return link.cancelled < tag and time.monotonic() > max(sent_at, link.heard_at) + _LONGEST_ANSWER

    @property
    def rests(self) -> bool:
        return self._rests_until is not None

    def open(self) -> None:
        self._link.channel.basic_qos(0, self.size, False)
        self._link.channel.basic_consume(self._source.queue, _tag(self._number))
        self.is_open = True

    def close(self) -> None:
        self._cancel(_tag(self._number))
        while self._link.cancelled < _tag(self._number):
            self._link.wait()

    def settled(self, tags: Collection[int]) -> None:
        self._settled, self._settled_at = self._settled + len(tags), time.monotonic()
        if self._outside:
            self._outside -= sum(tag <= self._last_outside for tag in tags)

    def resize(self, wanted: int) -> None:
        """Narrow it now. It widens once messages are missed, or else each change would bring more of them."""
        self._wanted = min(wanted, MOST_PREFETCH)
        self._next_size = min(wanted + wanted // 4, MOST_PREFETCH)
        if 2 * self._next_size <= self.size and not self.rests and not self._trial.is_pending:
            self._wide_number, self._wide_size = self._number, max(self._wide_size, self.size)
            self._shed_at, self._settled = min(self._shed_at, time.monotonic() + _SLOW), 0
            self._replace(self._next_size)

    def widen(self, limit: int) -> None:
        """The inbox is empty, and the engine has room for `limit` messages."""
        room, is_too_narrow = self._room(), self._wanted > self.size + self._outside
        is_full = limit > 0 and room <= 0
        is_crowded = is_full or min(limit, self.size) - room > self.size // 2
        if self.rests or (is_too_narrow and self._trial.has_passed):
            self._replace(self._next_size)
        elif is_crowded and self._trial.has_passed:
            self._replace(self.size)  # Fresh messages must pass those that only wait.
        elif is_too_narrow or is_crowded or self._trial.is_pending:
            self._trial.begin()
            if is_full and not self._trial.is_open:
                self._widen_untried(is_too_narrow=is_too_narrow)

    def waited(self, seconds: float) -> None:
        """A slow broker must not be taken for slow handlers."""
        self._shed_at += seconds

    def give_way(self) -> None:
        """The engine is full. The smallest consumer would still take one message that others could be handling.

        The rest is short, because a policy that can't be seen may delete a queue that stays without consumers.
        """
        if self._trial.is_pending:
            return
        if self._source.outlasts_its_consumers and not self.rests:
            self._wide_number, self._wide_size = self._number, max(self._wide_size, self.size)
            self._rests_until = time.monotonic() + _LONGEST_REST
            self._cancel(_tag(self._number))
            self._number += 1  # A rest has a tag too, so that the cancel which ends it has an answer of its own.
        self._shed()

    def tend(self) -> None:
        now = time.monotonic()
        if self._rests_until is not None and now >= self._rests_until:
            self._replace(self._next_size)
        if now >= self._shed_at:
            settled, self._settled, self._shed_at = self._settled, 0, now + _SLOW
            if settled * _PERIODS_TO_DRAIN < self._wide_size:
                self._shed()

    def _room(self) -> int:
        """In the current consumer's window."""
        tried = sum(tag > self._last_outside and tag in self._held for tag in self._trial.tags)
        return self.size - (len(self._held) - self._outside - tried)

    def _widen_untried(self, *, is_too_narrow: bool) -> None:
        """The consumer must be full. Then nothing is on its way to it, so its cancel returns none."""
        size = max(self.size, min(self._next_size, _MOST_UNTRIED))
        only_waits = not is_too_narrow or time.monotonic() >= self._settled_at + _SLOW
        if size > self.size or only_waits:
            self._replace(size)

    def _shed(self) -> None:
        """Give back what a wider window has brought, and the engine has not taken."""
        if not self._wide_size:
            return
        link, last, until = self._link, _tag(self._wide_number), time.monotonic() + LONGEST_PAUSE
        kept: deque[Content] = deque()
        size = 0
        while True:
            while link.inbox:
                content = link.inbox.popleft()
                consumer, tag, redelivered = read_envelope(content[0])
                # A quorum queue counts each return, so a message goes back only once, as far as memory allows.
                went_back = redelivered and self._source.may_be_quorum and size < _MOST_KEPT
                if consumer > last or went_back or not self._trial.may_go_back(tag):
                    kept.append(content)
                    size += len(content[2])
                else:
                    _client.requeue(link.channel, tag)
            if link.cancelled >= last:
                self._shed_at, self._wide_size = math.inf, 0
                break
            if time.monotonic() >= until:
                self._shed_at = min(self._shed_at, until)
                break
            link.poll(BREATH)
        link.inbox.extend(kept)
        link.flush()

    def read_ahead(self) -> None:
        """What the engine has no room for stays in the socket. But RabbitMQ hangs up when a write has waited 30 s."""
        link, transport, now = self._link, self._link.transport, time.monotonic()
        before, count = transport.received, len(link.inbox)
        link.poll(0)
        if now < self._read_at + _READ_INTERVAL or link.inbox_size() >= _MOST_READ_AHEAD:
            return
        self._read_at, enough = now, before + MOST_BYTES
        while transport.received > before and time.monotonic() < now + LONGEST_PAUSE:
            if (before := transport.received) >= enough and len(link.inbox) > count:
                break
            link.poll(BREATH)
        with contextlib.suppress(OSError):  # With no disk to write to, memory is still better than a hang-up.
            _move_to_disk(link.inbox)

    def _cancel(self, tag: str) -> None:
        if self._link.started < tag:  # RabbitMQ's channel crashes if a cancel overtakes its answer to the consume.
            self._link.catch_up()
        _client.cancel(self._link.channel, tag)
        self._last_cancel = tag, time.monotonic()

    def _replace(self, size: int) -> None:
        """The new one comes first, because a queue with auto-delete goes with its last consumer."""
        link, old, self.size = self._link, _tag(self._number), size
        self._number, self._rests_until = self._number + 1, None
        _client.consume(link.channel, self._source.queue, _tag(self._number), size)
        if self._source.may_be_quorum:  # Its cancel returns, and counts, what the channel has yet to pass on.
            link.catch_up()
        self._cancel(old)
        link.flush()
        self._outside, self._last_outside = len(self._held), next(reversed(self._held), 0)


def may_replace_consumer(links: Links, source: Source, *, ordered: bool) -> bool:
    """Another consumer would get nothing from a queue that has a single active one, and would break the order."""
    return links.allows_two_consumers and not (ordered or source.has_single_active_consumer)


def _move_to_disk(inbox: deque[Content]) -> None:
    """If the bodies in memory are too large, make them views of a file, which goes with the last of them."""
    bodies = [body for _, _, body in inbox if isinstance(body, bytes)]
    if sum(map(len, bodies)) <= _MOST_KEPT:
        return
    with tempfile.TemporaryFile() as file:
        file.writelines(bodies)
        file.flush()
        rest = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    for _ in range(len(inbox)):
        method, header, body = inbox.popleft()
        if isinstance(body, bytes):
            body, rest = cast("bytes", rest[: len(body)]), rest[len(body) :]
        inbox.append((method, header, body))


def _tag(number: int) -> str:
    """A later consumer's sorts after an earlier one's."""
    return f"redeliver-{number:010}"
