"""Typed topics: every type, every version, and namespaces that enforce them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pulsar.schema import AvroSchema, Integer, JsonSchema, Record, String, StringSchema

from redeliver import ConfigurationError, PublishError, Retry
from redeliver_pulsar import PulsarOptions
from tests.pulsar.support import ONCE, QUICK, Handler, run_java, succeeding, take, watch, work
from tests.waiting import until

pytestmark = pytest.mark.broker("pulsar")


class Row(Record):
    item = String()


class Counted(Record):
    count = Integer(default=1, required_default=True)
    item = String()


OLD = {"type": "record", "name": "Order", "fields": [{"name": "item", "type": "string"}]}
# With no default for the new field, the old version may come before this one but not after it.
NEW = {**OLD, "fields": [{"name": "count", "type": "int"}, *OLD["fields"]]}
READER = PulsarOptions(schema=AvroSchema(Counted))


@pytest.fixture
def strict(admin, namespace):
    admin.call("POST", f"namespaces/{namespace}/schemaValidationEnforced", True)
    admin.call("PUT", f"namespaces/{namespace}/schemaCompatibilityStrategy", "FORWARD")
    return f"persistent://{namespace}/orders"


def write_both_versions(client, topic):
    client.create_producer(topic, schema=AvroSchema(None, OLD)).send({"item": "old"})
    client.create_producer(topic, schema=AvroSchema(None, NEW)).send({"item": "new", "count": 7})


def values(handler):
    return sorted((message.value.item, message.value.count) for message in handler.seen)


def test_every_type_is_retried_dead_lettered_and_redriven(broker, broker_url, strict):
    run_java("TypedProducer", broker_url, strict)

    def cycle(kind):
        handler = Handler()
        options = READER if kind in ("INLINE", "SEPARATED") else None
        with broker.worker(strict + kind, handler, policy=QUICK, options=options) as worker:
            until(lambda: worker.health().dead_lettered == 1)
            assert broker.dead_letters(strict + kind).redrive(limit=1) == 1
            until(lambda: worker.health().dead_lettered == 2)
        assert handler.attempts == [1, 2, 3] * 2, kind
        assert len({(message.body, message.key) for message in handler.seen}) == 1
        assert options is None or values(handler) == [("tea", 1)] * 6

    kinds = ("INLINE", "SEPARATED", "STRING", "BOOL", "INT64", "DOUBLE", "INSTANT", "JSON", "PROTOBUF_NATIVE")
    with ThreadPoolExecutor(len(kinds)) as pool:
        list(pool.map(cycle, kinds))


@pytest.mark.parametrize("worker_first", [False, True])
def test_each_letter_has_its_version_where_schemas_are_enforced(broker, client, strict, worker_first):
    if worker_first:
        broker.declare(strict)
    write_both_versions(client, strict)

    def fail(message):
        if message.attempt == 1 and b"old" in message.body:
            raise Retry(after=1)  # so that the newer version is dead-lettered first
        raise KeyError

    work(broker, strict, fail, dead_lettered=2, policy=QUICK)
    letters = take(watch(client, f"{strict}-redeliver-DLQ"), 2)
    assert {(b"old" in each.data(), each._message.int_schema_version()) for each in letters} == {(True, 0), (False, 1)}


def test_topics_that_an_earlier_release_gave_only_the_newest_version(broker, client, strict, caplog):
    write_both_versions(client, strict)
    client.create_producer(f"{strict}-redeliver-DLQ", schema=AvroSchema(None, NEW)).close()
    work(broker, strict, Handler(), dead_lettered=2, policy=ONCE)
    letters = broker.dead_letters(strict)
    assert sorted(letter.message.properties["schema_version"] for letter in letters) == [0, 1]
    assert "demands its own schema" in caplog.text

    assert letters.redrive() == 2
    handler = succeeding()
    work(broker, strict, handler, handled=2, options=READER)
    assert values(handler) == [("new", 7), ("old", 1)]


def test_a_copy_that_its_topic_refuses_does_not_end_the_worker(broker, client, strict):
    write_both_versions(client, strict)
    client.create_producer(f"{strict}-redeliver-RETRY", schema=AvroSchema(None, NEW)).close()
    events = []
    with broker.worker(strict, Handler(), policy=QUICK, on_event=events.append) as worker:
        until(lambda: worker.health().dead_lettered and "copy_failed" in {event.kind for event in events})
        assert worker.health().alive


def test_the_value_is_read_with_the_writers_version_at_every_attempt(broker, client, topic):
    client.create_producer(topic, schema=AvroSchema(None, {**OLD, "name": "Counted"})).send({"item": "old"})
    grown = {**OLD, "name": "Counted", "fields": [{**NEW["fields"][0], "default": 0}, *OLD["fields"]]}
    client.create_producer(topic, schema=AvroSchema(None, grown)).send({"item": "new", "count": 7})
    handler = Handler()
    work(broker, topic, handler, dead_lettered=2, policy=QUICK, options=READER)
    assert values(handler) == [("new", 7)] * 3 + [("old", 1)] * 3
    assert {(m.value.item, m.properties["schema_version"]) for m in handler.seen} == {("old", 0), ("new", 1)}


def test_json_a_null_and_a_body_that_does_not_fit(broker, client, topic):
    producer = client.create_producer(topic, schema=JsonSchema(Row))
    producer.send(Row(item="tea"))
    producer.send(None)
    broker.publish(topic, b"{")
    handler = succeeding()
    work(broker, topic, handler, handled=2, dead_lettered=1, options=PulsarOptions(schema=JsonSchema(Row)))
    assert [message.value for message in handler.seen] == [Row(item="tea"), None]
    assert [letter.reason for letter in broker.dead_letters(topic)] == ["undecodable"]


def test_a_schema_of_another_type_fails_the_start(broker, client, topic):
    client.create_producer(topic, schema=AvroSchema(Row)).close()
    with pytest.raises(ConfigurationError, match=r"AVRO schema.*STRING"):
        broker.worker(topic, Handler(), options=PulsarOptions(schema=StringSchema()))


def test_publishing_under_a_version(broker, client, strict):
    broker.declare(strict)
    client.create_producer(strict, schema=AvroSchema(None, OLD)).close()
    body = AvroSchema(None, OLD).encode({"item": "tea"})
    with pytest.raises(ConfigurationError, match="schema_version"):
        broker.publish(strict, body)
    for wrong in (5, -1, "0"):
        with pytest.raises(PublishError, match="schema_version"):
            broker.publish(strict, body, properties={"schema_version": wrong})
    broker.publish(strict, body, properties={"schema_version": 0})
    handler = succeeding()
    work(broker, strict, handler, handled=1, options=READER)
    assert values(handler) == [("tea", 1)]
