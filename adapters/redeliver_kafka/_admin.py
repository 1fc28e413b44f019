"""Questions to the cluster, and changes to its topics."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import confluent_kafka
from confluent_kafka import (
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    TopicCollection,
    TopicPartition,
    Uuid,
)
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    ListOffsetsResultInfo,
    NewTopic,
    OffsetSpec,
)

from redeliver import BrokerUnavailable, ConfigurationError, RedeliverError
from redeliver.adapter import drop_after_fork
from redeliver_kafka import _clients, _errors
from redeliver_kafka._coordinators import NEVER, Coordinators
from redeliver_kafka._offsets import Checkpoint
from redeliver_kafka._settings import Settings

_Key = TypeVar("_Key")
_Futures = Mapping[_Key, concurrent.futures.Future[Any]]

NO_ID = str(Uuid(0, 0))
"""From a node that has no topic ids until it is upgraded."""

_LONGEST_QUESTION = 10.0
_DOWN_FOR = 2.0
_PASSING = (
    KafkaError._AUTHENTICATION,
    KafkaError._TRANSPORT,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_CONTROLLER,
    KafkaError.NOT_COORDINATOR,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
)
_INDESCRIBABLE = (
    *_errors.DENIED,
    KafkaError.GROUP_ID_NOT_FOUND,
    KafkaError._INVALID_ARG,  # Its members are not consumers.
    KafkaError._BAD_MSG,  # This and the next: a member's assignment can't be read.
    KafkaError._UNDERFLOW,
)
"""Errors of a group's description after which it is safe to ask for its offsets."""


class _Failed(Exception):
    """Has the key of an answer, and its `KafkaError`."""


@attrs.frozen
class Topic:
    name: str
    id: str
    partitions: int
    replicas: int
    """Of the partition that has fewest."""
    in_sync: int
    allowed: frozenset[str] | None
    """What this user may do, such as `WRITE`, if the broker says."""


class Admin:
    """Any thread may use it. Making one fails within seconds if the cluster can't be reached."""

    def __init__(self, settings: Settings) -> None:
        version = confluent_kafka.version()
        if tuple(map(int, re.findall(r"\d+", str(version))[:3])) < (2, 15, 1):
            raise ConfigurationError(
                "confluent-kafka before 2.15.1 corrupts memory when it deletes records; "
                "run `pip install --upgrade confluent-kafka`"
            )
        self._settings = settings
        self._timeout = min(settings.timeout, _LONGEST_QUESTION)
        self._troubles = _errors.Troubles("ask the cluster", settings)
        make_client = functools.partial(settings.admin, _clients.AdminClient, error_cb=self._troubles)
        self._client: AdminClient | None = make_client()
        self.coordinators = Coordinators(make_client)
        drop_after_fork(self, ports=settings.ports)
        self._connected = False
        try:
            self.nodes()
            self._connected = True
        except RedeliverError:
            self.close()
            raise

    def close(self) -> None:
        self._client = None
        self.coordinators.close()

    def nodes(self) -> list[int]:
        found = self._ask("connect to Kafka", lambda client, wait: {0: client.describe_cluster(request_timeout=wait)})
        drop_after_fork(self, ports=[node.port for node in found[0].nodes])
        return [node.id for node in found[0].nodes]

    def topic_names(self) -> set[str]:
        with _errors.translated("list the topics", self._settings):
            return set(self._open().list_topics(timeout=self._timeout).topics)

    def topics(self, names: Collection[str], *, or_denied: bool = False) -> dict[str, Topic]:
        """Those that exist. With `or_denied`, one that this user may not see counts as missing."""
        wanted = TopicCollection(sorted(set(names)))
        found = self._ask(
            "look up the topic {!r}",
            lambda client, wait: client.describe_topics(
                wanted, include_authorized_operations=True, request_timeout=wait
            ),
            leave_out=(*_errors.MISSING, *(_errors.DENIED if or_denied else ())),
        )
        return {
            name: Topic(
                name,
                str(topic.topic_id),
                len(topic.partitions),
                min((len(each.replicas) for each in topic.partitions), default=0),
                min((len(each.isr) for each in topic.partitions), default=0),
                frozenset(operation.name for operation in topic.authorized_operations or ()) or None,
            )
            for name, topic in found.items()
        }

    def start(self, ask: Callable[[AdminClient], _Futures[_Key]]) -> _Futures[_Key]:
        """Ask, and don't wait for the answers."""
        with _errors.translated("ask the cluster", self._settings):
            (client := self._open()).poll(0)
            return ask(client)

    def configs(self, names: Collection[str], kind: str = "topic") -> dict[str, dict[str, str]]:
        """The settings of those topics or brokers whose settings this user may read."""
        if not names:
            return {}
        resources = [ConfigResource(kind, name) for name in names]
        found = self._ask(
            f"read a {kind}'s settings",
            lambda client, wait: client.describe_configs(resources, request_timeout=wait),
            leave_out=(*_errors.MISSING, *_errors.DENIED),
        )
        return {
            resource.name: {name: entry.value for name, entry in entries.items() if entry.value is not None}
            for resource, entries in found.items()
        }

    def create(self, name: str, partitions: int, replicas: int, config: Mapping[str, str]) -> Topic:
        """Make the topic unless somebody else just did, and return when clients can find it."""
        topic = NewTopic(name, partitions, replicas, config=dict(config))
        self._ask(
            "create the topic {!r}",
            lambda client, wait: client.create_topics([topic], request_timeout=wait, operation_timeout=wait),
            leave_out=(KafkaError.TOPIC_ALREADY_EXISTS,),
            timeout=self._settings.timeout,
        )
        deadline = time.monotonic() + self._settings.timeout
        while not (found := self.topics([name])):
            if time.monotonic() > deadline:
                raise BrokerUnavailable(f"Kafka has not finished creating the topic {name!r}")
            time.sleep(0.02)
        return found[name]

    def spans(self, topic: Topic) -> dict[int, range]:
        """The offsets that each partition has, without those of open transactions."""

        def ends(which: Any) -> dict[int, int]:
            wanted = {TopicPartition(topic.name, number): which for number in range(topic.partitions)}
            found = self._ask(
                f"read the offsets of {topic.name!r}",
                lambda client, wait: client.list_offsets(
                    wanted, isolation_level=IsolationLevel.READ_COMMITTED, request_timeout=wait
                ),
                passing=_errors.MISSING,  # A new topic's leader may not know it yet.
            )
            return {place.partition: result.offset for place, result in found.items()}

        firsts, lasts = ends(OffsetSpec.earliest()), ends(OffsetSpec.latest())  # type: ignore[no-untyped-call]
        return {number: range(first, lasts[number]) for number, first in sorted(firsts.items())}

    def groups(self) -> list[str]:
        found = self._ask(
            "list the groups", lambda client, wait: {0: client.list_consumer_groups(request_timeout=wait)}
        )
        for error in found[0].errors:
            self._settings.log.error(error, "list the groups of every node")
        return [group.group_id for group in found[0].valid]

    def sees_all_groups(self) -> bool:
        """Kafka leaves out the groups that this user may not see, and those of a node that does not answer."""
        found = self._ask(
            "list the groups",
            lambda client, wait: {
                0: client.list_consumer_groups(request_timeout=wait),
                1: client.describe_cluster(include_authorized_operations=True, request_timeout=wait),
            },
        )
        return not found[0].errors and any(each.name == "DESCRIBE" for each in found[1].authorized_operations or ())

    def assignments(self, groups: Sequence[str]) -> dict[str, set[str]]:
        """The topics that these groups' members are reading. A group that this user may not see is left out."""
        if not groups:
            return {}
        found = self._ask_coordinators(
            "look up the group {!r}", (_describing(groups), (*_errors.DENIED, KafkaError.GROUP_ID_NOT_FOUND))
        )
        return {
            name: {each.topic for member in group.members for each in member.assignment.topic_partitions}
            for name, group in found.items()
        }

    def commits(self, groups: Sequence[str]) -> dict[str, dict[tuple[str, int], Checkpoint]]:
        """What these groups have committed. One that this user may not see is left out.

        librdkafka crashes if the node that it asks for offsets is no longer the group's coordinator. Describing the
        group is safe, and shows that. So only a move between the two questions can still crash it.
        """
        if not groups:
            return {}

        def ask(client: AdminClient) -> _Futures[str]:
            futures: dict[str, concurrent.futures.Future[Any]] = {}
            for group in groups:  # The client takes one at a time.
                futures |= client.list_consumer_group_offsets(
                    [ConsumerGroupTopicPartitions(group)], request_timeout=NEVER
                )
            return futures

        found = self._ask_coordinators(
            "read the offsets of the group {!r}", (_describing(groups), _INDESCRIBABLE), (ask, _errors.DENIED)
        )
        for each in (each for result in found.values() for each in result.topic_partitions or () if each.error):
            self._settings.log.error(each.error, f"read a group's offset in {each.topic!r}")
        return {
            group: {
                (each.topic, each.partition): checkpoint
                for each in result.topic_partitions or ()
                if (checkpoint := Checkpoint.read(each.offset, each.metadata, each.leader_epoch))
            }
            for group, result in found.items()
        }

    def trim(self, ends: Mapping[tuple[str, int], int], *, wait: bool = True) -> bool:
        """Delete the records before these offsets, if this user may. Returns whether they are known to be gone."""
        places = [TopicPartition(topic, number, offset) for (topic, number), offset in ends.items()]

        def ask(client: AdminClient, seconds: float) -> _Futures[TopicPartition]:
            futures: _Futures[TopicPartition] = client.delete_records(
                places, request_timeout=seconds, operation_timeout=seconds
            )
            return futures

        # That permission is optional, and `doctor` tells if it is missing.
        client_log, doing = self._settings.log, "delete finished records"

        def note(future: concurrent.futures.Future[Any]) -> None:
            if (error := error_of(future)) and error.code() not in _errors.DENIED:
                client_log.error(error, doing)

        try:
            if places and wait:
                return bool(self._ask(doing, ask, leave_out=_errors.DENIED))
            for future in self.start(lambda client: ask(client, self._timeout)).values() if places else ():
                future.add_done_callback(note)
        except RedeliverError as error:
            client_log.warn(doing, f"finished records stay for now: {error}")
        return False

    def _open(self) -> AdminClient:
        if (client := self._client) is None:
            raise BrokerUnavailable("this connection to Kafka is closed")
        return client

    def _ask(
        self,
        doing: str,
        ask: Callable[[AdminClient, float], _Futures[_Key]],
        *,
        leave_out: Collection[int] = (),
        passing: Collection[int] = (),
        timeout: float | None = None,
    ) -> dict[_Key, Any]:
        """The answers, but for those with an error in `leave_out`. `{!r}` in `doing` stands for a failed one's key."""
        wait = timeout or self._timeout

        def attempt(deadline: float) -> dict[_Key, Any]:
            return self._answers(self._open(), lambda client: ask(client, wait), leave_out, deadline)

        return self._keep_trying(doing, attempt, wait, itertools.repeat(0.05), passing)

    def _ask_coordinators(
        self, doing: str, *questions: tuple[Callable[[AdminClient], _Futures[str]], Collection[int]]
    ) -> dict[str, Any]:
        """Put the questions to one client in turn, each with its `leave_out`. Returns the answers to the last."""

        def attempt(deadline: float) -> dict[str, Any]:
            self._open()
            with self.coordinators.client() as client:
                return [self._answers(client, ask, leave_out, deadline) for ask, leave_out in questions][-1]

        # The pauses grow, because each attempt takes a new client, which logs in and may ask for a token.
        return self._keep_trying(doing, attempt, self._timeout, (0.25 * 2**step for step in itertools.count()))

    def _keep_trying(
        self,
        doing: str,
        attempt: Callable[[float], dict[_Key, Any]],
        timeout: float,
        pauses: Iterator[float],
        passing: Collection[int] = (),
    ) -> dict[_Key, Any]:
        deadline = time.monotonic() + timeout
        while True:
            try:
                with _errors.translated(doing, self._settings):
                    return attempt(deadline)
            except _Failed as failure:
                key, error = failure.args
            left = deadline - 0.5 - time.monotonic()
            if error.code() not in (*_PASSING, *passing) or left <= 0:
                raise _errors.translate(error, doing.replace("{!r}", repr(key)), self._settings)
            time.sleep(min(next(pauses), left))

    def _answers(
        self,
        client: AdminClient,
        ask: Callable[[AdminClient], _Futures[_Key]],
        leave_out: Collection[int],
        deadline: float,
    ) -> dict[_Key, Any]:
        if self._connected:  # Otherwise the client may have told of a trouble already, and does so only once.
            client.poll(0)
        since = time.monotonic()
        futures = ask(client)
        self._wait(client, futures, since, deadline)
        answers = {}
        for key, future in futures.items():
            if (error := error_of(future)) is None:
                answers[key] = future.result()
            elif error.code() not in leave_out:
                raise _Failed(key, error)
        return answers

    def _wait(self, client: AdminClient, futures: _Futures[Any], since: float, deadline: float) -> None:
        """The client tells of a refused login or a closed port only on the side, and lets the request time out."""
        while concurrent.futures.wait(futures.values(), 0.05).not_done:
            client.poll(0)
            errors = self._troubles.since(since)
            for error in errors:
                if refusal := _errors.refusal(error, "connect", self._settings):
                    raise refusal
            all_down = any(error.code() == KafkaError._ALL_BROKERS_DOWN for error in errors)
            if time.monotonic() > (min(since + _DOWN_FOR, deadline) if all_down else deadline) - 0.1:
                cause = self._troubles.cause(since) or "no answer"
                raise BrokerUnavailable(
                    f"can't reach Kafka at {self._settings.hosts} ({cause}); check the hosts, "
                    "the broker's advertised.listeners, and whether it wants kafka+ssl:// or a login"
                )


def _describing(groups: Sequence[str]) -> Callable[[AdminClient], _Futures[str]]:
    return lambda client: client.describe_consumer_groups(list(groups), request_timeout=NEVER)


def error_of(future: concurrent.futures.Future[Any]) -> KafkaError | None:
    if (failure := future.exception()) is None:
        # For a leader that has not answered, the client gives an offset below zero, and drops the error.
        is_silent = isinstance(answer := future.result(), ListOffsetsResultInfo) and answer.offset < 0
        return KafkaError(KafkaError._TRANSPORT, "a partition's leader does not answer") if is_silent else None
    with contextlib.suppress(IndexError):
        if isinstance(error := failure.args[0], KafkaError):
            return error
    return KafkaError(KafkaError._FAIL, repr(failure))
