"""The producers of one adapter."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress
from typing import Any

import attrs
import pulsar

from redeliver import ConfigurationError
from redeliver_pulsar import _binding, _schemas, _topics
from redeliver_pulsar._client import Connection
from redeliver_pulsar._errors import SchemaRefused, translated
from redeliver_pulsar._hosts import knock
from redeliver_pulsar._plan import Target
from redeliver_pulsar._schemas import Schema, Unchanged
from redeliver_pulsar._settings import Settings

_log = logging.getLogger("redeliver.pulsar")
_MOST_PRODUCERS = 1000


@attrs.frozen
class Format:
    """What a message needs of its producer."""

    schema: Schema | None = None
    schema_topic: str | None = attrs.field(default=None, eq=False)
    """Where the schema's older versions are."""

    encryption_key: str | None = None
    key_reader: pulsar.CryptoKeyReader | None = None


@attrs.define(eq=False)
class Producer:
    native: Any
    borrowed: bool = False
    """Its schema is the topic's own, and not that of the messages."""

    # `is_connected` waits for a mutex while it holds the GIL, and a Python router does the reverse inside `send_async`.
    lock: threading.Lock = attrs.field(factory=threading.Lock)

    def connected(self) -> bool:
        with self.lock:
            return bool(self.native.is_connected())


class Producers(Connection):
    """One producer for each target and format, made when first needed.

    Workers use another client. This one drops its connection when the broker rejects a send, which must not redeliver
    what they hold.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._made: dict[tuple[Target, Format], Producer] = {}
        self._schemas: dict[tuple[str, int], Schema] = {}
        self._making: dict[int, threading.Lock] = {}

    def schema(self, topic: str, version: int) -> Schema | None:
        if (topic, version) not in self._schemas and (schema := _schemas.fetch(self, topic, version)):
            self._schemas[topic, version] = schema
        return self._schemas.get((topic, version))

    def register(self, topic: str, schema: Schema, source: str) -> None:
        """Give a topic the source's versions up to this one. Once it has a newer one, it may refuse an older."""
        if not schema.writable or _schemas.fetch(self, topic, _schemas.LATEST) == schema:
            return
        for version in _schemas.history(self, source, schema):
            with suppress(SchemaRefused):
                if version.writable:
                    self.drop(self._create(topic, version, {}))

    def get(self, target: Target, form: Format) -> Producer:
        key = (target, form)
        if (producer := self._made.get(key)) and producer.connected():
            return producer
        with self._making.setdefault(hash(target.topic) % 64, threading.Lock()):
            if producer := self._made.get(key):
                if producer.connected():
                    return producer
                self.discard(producer)  # a new one connects now, where this one may be in a long backoff
            if self.settings.client is None and not self._any_connected():
                knock(self.settings)
            for oldest in list(self._made.values())[: -_MOST_PRODUCERS + 1]:
                self.discard(oldest)
            producer = self._made[key] = self._make(target, form)
            return producer

    def _any_connected(self) -> bool:
        return any(producer.connected() for producer in list(self._made.values()))

    def _make(self, target: Target, form: Format) -> Producer:
        # The client's timer would fail a long pipeline that is making progress, so the sender keeps the deadline.
        # It also does the waiting for room in the queue, which in the client would have no end.
        keywords = {**target.keywords, "send_timeout_millis": 0, "block_if_queue_full": False}
        if keywords["producer_name"] and (others := sum(key[0] is target for key in list(self._made))):
            keywords["producer_name"] = f"{keywords['producer_name']}-{others + 1}"
        if form.encryption_key is not None and not keywords["encryption_key"]:
            keywords |= {"encryption_key": form.encryption_key, "crypto_key_reader": form.key_reader}
        schema = form.schema if form.schema and form.schema.writable else None
        if target.takes == "messages":
            return Producer(self._create(target.topic, schema, keywords))
        if target.takes == "dead letters":
            # The broker may have deleted the topic, with its subscription, while it was empty and unused.
            _topics.keep_dead_letters(self, target.topic)
        if schema and form.schema_topic:
            self.register(target.topic, schema, form.schema_topic)
            with suppress(SchemaRefused):
                return Producer(self._create(target.topic, schema, keywords))
            _log.warning("%s refuses the schema of its source, so copies go without one", target.topic)
        return self._make_untyped(target, form, keywords)

    def _make_untyped(self, target: Target, form: Format, keywords: dict[str, Any]) -> Producer:
        try:
            return Producer(self._create(target.topic, None, keywords))
        except SchemaRefused:
            # A Java consumer of the retry topic would misread a body that has the wrong version.
            own = _schemas.fetch(self, target.topic, _schemas.LATEST)
            if own is None or not own.writable or (form.schema and target.takes == "retries"):
                raise
        _log.warning("%s demands its own schema, so copies have that one, whatever wrote them", target.topic)
        return Producer(self._create(target.topic, own, keywords), borrowed=True)

    def _create(self, topic: str, schema: Schema | None, keywords: dict[str, Any]) -> Any:
        typed = {} if schema is None else {"schema": Unchanged(schema)}
        with translated(self.settings, f"write to {topic}"):
            try:
                return self.adopt(_binding.producer(self.client.create_producer(topic, **typed, **keywords)))
            except (TypeError, ValueError) as error:
                raise ConfigurationError(f"a setting of the producer for {topic} is wrong: {error}") from None

    def discard(self, producer: Producer) -> None:
        """Close it, which ends the resending of whatever it holds."""
        for key, other in list(self._made.items()):
            if other is producer:
                self._made.pop(key, None)
        self.drop(producer.native, patience=0 if self.silent else 1)
