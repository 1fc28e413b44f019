"""One pass over a dead-letter topic."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from redeliver import RedeliverError
from redeliver.adapter import Browser, Delivery, Route
from redeliver_kafka import _conventions, _names
from redeliver_kafka._admin import Admin
from redeliver_kafka._marks import Marks, Place
from redeliver_kafka._producer import Producer
from redeliver_kafka._reader import Reader
from redeliver_kafka._records import to_delivery
from redeliver_kafka._settings import Settings
from redeliver_kafka._topics import Topics


def _place(letter: Delivery) -> Place:
    return letter.receipt.message.partition(), letter.receipt.message.offset()


class KafkaBrowser(Browser):
    """It sees the letters that were there when it was opened."""

    def __init__(self, settings: Settings, admin: Admin, producer: Producer, topics: Topics, route: Route) -> None:
        self._admin = admin
        self._route = route
        self._latest: list[Place] = []
        self._first_kept: dict[int, int] = {}
        self._removed_some = False
        self._marks: Marks | None = None
        group = _names.group_of(route)
        topic = admin.topics([_names.check_topic(route.dead_letter)]).get(route.dead_letter)
        self._spans = {} if topic is None else admin.spans(topic)
        self._reader = Reader(settings, group, route.dead_letter, self._spans)
        if topic is not None and any(self._spans.values()):
            self._marks = Marks(settings, admin, producer, topics, topic, group)
            try:
                self._marks.catch_up()
            except BaseException:
                self._marks.close()
                raise

    def count(self) -> int:
        """The offsets that are not marked as removed. A transaction's marker has one too."""
        removed = () if self._marks is None else self._marks.removed
        gone = sum(offset in self._spans.get(partition, ()) for partition, offset in removed)
        return sum(map(len, self._spans.values())) - gone

    def read(self, limit: int) -> Sequence[Delivery]:
        self._note_what_stays()
        letters: list[Delivery] = []
        while self._marks is not None and not letters and (batch := self._reader.read(limit)):
            removed = self._marks.removed
            letters = [to_delivery(each, self) for each in batch if (each.partition(), each.offset()) not in removed]
        self._latest = [_place(letter) for letter in letters]
        for letter in letters:
            _conventions.read_letter(letter, self._route)
        return letters

    def claim(self, letters: Sequence[Delivery]) -> list[bool]:
        """For each letter, whether this pass is the one that may send it."""
        mine = set() if self._marks is None else self._marks.claim([_place(letter) for letter in letters])
        return [_place(letter) in mine for letter in letters]

    def remove(self, letters: Sequence[Delivery]) -> int:
        self._removed_some = True
        return 0 if self._marks is None else self._marks.remove([_place(letter) for letter in letters])

    def close(self) -> None:
        self._reader.close()
        self._note_what_stays()
        marks, self._marks = self._marks, None
        if marks is not None:
            with contextlib.closing(marks), contextlib.suppress(RedeliverError):
                if self._removed_some:
                    self._trim(marks)

    def _note_what_stays(self) -> None:
        for partition, offset in self._latest:
            if self._marks is not None and (partition, offset) not in self._marks.removed:
                self._first_kept.setdefault(partition, offset)
        self._latest = []

    def _trim(self, marks: Marks) -> None:
        """Delete each partition up to its first letter that stays."""
        starts = {**self._reader.positions, **self._first_kept}
        ends = {(self._route.dead_letter, n): start for n, start in starts.items() if start > self._spans[n].start}
        if self._admin.trim(ends):
            marks.forget_before(starts)
