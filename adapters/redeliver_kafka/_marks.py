"""Which dead letters are removed. Kafka can delete only the start of a partition, so a side topic lists the others.

That topic has one partition, which gives all passes the same order of events. A redrive claims its letters there before
it sends them, so that two redrives at once send each letter once.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import time
from collections.abc import Collection, Mapping

from confluent_kafka import Message

from redeliver import RedeliverError
from redeliver_kafka import _names
from redeliver_kafka._admin import Admin, Topic
from redeliver_kafka._producer import Producer
from redeliver_kafka._reader import Reader
from redeliver_kafka._records import Record
from redeliver_kafka._settings import Settings
from redeliver_kafka._topics import Topics

Place = tuple[int, int]
"""A partition and an offset."""

_CLAIM_LASTS = 10.0  # Then its redrive counts as dead. If it is only slow, its batch is sent twice.


class Marks:
    def __init__(
        self, settings: Settings, admin: Admin, producer: Producer, topics: Topics, letters: Topic, group: str
    ) -> None:
        self.removed: dict[Place, str] = {}
        """By which pass."""
        self._settings = settings
        self._admin = admin
        self._producer = producer
        self._topics = topics
        self._letters = letters
        self._group = group
        self._name = _names.marks_topic(letters.name)
        self._pass = os.urandom(8).hex()
        self._numbers = itertools.count()
        self._claims: dict[Place, tuple[str, float]] = {}
        self._records: dict[bytes, dict[int, int]] = {}
        """The highest offset in each partition that a record speaks of."""
        self._topic = admin.topics([self._name]).get(self._name)
        self._reader: Reader | None = None

    def catch_up(self) -> None:
        if self._topic is None:
            return
        span = self._admin.spans(self._topic)[0]
        if self._reader is None:
            self._reader = Reader(self._settings, self._group, self._name, {0: span})
        self._reader.ends[0] = span.stop
        while batch := self._reader.read(500, follow=True):
            for message in batch:
                self._apply(message)

    def claim(self, places: Collection[Place]) -> set[Place]:
        """Those that this pass may send. It waits while another pass has some, until they are removed or free."""
        mine: set[Place] = set()
        waiting_since = time.time()
        while wanted := {place for place in places if place not in mine and place not in self.removed}:
            # A claim from a clock that runs ahead is waited out on ours.
            stale = time.time() > waiting_since + 2 * _CLAIM_LASTS
            if free := [place for place in wanted if stale or self._is_free(place, time.time())]:
                self._write("claimed", free)
            else:
                time.sleep(0.05)
                self.catch_up()
            mine |= {place for place in wanted if place not in self.removed and (stale or self._is_mine(place))}
        return mine

    def remove(self, places: Collection[Place]) -> int:
        """Returns how many of them no other pass had removed first."""
        if wanted := [place for place in places if place not in self.removed]:
            self._write("removed", wanted)
        return sum(self.removed.get(place) == self._pass for place in places)

    def forget_before(self, starts: Mapping[int, int]) -> None:
        """Let compaction take the marks of letters that are deleted."""
        gone = [key for key, last in self._records.items() if all(last[n] < starts.get(n, 0) for n in last)]
        self._producer.send(self._name, [Record(None, key, [], partition=0) for key in gone])

    def close(self) -> None:
        try:
            if unsent := [place for place in self._claims if self._is_mine(place)]:
                with contextlib.suppress(RedeliverError):  # The claims end by themselves.
                    self._write("released", unsent)
        finally:
            if self._reader is not None:
                self._reader.close()

    def _is_mine(self, place: Place) -> bool:
        return place in self._claims and self._claims[place][0] == self._pass

    def _is_free(self, place: Place, at: float) -> bool:
        return place not in self._claims or self._claims[place][1] + _CLAIM_LASTS < at

    def _write(self, state: str, places: Collection[Place]) -> None:
        self._topic = self._topic or self._topics.ensure_marks(self._letters)
        # The id keeps these from hiding the letters of a later topic with the same name.
        mark = {"topic": self._letters.id, "by": self._pass, "state": state, "letters": sorted(places)}
        key = f"{self._pass}-{next(self._numbers)}".encode()
        record = Record(json.dumps(mark, separators=(",", ":")).encode(), key, [], partition=0)
        if error := self._producer.send(self._name, [record])[0]:
            raise error
        self.catch_up()

    def _apply(self, message: Message) -> None:
        key = message.key() or b""
        self._records.pop(key, None)
        try:
            mark = json.loads(message.value() or b"")
            places = sorted((int(partition), int(offset)) for partition, offset in mark["letters"])
            topic, by, state = mark["topic"], str(mark["by"]), mark["state"]
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
            return  # A tombstone, or another writer's record.
        self._records[key] = dict(places) if topic == self._letters.id else {}
        at = message.timestamp()[1] / 1000
        for place in places if topic == self._letters.id else ():
            if state == "removed":
                self.removed.setdefault(place, by)
                self._claims.pop(place, None)
            elif state == "claimed" and place not in self.removed and self._is_free(place, at):
                self._claims[place] = (by, at)
            elif state == "released" and self._claims.get(place, ("",))[0] == by:
                del self._claims[place]
