"""Receiving, and keeping what was received hidden from others."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

from redeliver import BrokerUnavailable, RedeliverError
from redeliver.adapter import Backlog, Consumer, Delivery, Throttle
from redeliver_kombu.sqs._client import BATCH, Client, NoQueue, TooManyInFlight
from redeliver_kombu.sqs._lookout import Lookout
from redeliver_kombu.sqs._messages import to_delivery

_log = logging.getLogger("redeliver.sqs")

_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_MOST_BYTES = 8 * 2**20
_UNWANTED = 0.75  # Seconds in the buffer. Quick handlers take a poll's surplus sooner than another worker could.
_NOT_SHOWN = "a message was not given back, so it stays hidden until its lease ends"


class SQSConsumer(Consumer):
    """A long poll can't be interrupted, so it runs on a thread of its own while the engine goes on with acks.

    A receipt outlasts a throttled or failed request. Raising would give back messages whose handlers are running, so
    while any are held, the consumer backs off instead.
    """

    def __init__(self, client: Client, url: str, prefetch: int, *, lease: int, poll: int, hands_back: bool) -> None:
        self.keep_alive_interval = min(1.0, lease / 6)
        self._client = client
        self._url = url
        self._lease = lease
        self._poll_seconds = poll
        self._poll: Future[tuple[float, list[Delivery]]] | None = None
        self._ready: list[Delivery] = []
        self._ready_since = 0.0
        self._hands_back = hands_back
        self._window, self._has_shrunk = prefetch, False
        self._hidden_at: dict[str, float] = {}
        self._stirred = threading.Event()
        self._woken = False
        self._failed_polls = 0
        self._next_poll = 0.0
        self._lookout = Lookout(client, url)
        self._closed = False
        self._throttle = Throttle()

    def receive(self, limit: int, timeout: float) -> Sequence[Delivery]:
        deadline = time.monotonic() + timeout
        while True:
            self._stirred.clear()
            self._collect()
            pause = self._next_poll - time.monotonic()
            if not self._ready and self._poll is None and pause <= 0:
                self._poll = Future()
                threading.Thread(
                    target=self._fetch, args=(self._poll, limit), name="redeliver-sqs", daemon=True
                ).start()
            left = deadline - time.monotonic()
            if self._ready or self._woken or left <= 0:
                self._woken = False
                return self._take(limit)
            self._stirred.wait(min(left, pause) if pause > 0 else left)

    def ack(self, deliveries: Sequence[Delivery]) -> None:
        handles = [delivery.receipt.handle.receipt for delivery in deliveries]
        self._warn("SQS did not delete a message, so it may come again", *self._delete(handles))
        self._forget(handles)

    def release(self, deliveries: Sequence[Delivery]) -> None:
        handles = [delivery.receipt.handle.receipt for delivery in deliveries]
        self._forget(handles)
        try:
            self._warn(_NOT_SHOWN, *self._client.hide(self._url, handles, 0))
        except BrokerUnavailable as error:
            self._warn(_NOT_SHOWN, error)

    def resize(self, prefetch: int) -> bool:
        self._has_shrunk |= prefetch < self._window
        self._window = prefetch
        self._hand_back()
        return True

    def wake(self) -> bool:
        self._woken = True
        self._stirred.set()
        return True

    def keep_alive(self, held: Sequence[Delivery]) -> None:
        self._collect()
        self._hand_back()
        self._renew()

    def backlog(self) -> Backlog:
        return Backlog(ready=0, broken="it is closed") if self._closed else self._lookout.backlog()

    def close(self) -> None:
        self._closed = True
        # An abandoned poll would go on taking messages, and they would stay hidden for a whole lease.
        wait([self._poll] if self._poll else [], self._client.longest_call)
        try:
            self._collect()
        except RedeliverError as error:
            self._warn("a consumer's last poll failed", error)
        handles, self._hidden_at, self._ready = list(self._hidden_at), {}, []
        try:
            self._warn(_NOT_SHOWN, *self._client.hide(self._url, handles, 0))
        except RedeliverError as error:
            self._warn(_NOT_SHOWN, error)

    def _take(self, limit: int) -> list[Delivery]:
        taken: list[Delivery] = []
        size = 0
        while self._ready and len(taken) < limit and size < _MOST_BYTES:
            taken.append(self._ready.pop(0))
            size += len(taken[-1].body)
        return taken

    def _hand_back(self) -> None:
        """A poll that began before the window shrank can bring more than fits. Each message goes back once at most."""
        full = self._has_shrunk and len(self._hidden_at) > self._window
        if self._ready and full and self._hands_back and time.monotonic() > self._ready_since + _UNWANTED:
            self.release([delivery for delivery in self._ready if not delivery.redeliveries])
            self._ready = [delivery for delivery in self._ready if delivery.redeliveries]

    def _delete(self, handles: list[str]) -> list[str]:
        deadline = time.monotonic() + self._lease / 3
        failures = 0
        while True:
            try:
                return self._client.delete(self._url, handles)
            except BrokerUnavailable as error:
                if isinstance(error, NoQueue) or time.monotonic() > deadline:
                    raise
                self._warn("an ack failed, and is tried again", error)
            failures += 1
            time.sleep(min(_pause(failures), self.keep_alive_interval))
            self._renew()

    def _renew(self) -> None:
        now = time.monotonic()
        ageing = [handle for handle, since in self._hidden_at.items() if now - since >= self._lease / 3]
        for start in range(0, len(ageing), BATCH):
            batch = ageing[start : start + BATCH]
            try:
                refused = self._client.hide(self._url, batch, self._lease)
            except BrokerUnavailable as error:
                if isinstance(error, NoQueue) or time.monotonic() - min(self._hidden_at.values()) >= self._lease:
                    raise
                self._warn("a lease was not extended, which is tried again", error)
                return
            self._warn("SQS did not extend a lease (12 hours is its limit), so a message may come again", *refused)
            self._hidden_at.update(dict.fromkeys(batch, now))

    def _fetch(self, poll: Future[tuple[float, list[Delivery]]], limit: int) -> None:
        started, short = time.monotonic(), self._lookout.start_poll()
        try:
            seconds = 0 if short else self._poll_seconds
            messages = self._client.receive(self._url, limit, wait=seconds, hide_for=self._lease)
            self._lookout.answered(len(messages), short=short)
            poll.set_result((started, [to_delivery(message) for message in messages]))
        except BaseException as error:
            if isinstance(error, BrokerUnavailable):
                self._lookout.failed(error)
            poll.set_exception(error)
        self._stirred.set()

    def _collect(self) -> None:
        if self._poll is not None and self._poll.done():
            poll, self._poll = self._poll, None
            try:
                started, deliveries = poll.result()
            except BrokerUnavailable as error:
                if isinstance(error, NoQueue) or not (self._hidden_at or isinstance(error, TooManyInFlight)):
                    raise
                self._warn("a poll failed; this worker keeps the messages that it has, and backs off", error)
                self._failed_polls += 1
                self._next_poll = time.monotonic() + _pause(self._failed_polls)
                return
            self._failed_polls = 0
            self._ready += deliveries
            self._ready_since = time.monotonic()
            self._hidden_at.update((delivery.receipt.handle.receipt, started) for delivery in deliveries)

    def _warn(self, what: str, *reasons: object) -> None:
        """If there is a reason. A repeat within a minute is logged at the debug level."""
        if reasons:
            level = logging.WARNING if self._throttle.allows(what) else logging.DEBUG
            _log.log(level, "%s: %s%s", what, reasons[0], f" (and {len(reasons) - 1} more)" if reasons[1:] else "")

    def _forget(self, handles: list[str]) -> None:
        for handle in handles:
            self._hidden_at.pop(handle, None)


def _pause(failures: int) -> float:
    return min(_SHORTEST_PAUSE * 2.0 ** min(failures, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
