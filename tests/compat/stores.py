"""Reads what a broker holds as plain data, and puts it back, with the broker's own client and none of redeliver.

Bytes are kept as Latin-1 text, so that a test can rename the source everywhere in a sample.
"""

import contextlib
import queue
import time
from urllib.parse import urlsplit

import amqp
import boto3
import confluent_kafka
import pulsar
import redis
import stomp

from tests.kafka.support import Native

WAIT = 3
"""The delay of the sample's retry. A broker that hides a waiting message shows it after this."""


class Redis:
    def __init__(self, url):
        self.client = redis.Redis.from_url(url, protocol=2, encoding="latin-1", decode_responses=True)
        self.close = self.client.close

    def read(self, source):
        readers = {
            "list": lambda key: self.client.lrange(key, 0, -1),
            "zset": lambda key: dict(self.client.zrange(key, 0, -1, withscores=True)),
            "hash": self.client.hgetall,
            "string": self.client.get,
        }
        lasting = [key for key in sorted(self.client.keys(f"*{source}*")) if self.client.pttl(key) == -1]
        kinds = {key: self.client.type(key) for key in lasting}
        return {key: {"type": kind, "value": readers[kind](key)} for key, kind in kinds.items()}

    def write(self, keys):
        now = time.time() * 1000
        writers = {
            "list": lambda key, items: self.client.rpush(key, *items),
            # Scores are due times in milliseconds, and the clock that wrote them may have been ahead of this one.
            "zset": lambda key, due: self.client.zadd(key, {item: min(at, now) for item, at in due.items()}),
            "hash": lambda key, fields: self.client.hset(key, mapping=fields),
            "string": self.client.set,
        }
        for key, held in keys.items():
            writers[held["type"]](key, held["value"])


class SQS:
    OF_A_FIFO_MESSAGE = ("MessageGroupId", "MessageDeduplicationId")

    def __init__(self, url):
        parts = urlsplit(url)
        keys = {"aws_access_key_id": parts.username, "aws_secret_access_key": parts.password}
        self.client = boto3.client("sqs", "us-east-1", endpoint_url=f"http://{parts.hostname}:{parts.port}", **keys)
        self.close = self.client.close

    def read(self, source):
        time.sleep(WAIT + 1)
        queues = {}
        for url in self.client.list_queues(QueueNamePrefix=source)["QueueUrls"]:
            names = ["MessageRetentionPeriod", "VisibilityTimeout"]
            names += ["FifoQueue"] if url.endswith(".fifo") else []
            attributes = self.client.get_queue_attributes(QueueUrl=url, AttributeNames=names)["Attributes"]
            found = self.client.receive_message(
                QueueUrl=url, MaxNumberOfMessages=10, MessageAttributeNames=["All"], AttributeNames=["All"]
            ).get("Messages", [])
            messages = [
                {"MessageBody": each["Body"], "MessageAttributes": each.get("MessageAttributes", {})}
                | {name: value for name, value in each["Attributes"].items() if name in self.OF_A_FIFO_MESSAGE}
                for each in found
            ]
            queues[url.rpartition("/")[2]] = {
                "attributes": attributes,
                "messages": messages,
                "ids": [each["MessageId"] for each in found],
                "tags": self.client.list_queue_tags(QueueUrl=url).get("Tags", {}),
            }
        return queues

    def write(self, queues):
        """A message gets a new id, and so does the tag that names it."""
        urls, ids = {}, {}
        for name, held in queues.items():
            urls[name] = self.client.create_queue(QueueName=name, Attributes=held["attributes"])["QueueUrl"]
            sent = [self.client.send_message(QueueUrl=urls[name], **each)["MessageId"] for each in held["messages"]]
            ids.update(zip(held.get("ids", ()), sent, strict=False))
        for name, held in queues.items():
            for tag, value in held.get("tags", {}).items():
                for old, new in ids.items():
                    tag = tag.replace(old, new)
                self.client.tag_queue(QueueUrl=urls[name], Tags={tag: value})


class RabbitMQ:
    def __init__(self, url):
        parts = urlsplit(url)
        connection = amqp.Connection(
            f"{parts.hostname}:{parts.port}", parts.username, parts.password, confirm_publish=True
        )
        connection.connect()
        self.channel = connection.channel()
        self.channel.auto_decode = False
        self.close = connection.close

    def _declare(self, name, arguments):
        self.channel.queue_declare(name, durable=True, auto_delete=False, arguments=arguments)

    def read(self, source):
        # AMQP can't list queues or their arguments. The broker confirms these by accepting them for queues that exist.
        forever = {"x-queue-type": "quorum", "x-consumer-timeout": 365 * 86_400_000, "x-delivery-limit": 2**31 - 1}
        waiting = {
            "x-queue-type": "quorum",
            "x-message-ttl": 3072,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": source,
            "x-dead-letter-strategy": "at-least-once",
            "x-overflow": "reject-publish",
        }
        dead = forever | {"x-overflow": "reject-publish", "x-redeliver1-role": "dead-letters"}
        queues = {}
        for suffix, arguments in ((".redeliver1.delay.3072ms", waiting), ("", forever), (".dead", dead)):
            self.channel.queue_declare(source + suffix, passive=True)
            self._declare(source + suffix, arguments)
            messages = iter(lambda name=source + suffix: self.channel.basic_get(name, no_ack=True), None)
            held = [{"body": each.body.decode("latin-1"), "properties": each.properties} for each in messages]
            queues[source + suffix] = {"arguments": arguments, "messages": held}
        return queues

    def write(self, queues):
        for name, held in queues.items():
            self._declare(name, held["arguments"])
        for name, held in queues.items():
            for each in held["messages"]:
                message = amqp.Message(each["body"].encode("latin-1"), **each["properties"])
                self.channel.basic_publish(message, routing_key=name)


class Pulsar:
    def __init__(self, url):
        self.client = pulsar.Client(url, logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Error))
        self.close = self.client.close

    def _subscribe(self, topic, subscription):
        earliest = pulsar.InitialPosition.Earliest
        return self.client.subscribe(topic, subscription, pulsar.ConsumerType.Shared, initial_position=earliest)

    def read(self, source):
        topics = {}
        for topic in (source, f"{source}-redeliver-RETRY", f"{source}-redeliver-DLQ"):
            consumer, messages = self._subscribe(topic, "redeliver"), []
            with contextlib.suppress(pulsar.Timeout):
                while each := consumer.receive(WAIT * 1000):
                    body = each.data().decode("latin-1")
                    messages.append({"body": body, "properties": each.properties(), "key": each.partition_key()})
            topics[topic] = {"subscription": "redeliver", "messages": messages}
        return topics

    def write(self, topics):
        for topic, held in topics.items():
            self._subscribe(topic, held["subscription"]).close()
            producer = self.client.create_producer(topic)
            for each in held["messages"]:
                producer.send(each["body"].encode("latin-1"), each["properties"], partition_key=each["key"] or None)


class ActiveMQ(stomp.ConnectionListener):
    SET_BY_THE_BROKER = frozenset(
        {"ack", "content-length", "destination", "message-id", "redelivered", "subscription", "timestamp"}
        | {"scheduledJobId"}  # It has the name of the broker's host.
    )
    QUEUES = ("/queue/{}", "/queue/DLQ.{}")

    def __init__(self, url):
        parts = urlsplit(url)
        self.frames = queue.SimpleQueue()
        self.on_message = self.on_receipt = self.frames.put
        self.connection = stomp.Connection12([(parts.hostname, parts.port)], auto_decode=False)
        self.connection.set_listener("", self)
        self.connection.connect(parts.username, parts.password, wait=True)
        self.close = self.connection.disconnect

    def read(self, source):
        time.sleep(WAIT)
        queues = {}
        for name in (each.format(source) for each in self.QUEUES):
            self.connection.subscribe(name, name, headers={"subscription-type": "ANYCAST"})
            queues[name] = []
            with contextlib.suppress(queue.Empty):
                while frame := self.frames.get(timeout=WAIT):
                    headers = {key: value for key, value in frame.headers.items() if key not in self.SET_BY_THE_BROKER}
                    queues[name].append({"body": frame.body.decode("latin-1"), "headers": headers})
        return queues

    def write(self, queues):
        for name, messages in queues.items():
            for each in messages:
                self.connection.send(name, each["body"].encode("latin-1"), headers=each["headers"], receipt="stored")
                self.frames.get(timeout=60)


class Artemis(ActiveMQ):
    SET_BY_THE_BROKER = ActiveMQ.SET_BY_THE_BROKER | {"__AMQ_CID", "_AMQ_SCHED_DELIVERY"}
    QUEUES = ("{}", "DLQ.{}", "redeliver.retries.{}")


class Kafka:
    """Each record goes back to its offset. A topic gets a new id, and so do the records that name it."""

    def __init__(self, url):
        self.native = Native(url.partition("://")[2])

    def close(self):
        self.native = None

    def read(self, source):
        def text(data):
            return None if data is None else data.decode("latin-1")

        topics = {}
        for name in sorted(name for name in self.native.topics() if name.startswith(source)):
            records = [
                {
                    "place": [each.partition(), each.offset()],
                    "timestamp": each.timestamp()[1],
                    "key": text(each.key()),
                    "value": text(each.value()),
                    "headers": [[header, text(value)] for header, value in each.headers() or ()],
                }
                for each in self.native.read(name)
            ]
            topics[name] = {
                "id": self.native.topic_id(name),
                "config": self.native.config(name, only_its_own=True),
                "spans": self.native.spans(name),
                "records": sorted(records, key=lambda record: record["place"]),
            }
        commits = [[each.topic, each.partition, each.offset, each.metadata] for each in self.native.commits(source)]
        return {"topics": topics, "group": source, "commits": sorted(commits)}

    def write(self, stored):
        ids = {}
        for name, held in stored["topics"].items():
            self.native.create(name, len(held["spans"]), **held["config"])
            ids[held["id"]] = self.native.topic_id(name)

        def data(text):
            for old, new in ids.items():
                text = text and text.replace(old, new)
            return None if text is None else text.encode("latin-1")

        # As old as they were when the last was written, or retention would take them.
        stamps = [record["timestamp"] for held in stored["topics"].values() for record in held["records"]]
        later = int(time.time() * 1000) - max(stamps)
        for name, held in stored["topics"].items():
            starts = {number: start for number, (start, _) in enumerate(held["spans"]) if start}
            deleted = [{"key": b"deleted", "partition": n} for n, start in starts.items() for _ in range(start)]
            records = [
                {
                    "partition": each["place"][0],
                    "timestamp": each["timestamp"] + later,
                    "key": data(each["key"]),
                    "value": data(each["value"]),
                    "headers": [(header, data(value)) for header, value in each["headers"]],
                }
                for each in held["records"]
            ]
            self.native.write(name, *deleted, *records, **{"enable.idempotence": True})
            for number, start in starts.items():
                self.native.delete_before(name, start, number)
            assert self.native.spans(name) == held["spans"]
        for commit in stored["commits"]:
            self.native.commit(stored["group"], confluent_kafka.TopicPartition(*commit))


STORES = {store.__name__.lower(): store for store in (ActiveMQ, Artemis, Kafka, Pulsar, RabbitMQ, Redis, SQS)}
