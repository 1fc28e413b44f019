"""A pass over the dead letters of a source."""

from __future__ import annotations

import logging
import queue
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pulsar

from redeliver import AuthenticationError, BrokerUnavailable, RedeliverError
from redeliver.adapter import Browser, Delivery, Route
from redeliver_pulsar import _binding, _names, _reading, _redrives, _topics
from redeliver_pulsar._admin import Admin
from redeliver_pulsar._client import Connection, all_succeed
from redeliver_pulsar._errors import Busy, Missing, translated
from redeliver_pulsar._feed import Feed
from redeliver_pulsar._names import DEAD_LETTER_SUBSCRIPTION
from redeliver_pulsar._plan import Plan
from redeliver_pulsar._settings import Settings

_log = logging.getLogger("redeliver.pulsar")
_QUEUE_SIZE = 500
_BATCH_BYTES = 16 * 2**20


class PulsarBrowser(Browser):
    """Reads as the Exclusive consumer of the subscription that keeps the letters, and acks only those to be removed.

    A Shared consumer would stop at 50,000 unacked letters, and a Reader would show the removed ones.
    """

    def __init__(self, settings: Settings, admin: Admin | None, plan: Plan, route: Route) -> None:
        self._admin, self._plan, self.route = admin, plan, route
        self.has_letters = False
        """The pass is open, and has met a letter."""

        self.has_plain_letters = False
        """It has met one whose writer may not read the retry topic."""

        self.reader_checked = False
        self._action = f"read {plan.dead_letters.topic}"
        self._connection = Connection(settings)
        self._feeds: list[Feed] = []
        self._partitions: dict[Feed, _Partition] = {}
        self._unread: list[_Partition] = []
        self._removed_from: set[Feed] = set()
        try:
            for topic in self._letter_topics():
                self._open(topic)
        except BaseException:
            self.close()
            raise

    def _letter_topics(self) -> list[str]:
        """Those that `Admin.stats` counts."""
        plan, connection = self._plan, self._connection
        own = plan.dead_letters.topic
        if self._admin is not None:
            try:
                return [*filter(self._admin.exists, [own]), *self._admin.partitions_letters(plan)]
            except RedeliverError as error:
                _log.warning("the letters of %s are read without admin_url: %s", plan.source, error)
        is_there = _topics.exists if _topics.can_be_listed(own) else _topics.has_messages
        topics = [] if is_there(connection, own) is False else [own]
        # A role that may only read the letters knows of no partitions, and another's topics may be closed to it.
        with suppress(AuthenticationError, Missing):
            if _topics.exists(connection, plan.source) is not False:
                partitions = _topics.partitions(connection, plan.source)
                others = _names.partitions_letters(partitions, plan.source, plan.subscription, own)
                topics += [topic for topic in others if _topics.has_messages(connection, topic)]
        return topics

    def _open(self, topic: str) -> None:
        configuration = _binding.consumer_configuration(
            pulsar.ConsumerType.Exclusive,
            _QUEUE_SIZE,
            key_reader=self._plan.key_reader,
            replicated=True,
            ack_group=1,  # Or `remove` would wait 100 ms for the client to send the last group.
            ack_receipts=True,
        )
        try:
            with translated(self._connection.settings, self._action):
                # One by one, because only a single partition can name its last message.
                for name in _topics.partitions(self._connection, topic):
                    self._feeds.append(feed := Feed(self._connection, name, DEAD_LETTER_SUBSCRIPTION, configuration))
                    self._partitions[feed] = _Partition(feed, self._admin, self._connection.settings.timeout)
                    self._unread.append(self._partitions[feed])
        except Missing:
            return
        except Busy:
            raise BrokerUnavailable(
                f"{topic} can have one reader at a time, and another listing, redrive, purge or consumer has its "
                f"subscription {DEAD_LETTER_SUBSCRIPTION!r}; try again when that has ended"
            ) from None

    def read(self, limit: int) -> Sequence[Delivery]:
        letters: list[Delivery] = []
        size = 0
        with translated(self._connection.settings, self._action):
            while self._unread and len(letters) < limit and size < _BATCH_BYTES:
                partition = self._unread[0]
                if (message := partition.next()) is None:
                    self.counted = (self.counted or 0) + partition.entries()
                    if self._unread.pop(0).held_back:
                        self.truncated = (
                            f"Pulsar holds back the rest of {partition.feed.topic}; "
                            "lift its limit on the dispatch rate, or raise operation_timeout_seconds"
                        )
                    continue
                letter, native = _reading.read(message, partition.feed, copy_of=self._plan.source)
                if letter.receipt.locked:
                    self.truncated = f"a letter is left out, because {_reading.LOCKED}"
                    continue
                _reading.describe_letter(letter, native, self._plan, self.route)
                self.has_letters = True
                self.has_plain_letters |= _redrives.is_plain(letter)
                letters.append(letter)
                size += len(letter.body)
        return letters

    def remove(self, letters: Sequence[Delivery]) -> None:
        """The client reconnects by itself and forgets the acks that it lost, so only the broker's receipts count."""
        results: queue.SimpleQueue[pulsar.Result] = queue.SimpleQueue()
        with translated(self._connection.settings, self._action):
            for letter in letters:
                with letter.receipt.feed.open() as consumer:
                    if not consumer.is_connected():
                        raise _interrupted()
                    _binding.acknowledge_async(consumer, letter.receipt.message, results.put)
                self._removed_from.add(letter.receipt.feed)
                self._partitions[letter.receipt.feed].note_removal(letter.receipt.message)
        self.still_readable = (
            f"redeliver no longer shows the purged letters, but a Pulsar reader can still get them from "
            f"{self._plan.dead_letters.topic} until the broker deletes their ledger, which needs all of it to be acked "
            "and past the topic's retention"
        )
        if not all_succeed(results, len(letters), self._connection.settings.timeout):
            raise _interrupted()

    def count_kept(self) -> int:
        """A broker that keeps no acks for part of a batch still confirms them, so only a second look shows it."""
        kept = 0
        with suppress(Busy), translated(self._connection.settings, self._action):  # Another pass may get in first.
            for partition in self._partitions.values():
                kept += partition.count_kept()
        if kept:
            self.truncated = (
                f"Pulsar kept {kept:,} of the removed letters, which came in batches; "
                "turn on the broker's acknowledgmentAtBatchIndexLevelEnabled, or take all letters in one quick pass"
            )
        return kept

    def close(self) -> None:
        self.has_letters = False
        feeds, self._feeds = self._feeds, []
        cut_off = {feed for feed in feeds if not feed.retire()}
        changed, self._removed_from = self._removed_from, set()
        try:
            with translated(self._connection.settings, self._action):
                is_in_doubt = changed & cut_off or any(self._partitions[feed].has_begun_again() for feed in changed)
            if is_in_doubt or not self._connection.drop(*(feed.consumer for feed in changed)):
                raise _interrupted()
        finally:
            self._connection.close()


class _Partition:
    """The letters that one partition had when the pass began."""

    def __init__(self, feed: Feed, admin: Admin | None, patience: float) -> None:
        self.feed, self._admin, self._patience = feed, admin, patience
        self.held_back = False
        self._seen = (-1, -1, -1)
        self._entries = self._messages = self._removed = 0
        self._took_from_a_batch = False
        with feed.open() as self._consumer:
            self._first_consumer = self._consumer
            started = time.monotonic()
            self._last = _position(self._consumer.get_last_message_id())
        self._round_trip = time.monotonic() - started

    def next(self) -> Any:
        if self._last[1] < 0 or self._seen >= self._last:
            return None
        with self.feed.open() as consumer:
            # A feed that has subscribed again begins with the letters that this pass has seen and left.
            renewed, self._consumer = consumer is not self._consumer, consumer
            while (message := self._next_or_end()) is not None:
                position = _position(message.message_id())
                if position > self._seen:
                    self._entries += position[:2] != self._seen[:2]
                    self._messages += 1
                    self._seen = position
                    return message if position[:2] <= self._last[:2] else None
                if not renewed:  # the client reconnected by itself, and acks may be lost
                    raise _interrupted()
        return None

    def note_removal(self, message: Any) -> None:
        self._removed += 1
        self._took_from_a_batch |= message.message_id().batch_index() >= 0

    def count_kept(self) -> int:
        """The client acks a batch as a whole only if one consumer has read and acked all of it."""
        left = self._messages - self._removed
        took_all = not left and self._seen >= self._last and not self.feed.has_left(self._first_consumer)
        if took_all or not self._took_from_a_batch:
            return 0
        self.feed.renew()
        again = _Partition(self.feed, self._admin, self._patience)
        again._last = self._seen
        return max(0, sum(_position(each.message_id()) <= self._seen for each in iter(again.next, None)) - left)

    def has_begun_again(self) -> bool:
        """Where the client can't ask for receipts, this is the only trace of lost acks. It uses up a letter."""
        if self.feed.has_left(self._consumer):
            return False
        try:
            return _position(self._consumer.receive(0).message_id()) <= self._seen
        except pulsar.Timeout:
            return False

    def entries(self) -> int:
        """As the broker counts: a batch once, and each chunk, even of a letter that its writer never finished."""
        sent = 0
        if self._admin is not None and self._last[1] >= 0:
            try:
                sent = self._admin.sent(self.feed.topic, DEAD_LETTER_SUBSCRIPTION)
            except RedeliverError as error:
                _log.warning("the chunks in %s can't be counted: %s", self.feed.topic, error)
        return self._entries + max(0, sent - self._messages)

    def _next_or_end(self) -> Any:
        # If the last message was removed earlier, only silence marks the end. It counts when the broker answers a
        # request in the middle of it, and it lasts longer the slower the broker is.
        deadline = time.monotonic() + self._patience
        while (message := self._receive()) is None:
            has_more = self._has_more()
            started = time.monotonic()
            self._consumer.get_last_message_id()
            self._round_trip = max(self._round_trip, time.monotonic() - started)
            if (message := self._receive()) is not None:
                break
            if not self._consumer.is_connected():
                raise _interrupted()
            if not has_more or time.monotonic() > deadline:
                self.held_back = has_more
                break
        return message

    def _has_more(self) -> bool:
        """A limit on the dispatch rate, or slow storage, is silent too. Only the HTTP API shows the difference."""
        try:
            return bool(
                self._admin and not self._admin.has_read(self.feed.topic, DEAD_LETTER_SUBSCRIPTION, self._last[:2])
            )
        except RedeliverError as error:
            _log.warning("silence is taken for the end of %s: %s", self.feed.topic, error)
            return False

    def _receive(self) -> Any:
        try:
            return self._consumer.receive(int(1000 * min(0.5 + 10 * self._round_trip, 5)))
        except pulsar.Timeout:
            return None


def _position(message_id: Any) -> tuple[int, int, int]:
    return message_id.ledger_id(), message_id.entry_id(), message_id.batch_index()


def _interrupted() -> BrokerUnavailable:
    return BrokerUnavailable("the connection to Pulsar broke during the pass; no letter is lost, so run it again")
