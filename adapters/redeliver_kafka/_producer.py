"""Sends records and waits for their confirms."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Literal

from confluent_kafka import KafkaError, KafkaException

from redeliver import BrokerUnavailable, MessageTooLarge, PublishError, PublishUnknown, RedeliverError
from redeliver_kafka import _clients, _errors
from redeliver_kafka._records import Record
from redeliver_kafka._settings import Settings

log = logging.getLogger("redeliver.kafka")

_Done = Callable[[Exception | None], None]
_Packing = Literal["batched", "alone", "squeezed"]

_GRACE = 3.0  # The client looks for overdue messages once a second.
_AFTERMATH = (KafkaError._FATAL, KafkaError._PURGE_QUEUE, KafkaError._PURGE_INFLIGHT)


class _Client:
    """A librdkafka producer, and the thread on which it reports. A fatal error ends both."""

    def __init__(self, settings: Settings, troubles: _errors.Troubles, first_topic: str, packing: _Packing) -> None:
        self.ended = threading.Event()
        self.fatal: KafkaError | None = None
        self._troubles = troubles
        batching = {} if packing == "batched" else {"batch.num.messages": 1}
        self.native = settings.producer(_clients.Producer, squeeze=packing == "squeezed", error_cb=troubles, **batching)
        self._thread = threading.Thread(target=self._report, args=(first_topic,), name="redeliver-kafka", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.ended.set()
        if not sys.is_finalizing():  # The thread can't run then.
            self._thread.join()

    def _report(self, first_topic: str) -> None:
        # The client asks for its producer id after an answer from a proper node, or else only half a second later.
        with contextlib.suppress(KafkaException):  # The cause comes to `error_cb` too.
            for _ in range(3):
                self.native.list_topics(first_topic, 0.3)
        try:
            while not self.ended.is_set():
                self._poll(0.1)
        finally:
            self.ended.set()
            self.native.purge()
            self._poll(0)

    def _poll(self, seconds: float) -> None:
        try:
            self.native.poll(seconds)
        except Exception as raised:
            # The binding wraps a fatal error in a SystemError if it calls another callback after it.
            cause: BaseException | None = raised
            while cause is not None and not isinstance(cause, KafkaException):
                cause = cause.__cause__
            if cause is None:
                log.exception("a callback of the Kafka producer failed, so the producer is replaced")
            else:
                self.fatal = cause.args[0]
                self._troubles(cause.args[0])
            self.ended.set()


class Producer:
    """Any thread may use it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._clients: dict[_Packing, _Client] = {}
        self._troubles = _errors.Troubles("send", settings)
        self._lock = threading.Lock()
        self._closed = False
        self._turns = itertools.count(random.getrandbits(16))

    def partitions(self, topic: str) -> int:
        """How many the client itself knows of, since it refuses a record for any other. 0 if it knows none yet."""
        with _errors.translated(f"look up the topic {topic!r}", self._settings):
            client = self._client(topic, "batched")
            found = client.native.list_topics(topic, min(self._settings.timeout, 10)).topics.get(topic)
        return len(found.partitions) if found else 0

    def spread(self, record: Record, partitions: int) -> Record:
        """Deal out records with no key. The client would put a whole batch on one partition, and so on one worker."""
        if record.key is None and partitions:
            record.partition = next(self._turns) % partitions
        return record

    def start(self, topic: str, record: Record, done: _Done, *, packing: _Packing = "batched") -> None:
        """Call `done` once, on any thread, with `None` or with why the record is not confirmed."""
        try:
            client = self._client(topic, packing)
            client.native.produce(
                topic,
                record.value,
                record.key,
                record.partition,
                on_delivery=lambda error, _: done(None if error is None else self._not_sent(client, error, topic)),
                timestamp=record.timestamp,
                headers=record.headers,  # type: ignore[arg-type]  # The client's list is declared invariant.
            )
        except BufferError:
            full = "the Kafka client's queue is full; wait, or raise queue.buffering.max.messages"
            done(PublishError(full, at_fault="destination"))
        except KafkaException as error:
            if error.args[0].code() == KafkaError._FATAL:
                client.ended.wait(_GRACE)  # Only its own thread is told which error that was.
            done(self._not_sent(client, error.args[0], topic))
        except RedeliverError as error:
            done(error)

    def send(self, topic: str, records: Sequence[Record], *, may_squeeze: bool = False) -> list[Exception | None]:
        """With `may_squeeze`, a record that is too large is compressed, as its original may have been."""
        results = self._send(topic, records, "batched")
        # The broker refuses a whole batch, with other threads' records too. Only one that fails alone is at fault.
        again: dict[_Packing, list[int]] = {}
        refused = [n for n, each in enumerate(results) if isinstance(each, PublishError) and each.at_fault == "message"]
        last_stored = {records[n].key: n for n, each in enumerate(results) if each is None} if refused else {}
        for index in refused:
            key, is_too_large = records[index].key, isinstance(results[index], MessageTooLarge)
            if key is not None and last_stored.get(key, -1) > index and not is_too_large:
                # Compacted topics refuse most. There the older value would replace the newer.
                text = f"the topic {topic!r} refused the message's batch, and has stored a later one of its key"
                results[index] = PublishError(f"{text}; see the other refusals", at_fault="destination")
            else:
                again.setdefault("squeezed" if may_squeeze and is_too_large else "alone", []).append(index)
        for packing, indexes in again.items():
            for index, result in zip(indexes, self._send(topic, [records[n] for n in indexes], packing), strict=True):
                results[index] = result
        return results

    def close(self) -> None:
        with self._lock:
            self._closed = True
            clients, self._clients = list(self._clients.values()), {}
        for client in clients:
            client.close()

    def _send(self, topic: str, records: Sequence[Record], packing: _Packing) -> list[Exception | None]:
        results: dict[int, Exception | None] = {}
        finished = threading.Event()

        def done(index: int, error: Exception | None) -> None:
            results[index] = error
            if len(results) == len(records):
                finished.set()

        deadline = time.monotonic() + self._settings.timeout + _GRACE
        for index, record in enumerate(records):
            self.start(topic, record, functools.partial(done, index), packing=packing)
        if records:
            finished.wait(deadline - time.monotonic())
        text = f"Kafka did not confirm a message for {topic!r} in {self._settings.timeout:g} s"
        silence = PublishUnknown(text, at_fault="destination")
        return [results.get(index, silence) for index in range(len(records))]

    def _not_sent(self, client: _Client, error: KafkaError, topic: str) -> RedeliverError:
        if error.code() in _AFTERMATH and client.fatal is not None:
            error = client.fatal
        # The client keeps quiet for 30 s about an error that repeats.
        return _errors.not_sent(error, topic, self._troubles.cause(time.monotonic() - self._settings.timeout - 30))

    def _client(self, topic: str, packing: _Packing) -> _Client:
        with self._lock:
            if self._closed:
                raise BrokerUnavailable("this connection to Kafka is closed")
            client = self._clients.get(packing)
            if client is None or client.ended.is_set():
                client = self._clients[packing] = _Client(self._settings, self._troubles, topic, packing)
            return client
