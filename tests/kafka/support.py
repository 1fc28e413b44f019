"""Kafka through its own client, as another program sees it."""

import contextlib
import socket
import struct
import threading
import time

from confluent_kafka import (
    OFFSET_BEGINNING,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import ConfigResource, ConfigSource, NewTopic, OffsetSpec

import testbed
from redeliver import Message, RedeliveryPolicy
from redeliver.adapter import Route
from redeliver_kafka import KafkaAdapter
from redeliver_kafka._clients import AdminClient, Consumer, Producer
from tests.waiting import until

QUICK = {"session.timeout.ms": 3000}
ONCE = RedeliveryPolicy(max_attempts=1)


def proxy_to(server):
    return testbed.Proxy(f"kafka://127.0.0.1:{server.ports['behind_proxy']}", port=server.ports["proxy"])


def segment(server, topic):
    (path,) = server.log.parent.glob(f"data/{topic}-0/*.log")
    return path


class Native:
    def __init__(self, hosts):
        self.settings = {"bootstrap.servers": hosts, "log_level": 0, "allow.auto.create.topics": False}
        self.admin = AdminClient(self.settings)

    def topics(self):
        return until(self._metadata).topics

    def _metadata(self):
        with contextlib.suppress(KafkaException):  # The question may go to a node that has just been killed.
            return self.admin.list_topics(timeout=5)

    def create(self, topic, partitions=1, **config):
        config = {name.replace("_", "."): str(value) for name, value in config.items()}
        self.admin.create_topics([NewTopic(topic, partitions, 1, config=config)])[topic].result()
        until(lambda: topic in self.topics() and self._has_leaders(topic))

    def _has_leaders(self, topic):
        with contextlib.suppress(KafkaException):
            return self.spans(topic)

    def make_again(self, topic):
        partitions, config = len(self.topics()[topic].partitions), self.config(topic, only_its_own=True)
        self.admin.delete_topics([topic])[topic].result()
        until(lambda: topic not in self.topics())
        self.create(topic, partitions, **config)

    def topic_id(self, topic):
        return str(self.admin.describe_topics(TopicCollection([topic]))[topic].result().topic_id)

    def config(self, topic, *, only_its_own=False):
        (future,) = self.admin.describe_configs([ConfigResource("topic", topic)]).values()
        own = ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        return {name: entry.value for name, entry in future.result().items() if entry.source == own or not only_its_own}

    def producer(self, topic, **settings):
        producer = Producer({**self.settings, **settings})
        producer.list_topics(topic, 30)
        return producer

    def write(self, topic, *records, **settings):
        """Each record is a body, or the keywords of `produce`."""
        producer, errors = self.producer(topic, **settings), []
        for record in records:
            fields = record if isinstance(record, dict) else {"value": record}
            producer.produce(topic, on_delivery=lambda error, _: errors.append(error), **fields)
        assert producer.flush(60) == 0 and not any(errors), errors

    def read(self, topic):
        partitions = set(self.topics()[topic].partitions)
        consumer = Consumer({**self.settings, "group.id": "-", "enable.auto.commit": 0, "enable.partition.eof": 1})
        consumer.list_topics(topic, 30)
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in partitions])
        records = []
        while partitions:
            record = consumer.poll(60)
            if record.error() is None:
                records.append(record)
            else:
                assert record.error().code() == KafkaError._PARTITION_EOF
                partitions.discard(record.partition())
        consumer.end()
        return records

    def spans(self, topic):
        """Each partition's first offset and its end."""
        places = [TopicPartition(topic, number) for number in sorted(self.topics()[topic].partitions)]
        ends = [
            self.admin.list_offsets(dict.fromkeys(places, at)) for at in (OffsetSpec.earliest(), OffsetSpec.latest())
        ]
        return [[end[place].result().offset for end in ends] for place in places]

    def stored(self, topic):
        """How many offsets the topic still has."""
        return sum(last - first for first, last in self.spans(topic))

    def delete_before(self, topic, offset, partition=0):
        for future in self.admin.delete_records([TopicPartition(topic, partition, offset)]).values():
            future.result()

    def commits(self, group):
        found = self.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group].result()
        return found.topic_partitions

    def committed(self, group, topic):
        return {each.partition: each.offset for each in self.commits(group) if each.topic == topic}

    def commit(self, group, place):
        self.admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, [place])])[group].result()

    def owners(self, group, topic):
        """The `client.id` that has each partition, once the group is stable."""
        found = self.admin.describe_consumer_groups([group])[group].result()
        return {
            each.partition: member.client_id
            for member in (found.members if found.state.name == "STABLE" else ())
            for each in member.assignment.topic_partitions
            if each.topic == topic
        }


class Calls(list):
    """A handler that notes each message. It holds a body that starts with "slow", and fails one with "poison"."""

    def __init__(self):
        self.gate = threading.Event()
        self.times = []

    def __call__(self, message):
        self.times.append(time.time())
        self.append(message)
        if message.body.startswith(b"slow"):
            assert self.gate.wait(120)
        if message.body.startswith(b"poison"):
            raise ValueError("on purpose")

    @property
    def bodies(self):
        return [message.body for message in self[:]]

    def wait(self, count):
        until(lambda: len(self) >= count, what=lambda: f"{count} calls, and got {len(self)}")
        return self


def fail(message):
    raise ValueError("on purpose")


def bury(broker, topic, count, handler=fail, **arguments):
    """Run a worker until it has made this many dead letters."""
    with broker.worker(topic, handler, **arguments) as worker:
        until(lambda: worker.health().dead_lettered >= count, what=worker.health)


def numbers(count):
    return [b"%d" % number for number in range(count)]


@contextlib.contextmanager
def consuming(url, topic, *, ordered=False, **settings):
    route = Route(source=topic, dead_letter=f"{topic}-dlt", ordered=ordered)
    with contextlib.closing(KafkaAdapter(url, **QUICK | settings)) as adapter:
        adapter.declare(route)
        with contextlib.closing(adapter.consume(route, 2**15)) as consumer:
            yield consumer


def take(consumer, count):
    held = []
    until(lambda: held.extend(consumer.receive(count - len(held), 0.1)) or len(held) >= count, pause=0)
    return held


def buried(broker, native, topic, count, **arguments):
    native.create(topic)
    broker.publish_many(topic, [Message(b"body", id=str(number)) for number in range(count)])
    bury(broker, topic, count, policy=ONCE, **arguments)
    return broker.dead_letters(topic, **arguments)


def problems(url, topic):
    with contextlib.closing(KafkaAdapter(url)) as adapter:
        findings = adapter.check(Route(source=topic, dead_letter=f"{topic}-dlt"))
    assert all(finding.cure for finding in findings if finding.status != "ok")
    return {
        (each.check, each.status, each.detail.split()[0].removeprefix(topic))
        for each in findings
        if each.status != "ok"
    }


def _crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def write_with_a_binary_header_name(port, topic):
    """No client writes one on purpose. This is a Produce request of version 3, with lengths as zigzag numbers."""
    record = b"\0\0\0" + b"\x01" + b"\x08body" + b"\x02" + b"\x02\xff" + b"\x02v"
    now = int(time.time() * 1000)
    covered = struct.pack(">hiqqqhii", 0, 0, now, now, -1, -1, -1, 1) + bytes([2 * len(record)]) + record
    batch = struct.pack(">qiibI", 0, len(covered) + 9, -1, 2, _crc32c(covered)) + covered
    request = struct.pack(">hhihhhiih", 0, 3, 1, -1, -1, 1, 30_000, 1, len(topic)) + topic.encode()
    request += struct.pack(">iii", 1, 0, len(batch)) + batch
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        connection.recv(1000)


def limit_fetches(port, client_id, bytes_a_second):
    """The client can't set a quota. This is an AlterClientQuotas request of version 0."""

    def text(value):
        return struct.pack(">h", len(value)) + value.encode()

    entry = struct.pack(">i", 1) + text("client-id") + text(client_id)
    entry += struct.pack(">i", 1) + text("consumer_byte_rate") + struct.pack(">d?", bytes_a_second, False)
    request = struct.pack(">hhihi", 49, 0, 1, -1, 1) + entry + b"\0"
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(struct.pack(">i", len(request)) + request)
        assert connection.recv(18, socket.MSG_WAITALL)[16:] == b"\0\0"
