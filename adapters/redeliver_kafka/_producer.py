"""Sends records and waits for their confirms."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import threading
import time
from collections.abc import Callable, Sequence

import confluent_kafka
from confluent_kafka import KafkaException

from redeliver import BrokerUnavailable, MessageTooLarge, PublishError, PublishUnknown, RedeliverError
from redeliver_kafka import _errors
from redeliver_kafka._records import Record
from redeliver_kafka._settings import Settings

_Done = Callable[[Exception | None], None]

_GRACE = 3.0  # The client looks for overdue messages once a second.


class _Client:
    """A librdkafka producer, and the thread on which it reports. A fatal error ends both."""

    def __init__(self, settings: Settings, first_topic: str, *, squeeze: bool) -> None:
        self.ended = ended = threading.Event()
        self.native = settings.producer(
            confluent_kafka.Producer, squeeze=squeeze, error_cb=lambda error: ended.set() if error.fatal() else None
        )
        self._thread = threading.Thread(target=self._report, args=(first_topic,), name="redeliver-kafka", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self.ended.set()
        self._thread.join()

    def _report(self, first_topic: str) -> None:
        # The client asks for its producer id after an answer from a proper node, or else only half a second later.
        with contextlib.suppress(KafkaException):
            for _ in range(3):
                self.native.list_topics(first_topic, 0.3)
        with contextlib.suppress(KafkaException, SystemError):  # That is how the client raises a fatal error.
            while not self.ended.is_set():
                self.native.poll(0.1)
        self.ended.set()
        with contextlib.suppress(KafkaException, SystemError):
            self.native.purge()
            self.native.poll(0)


class Producer:
    """Any thread may use it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._clients: dict[bool, _Client] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._turns = itertools.count(random.getrandbits(16))

    def partitions(self, topic: str) -> int:
        """How many the client itself knows of, since it refuses a record for any other. 0 if it knows none yet."""
        with _errors.translated(f"look up the topic {topic!r}", self._settings):
            found = (
                self._native(topic, squeeze=False).list_topics(topic, min(self._settings.timeout, 10)).topics.get(topic)
            )
        return len(found.partitions) if found else 0

    def spread(self, record: Record, partitions: int) -> Record:
        """Deal out records with no key. The client would put a whole batch on one partition, and so on one worker."""
        if record.key is None and partitions:
            record.partition = next(self._turns) % partitions
        return record

    def start(self, topic: str, record: Record, done: _Done, *, squeeze: bool = False) -> None:
        """Call `done` once, on any thread, with `None` or with why the record is not confirmed."""
        try:
            self._native(topic, squeeze=squeeze).produce(
                topic,
                record.value,
                record.key,
                record.partition,
                on_delivery=lambda error, _: done(None if error is None else _errors.not_sent(error, topic)),
                timestamp=record.timestamp,
                headers=record.headers,  # type: ignore[arg-type]  # The client's list is declared invariant.
            )
        except BufferError:
            done(PublishError("the Kafka client's queue is full; wait, or raise queue.buffering.max.messages"))
        except KafkaException as error:
            done(_errors.not_sent(error.args[0], topic))
        except RedeliverError as error:
            done(error)

    def send(self, topic: str, records: Sequence[Record], *, may_squeeze: bool = False) -> list[Exception | None]:
        """With `may_squeeze`, a record that is too large is compressed, as its original may have been."""
        results = self._send(topic, records, squeeze=False)
        for index, result in enumerate(results):
            # The broker's limit applies to a whole batch, so small records can fail together.
            if isinstance(result, MessageTooLarge) and (may_squeeze or len(records) > 1):
                (results[index],) = self._send(topic, [records[index]], squeeze=may_squeeze)
        return results

    def close(self) -> None:
        with self._lock:
            self._closed = True
            clients, self._clients = list(self._clients.values()), {}
        for client in clients:
            client.close()

    def _send(self, topic: str, records: Sequence[Record], *, squeeze: bool) -> list[Exception | None]:
        results: dict[int, Exception | None] = {}
        finished = threading.Event()

        def done(index: int, error: Exception | None) -> None:
            results[index] = error
            if len(results) == len(records):
                finished.set()

        deadline = time.monotonic() + self._settings.timeout + _GRACE
        for index, record in enumerate(records):
            self.start(topic, record, functools.partial(done, index), squeeze=squeeze)
        if records:
            finished.wait(deadline - time.monotonic())
        silence = PublishUnknown(f"Kafka did not confirm a message for {topic!r} in {self._settings.timeout:g} s")
        return [results.get(index, silence) for index in range(len(records))]

    def _native(self, topic: str, *, squeeze: bool) -> confluent_kafka.Producer:
        with self._lock:
            if self._closed:
                raise BrokerUnavailable("this connection to Kafka is closed")
            client = self._clients.get(squeeze)
            if client is None or client.ended.is_set():
                client = self._clients[squeeze] = _Client(self._settings, topic, squeeze=squeeze)
            return client.native
