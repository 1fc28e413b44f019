"""A member of a consumer group: its partitions, their commits, and their handover to other members.

A rebalance takes every partition away, and most come straight back. One that goes to another member while the engine
still holds some of its messages is handed over through its commit. The old owner marks the commit as held, finishes
those messages, and commits again without the mark, which Kafka accepts from any member. The new owner waits for that.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from redeliver import BrokerUnavailable, RedeliverError
from redeliver.adapter import Delivery, Route
from redeliver_kafka import _buffers, _clients, _errors, _names, _rungs, _sharing
from redeliver_kafka._offsets import Checkpoint
from redeliver_kafka._partition import Partition, Place
from redeliver_kafka._reports import Reports
from redeliver_kafka._settings import Settings

log = logging.getLogger("redeliver.kafka")

_COMMIT_EVERY = 0.05
_SLOW_COMMIT = 0.25
_RENEW_EVERY = 10.0  # Kafka forgets an old commit as soon as no member of the group reads its topic.
_BATCH = 500
_REBALANCING = (KafkaError.REBALANCE_IN_PROGRESS, KafkaError.ILLEGAL_GENERATION)


class Member:
    """One thread uses it. The client calls back on that thread, from within a poll."""

    def __init__(self, settings: Settings, route: Route, others: _sharing.Commits) -> None:
        """`others` are another group's commits in the retry topic. What they have finished is left out."""
        self.serving: list[Partition] = []
        """The partitions from which records may be taken now."""
        self.taken_back: list[Delivery] = []
        self.lost = 0
        """Messages that Kafka deleted before the group had finished them."""
        self._retry_topic = _names.retry_topic(route)
        self.group = _names.group_of(route)
        self.topics: Sequence[str] = (route.source, self._retry_topic)
        if route.guarded:
            self.group, self.topics = _names.guard_group(self.group), (self._retry_topic,)
        self.standing_by = False
        self.was_cut = False
        """A log has become shorter, so older commits in it may be wrong."""
        self._others = others
        self._settings = settings
        self._ordered = route.ordered
        self._doing = f"consume {route.source!r} in the group {self.group!r}"
        self._name = os.urandom(6).hex()
        self._partitions: dict[Place, Partition] = {}
        self.joining = True
        self.rebalances = 0
        """It grows whenever partitions are given or taken."""
        self._has_left_its_source = self._is_leaving = False
        self._committing: list[Partition] = []
        self._commit_at = self._renew_at = 0.0
        self.overdue_at = math.inf
        self._buffers = _buffers.Buffers()
        self._with_metadata = True
        self.reports = Reports(settings, self._doing, self)
        self._client = settings.consumer(
            confluent_kafka.Consumer,
            self.group,
            error_cb=self.reports.on_error,
            on_commit=self._on_commit,
            stats_cb=self.reports.on_statistics,
            throttle_cb=self.reports.on_throttle,
            **settings.member_of(self.group, route.source),
        )
        self._subscribe(self.topics)

    @property
    def connected(self) -> bool:
        return self.reports.failure is None

    @property
    def overdue(self) -> bool:
        """Commits are not getting through, so whatever is handled now is likely to be handled again."""
        return time.monotonic() > self.overdue_at

    def poll(self, timeout: float, *, drain: bool = True) -> None:
        """Sort all that the client has fetched, or only a batch, into the partitions. Wait for the first record."""
        try:
            with _errors.translated(self._doing, self._settings):
                self._fetch(timeout, drain)
        except BaseException as error:
            # What was fetched may have been dropped. If it read on, the gap would count as finished.
            interrupted = BrokerUnavailable(f"can't {self._doing}: a read was interrupted")
            self.reports.fail(error if isinstance(error, RedeliverError) else interrupted)
            raise
        if not self.joining and time.monotonic() > self.overdue_at + self._settings.timeout:
            cure = "check the nodes that hold the topic __consumer_offsets"
            self.reports.fail(
                BrokerUnavailable(f"can't {self._doing}: no commit has been confirmed for too long; {cure}")
            )
        if self.reports.failure is not None:
            raise self.reports.failure

    def tend(self) -> None:
        """Commit, go on with handovers, and fetch again where there is room. It does nothing more often than needed."""
        if self.joining or (clock := time.monotonic()) < self._commit_at:
            return
        self._commit_at = clock + _COMMIT_EVERY
        with _errors.translated(self._doing, self._settings):
            if len(self.serving) < len(self._partitions):
                self._hand_over()
                self._take_over()
            self._renew(clock)
            if not self._committing:  # Two at once might arrive in the wrong order.
                self._commit(wait=False)

    def commit_now(self) -> None:
        if not self.joining:
            self._commit(wait=True)

    def resume(self, partition: Partition) -> None:
        with _errors.translated(self._doing, self._settings):
            partition.paused = False
            self._client.resume([partition.at(partition.next)])
            self._seek([partition])  # Or else the client takes up to a second to notice.

    def resume_what_has_room(self) -> None:
        for partition in self._buffers.to_resume(self.serving):
            self.resume(partition)

    def start_a_rebalance(self) -> None:
        """Only the group's leader can assign new partitions, and it watches only its own topics.

        Any other member that joins again just gets its old partitions, unless its topics differ. Leaving would cost
        the acks in hand, and a static member can't. So this one does without its source until it has been assigned.
        """
        log.info("no member of the group %r has some partitions of %r, so it rebalances", self.group, self.topics[0])
        self._has_left_its_source = True
        self._subscribe([self._retry_topic])

    def stand_by(self) -> None:
        """Serve nothing more. Acks are still committed."""
        if not self.standing_by:
            log.info("the guard leaves %r to the member of its subscription's group that reads it", self._retry_topic)
        self.standing_by = True
        self._list_serving()

    def wanted_back(self) -> list[Delivery]:
        """What the engine holds of partitions that have gone to another member."""
        if self.joining or len(self.serving) == len(self._partitions):
            return []
        return [delivery for p in self._partitions.values() if p.leave_by for delivery in p.held.values()]

    def start_again(self, topic: str) -> None:
        """The topic was deleted and made again, so its offsets name other records."""
        for partition in self._partitions.values():
            if partition.topic == topic:
                partition.cut(0)
        self.reports.fail(BrokerUnavailable(f"the topic {topic!r} was made again, so it is read from its start"))

    def close(self) -> None:
        """Commit every ack, and leave the group."""
        for partition in self._partitions.values():
            if partition.busy:
                partition.held, partition.hopping, partition.ledger.changed = {}, 0, True
        try:
            # Only a member may commit, and a rebalance can last until a dead member's session ends.
            deadline = time.monotonic() + self._settings.session_timeout + self._settings.timeout
            while self.joining and self.reports.failure is None and self._changed() and time.monotonic() < deadline:
                if (message := self._client.poll(0.05)) is not None:
                    self.reports.has_no_error(message)
            self.commit_now()
            if unsaved := len(self._changed()):
                log.warning("the last acks on %d partitions were not committed, so they will be repeated", unsaved)
        except KafkaException as error:
            log.warning("the last acks were not committed: %s", self._settings.scrub(error.args[0].str()))
        finally:
            self._drop(self._partitions.values())
            self._leave()

    def _leave(self) -> None:
        """After a commit that got no answer, the client does not close until the broker is back. It may do so alone."""

        def close() -> None:
            try:
                self._client.close()
            except KafkaException as error:
                self._settings.log.error(error.args[0], "leave its group")

        self._is_leaving = True
        if not self.joining:
            # A callback can't tell whether the close waits for it. With a rebalance under way, the close does not.
            with contextlib.suppress(RedeliverError, KafkaException):  # After a fatal error there are no callbacks.
                self._subscribe(self.topics)
                self._client.unsubscribe()  # Or a subscription that was put off would keep the member in its group.
        _clients.close_aside(close, self._settings.session_timeout)

    def _subscribe(self, topics: Sequence[str]) -> None:
        on_assign, on_revoke, on_lost = (
            functools.partial(self._on_rebalance, act) for act in (self._on_assign, self._on_revoke, self._on_lost)
        )
        with _errors.translated(self._doing, self._settings):
            self._client.subscribe(list(topics), on_assign=on_assign, on_revoke=on_revoke, on_lost=on_lost)

    def _fetch(self, timeout: float, drain: bool) -> None:
        first = self._client.poll(timeout) if timeout > 0 else None
        if first is not None:
            self._sort([first])
        while self.reports.failure is None:
            rebalances = self.rebalances
            batch = self._client.consume(_BATCH, 0)
            is_last = len(batch) < _BATCH
            if rebalances == self.rebalances:
                self._sort(batch)
            elif (batch := list(filter(self.reports.has_no_error, batch))) and not self.joining:
                # Some of these were fetched before the rebalance and some after, and nothing says which.
                places = {(message.topic(), message.partition()) for message in batch}
                self._seek(p for place, p in self._partitions.items() if place in places and not p.leave_by)
            if batch or first is not None:
                self._pause_what_is_full(brisk=not drain)
            if is_last or not drain:
                break

    def _sort(self, messages: Sequence[Message]) -> None:
        stopped = set()
        for run in _runs(messages):
            message = run[0]
            error = message.error()
            if error is not None and not self.reports.has_no_error(message):
                continue
            partition = self._partitions.get((message.topic() or "", message.partition() or 0))
            if partition is None or partition.leave_by or partition in stopped or self.reports.failure is not None:
                continue
            offset, epoch = message.offset() or 0, message.leader_epoch() if error is None else None
            is_next = offset == partition.next and epoch == partition.epoch and error is None and partition.heard
            if not (is_next or self._follows(partition, offset, epoch, is_end=error is not None)):
                stopped.add(partition)
            elif error is None:
                if offset + len(run) >= partition.ledger.unseen:
                    partition.epoch = epoch
                partition.add(run, offset)
            else:
                partition.next = offset

    def _pause_what_is_full(self, *, brisk: bool) -> None:
        assigned = [partition for partition in self._partitions.values() if not partition.leave_by]
        if full := self._buffers.to_pause(assigned, brisk=brisk):
            self._client.pause([partition.at(partition.next) for partition in full])
            for partition in full:
                partition.paused = True

    def _follows(self, partition: Partition, offset: int, epoch: int | None, *, is_end: bool) -> bool:
        """Whether this record or end goes on from what was read. Kafka may have lost the log's tail, or its start."""
        went_back, is_newer, unseen = offset < partition.next, partition.is_newer(epoch), partition.ledger.unseen
        is_unproven = is_end and not partition.heard  # A log that was cut may have grown to just its old length.
        if (went_back or is_newer or is_unproven) and partition.epoch not in (None, partition.checked_epoch):
            # After a seek with an epoch, the client asks where that epoch ends, and goes back there if it must.
            partition.checked_epoch = partition.epoch
            self._client.seek(partition.at(partition.next, epoch=partition.epoch))
            return False
        if went_back or ((is_end or is_newer) and offset < unseen):
            partition.cut(offset)  # The next consumer starts from here.
            self.was_cut = True
            self.reports.fail(
                BrokerUnavailable(f"partition {partition.number} of {partition.topic!r} has become shorter")
            )
            return False
        if partition.next < 0:
            partition.ledger.pass_to(offset)
        elif offset > partition.next:  # Compaction and transactions leave gaps too, but not before the log's start.
            start, _ = self._client.get_watermark_offsets(partition.at(offset), cached=True)
            partition.deleted += filter(None, [range(partition.next, min(start, offset))])
            self.lost += partition.count_deleted()
        partition.heard, partition.checked_epoch = True, None
        return True

    def _seek(self, partitions: Iterable[Partition]) -> None:
        for partition in partitions:
            partition.fetch_afresh()
            self._client.seek(partition.at(partition.next))

    def _renew(self, clock: float) -> None:
        """A partition with no commit gets one too, or what Kafka deletes from it later would not be missed."""
        if is_due := clock >= self._renew_at:
            self._renew_at = clock + _RENEW_EVERY
        for partition in self.serving:
            if partition.heard and (is_due or (partition.committed is None and partition not in self._committing)):
                partition.ledger.changed = True

    def _changed(self) -> list[Partition]:
        return [p for p in self._partitions.values() if p.ledger.changed or p in self._committing]

    def _commit(self, *, wait: bool) -> None:
        for partition in self.serving:
            partition.catch_up()
        if not (changed := self._changed()):
            self.overdue_at = math.inf
            return
        self.overdue_at = min(self.overdue_at, time.monotonic() + _SLOW_COMMIT)
        offsets = []
        for partition in changed:
            checkpoint = partition.checkpoint(self._name)
            metadata = checkpoint.metadata if self._with_metadata else ""
            offsets.append(partition.at(checkpoint.offset, metadata, checkpoint.epoch))
        if not wait:
            self._committing = changed
            self._client.commit(offsets=offsets, asynchronous=True)
            return
        self._committing = []
        try:
            self._record(None, self._client.commit(offsets=offsets, asynchronous=False))
        except KafkaException as error:
            self._record(error.args[0], offsets)

    def _on_commit(self, error: KafkaError | None, offsets: Sequence[TopicPartition]) -> None:
        self._committing = []
        self._record(error, offsets)

    def _record(self, common: KafkaError | None, offsets: Sequence[TopicPartition]) -> None:
        if any((result.error or common) is None for result in offsets):
            self.overdue_at = math.inf
        for result in offsets:
            place, error = (result.topic, result.partition), result.error or common
            partition = self._partitions.get(place)
            if error is None:
                if partition is not None:
                    partition.committed = result.offset
                continue
            if partition is not None and not partition.wait_until:
                partition.ledger.changed = True
            if error.code() == KafkaError.OFFSET_METADATA_TOO_LARGE and self._with_metadata:
                self._with_metadata = False
                log.warning("Kafka's offset.metadata.max.bytes is under 4096, so a restart may repeat acked messages")
            elif refusal := self.reports.refusal(error):
                self.reports.fail(refusal)
            elif error.code() in _REBALANCING:
                log.debug("a commit waits for the group %r to rebalance: %s", self.group, error.name())
            else:
                self._settings.log.error(error, f"commit for the group {self.group!r}")

    def _read_commits(self, places: Iterable[Place], timeout: float) -> dict[Place, Checkpoint | None]:
        asked = [TopicPartition(*place) for place in places]
        found = self._client.committed(asked, timeout) if asked else []
        for result in found:
            if result.error is not None:
                raise KafkaException(result.error)
        own = {(at.topic, at.partition): Checkpoint.read(at.offset, at.metadata, at.leader_epoch) for at in found}
        return {place: _sharing.joined(commit, self._others.get(place)) for place, commit in own.items()}

    def _on_rebalance(
        self, act: Callable[[Sequence[TopicPartition]], None], _client: object, partitions: Sequence[TopicPartition]
    ) -> None:
        self.rebalances += 1
        if self._is_leaving:
            _clients.outwait_the_end(self._client, self._retry_topic)
        else:
            act(partitions)

    def _on_revoke(self, _partitions: object) -> None:
        leave_by = time.monotonic() + self._settings.handover_timeout
        self._drop([partition for partition in self._partitions.values() if partition.wait_until])
        for partition in self._partitions.values():
            if not partition.leave_by:
                partition.leave_by = leave_by
                partition.ledger.changed |= partition.busy
        self.commit_now()
        self.joining, self.serving = True, []

    def _on_lost(self, _partitions: object) -> None:
        self.joining = True
        self._drop(self._partitions.values())
        self.reports.fail(
            BrokerUnavailable(f"can't {self._doing}: the group's session ended, and its partitions moved on")
        )

    def _on_assign(self, assigned: Sequence[TopicPartition]) -> None:
        places = [(each.topic, each.partition) for each in assigned]
        try:
            commits = self._read_commits({*places, *self._partitions}, self._settings.timeout)
        except KafkaException as error:
            said = self._settings.scrub(error.args[0].str())
            self.reports.fail(self.reports.refusal(error.args[0]) or BrokerUnavailable(f"can't {self._doing}: {said}"))
            self._client.assign([])
            return
        self._drop([p for place, p in self._partitions.items() if not self._still_ours(p, commits[place])])
        share = _buffers.share_of_the_source(sum(topic != self._retry_topic for topic, _ in places))
        for place in places:
            if (partition := self._partitions.get(place)) is not None:
                partition.leave_by, partition.paused = 0.0, False
                partition.fetch_afresh()
                partition.ledger.changed |= partition.busy  # The commit says that it is held.
                continue
            partition = self._add(place, start := commits[place], share)
            if start is not None and start.writer != self._name and (left := start.held_until - time.time()) > 0:
                partition.wait_until = time.monotonic() + min(left, self._settings.handover_timeout)
        offsets = [self._partitions[place].at(self._partitions[place].next) for place in places]
        self._client.resume(offsets)  # A pause outlasts a rebalance.
        self._client.assign(offsets)
        self.joining, self.overdue_at = False, math.inf
        self._list_serving()
        if self._has_left_its_source:
            self._has_left_its_source = False
            self._subscribe(self.topics)

    def _still_ours(self, partition: Partition, commit: Checkpoint | None) -> bool:
        """Whether nobody else has committed since this member got the partition."""
        if commit is not None and commit.writer == self._name:
            return True
        return commit == partition.start and partition.committed is None

    def _add(self, place: Place, start: Checkpoint | None, share: int) -> Partition:
        topic, number = place
        if topic == self._retry_topic:
            capacity = _buffers.share_of_a_rung(number)
            partition = Partition(place, start, rung=_rungs.seconds_on(number), capacity=capacity)
        else:
            partition = Partition(place, start, rung=None, capacity=share, ordered=self._ordered)
        self._partitions[place] = partition
        return partition

    def _hand_over(self) -> None:
        now, unsaved = time.monotonic(), self._changed()
        leaving = [partition for partition in self._partitions.values() if partition.leave_by]
        if late := [partition for partition in leaving if partition.leave_by <= now and partition.held]:
            count = sum(len(partition.held) for partition in late)
            log.warning("%d messages went to another worker unfinished, because handover_timeout ran out", count)
        self._drop([p for p in leaving if p.leave_by <= now or not (p.busy or p in unsaved)])

    def _take_over(self) -> None:
        waiting = {place: partition for place, partition in self._partitions.items() if partition.wait_until}
        try:
            commits = self._read_commits(waiting, 1.0)
        except KafkaException as error:  # The coordinator is moving. If it stays away, the session ends.
            self.reports.on_error(error.args[0])
            return
        for place, partition in waiting.items():
            commit = commits[place] or partition.start
            if commit is not None and (not commit.held_until or partition.wait_until <= time.monotonic()):
                partition.resume_from(commit)
                self.lost += partition.count_deleted()
        self._list_serving()

    def _drop(self, partitions: Iterable[Partition]) -> None:
        for partition in list(partitions):
            self.taken_back += partition.drop()
            del self._partitions[partition.place]
        self._list_serving()

    def _list_serving(self) -> None:
        waits = self.joining or self.standing_by
        self.serving = [p for p in self._partitions.values() if not (waits or p.leave_by or p.wait_until)]


def _runs(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Records that follow each other in one partition and one leader epoch. An error, such as an end, comes alone."""
    # An offset less its index is the same all through a run.
    starts = [(each.offset() or 0) - index if each.error() is None else object() for index, each in enumerate(messages)]
    fields = (map(field, messages) for field in (Message.topic, Message.partition, Message.leader_epoch))
    rest = iter(messages)
    for _, run in itertools.groupby(zip(starts, *fields, strict=True)):
        yield list(itertools.islice(rest, len(list(run))))
