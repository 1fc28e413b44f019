"""Reads ranges of offsets outside any group, so that it commits nothing and disturbs no other reader."""

from __future__ import annotations

import time
from collections.abc import Mapping

from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from redeliver import BrokerUnavailable
from redeliver_kafka import _clients, _errors
from redeliver_kafka._settings import Settings


class Reader:
    def __init__(self, settings: Settings, group: str, topic: str, spans: Mapping[int, range]) -> None:
        """The client wants a `group`, though it never joins it."""
        self.positions = {number: span.start for number, span in spans.items()}
        """Every record before these offsets has been returned."""
        self.ends = {number: span.stop for number, span in spans.items()}
        """It reads up to these. They may be raised."""
        self._settings = settings
        self._group = group
        self._topic = topic
        self._doing = f"read the topic {topic!r}"
        self._troubles = _errors.Troubles(self._doing, settings)
        self._client: _clients.Consumer | None = None

    def read(self, limit: int, *, follow: bool = False) -> list[Message]:
        """The next records, or none at the end. With `follow`, one that was written after the end is returned too."""
        found: list[Message] = []
        started = time.monotonic()
        with _errors.translated(self._doing, self._settings):
            while not found and any(self.positions[number] < end for number, end in self.ends.items()):
                client = self._open()
                if (first := client.poll(0.1)) is not None:
                    batch = [first, *(client.consume(limit - 1, 0) if limit > 1 else ())]
                    found = [message for message in batch if self._accept(message, follow)]
                if not found and time.monotonic() > started + self._settings.timeout:
                    cause = self._troubles.cause(started) or f"Kafka sent nothing in {self._settings.timeout:g} s"
                    raise BrokerUnavailable(f"can't {self._doing}: {cause}")
        return found

    def skip_to(self, partition: int, offset: int) -> None:
        self.positions[partition] = max(offset, self.positions[partition])
        self.close()

    def close(self) -> None:
        """A later `read` goes on from the same positions."""
        client, self._client = self._client, None
        if client is not None:
            client.end()

    def _open(self) -> _clients.Consumer:
        if self._client is None:
            self._client = self._settings.consumer(_clients.Consumer, self._group, error_cb=self._troubles)
            self._client.list_topics(self._topic, self._settings.timeout)  # Or else it looks a second later.
            self._client.assign([TopicPartition(self._topic, *place) for place in self.positions.items()])
        return self._client

    def _accept(self, message: Message, follow: bool) -> bool:
        error, number, offset = message.error(), message.partition() or 0, message.offset() or 0
        if error is not None and error.code() != KafkaError._PARTITION_EOF:
            if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
                return False
            raise KafkaException(error)
        if offset < self.positions[number]:
            return False
        after = offset if error is not None else offset + 1
        self.positions[number] = after if follow else min(after, self.ends[number])
        return error is None and (follow or offset < self.ends[number])
