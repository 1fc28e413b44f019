"""Two pieces of work never share an id, though other programs copy our headers and Kafka uses offsets again."""

import pytest

from redeliver import RedeliveryPolicy
from redeliver.adapter import unrefine_id
from tests.kafka.support import ONCE, Calls, bury, fail
from tests.waiting import until

pytestmark = pytest.mark.broker("kafka")


def copy(record, *, sealed=True, **changes):
    """As Kafka Streams and MirrorMaker do. Without the seal, it is as an earlier release wrote it."""
    headers = [pair for pair in record.headers() if sealed or pair[0] != "redeliver1_seal"]
    fields = {"key": record.key(), "value": record.value(), "headers": headers, "timestamp": record.timestamp()[1]}
    return fields | changes


def handled(broker, native, topic, *records):
    calls = Calls()
    native.create(topic, retention_ms=-1)  # Some records are dated 1970.
    native.write(topic, *records)
    with broker.worker(topic, calls):
        return calls.wait(len(records))


def test_records_made_from_one_of_ours_get_ids_and_keys_of_their_own_and_a_mirrored_one_does_not(broker, native, topic):
    broker.publish(topic, b"order", id="order-1", key="k", content_type="text/plain")
    (record,) = native.read(topic)
    changes = [{"key": b"a"}, {"key": b"b"}, {"key": None}, {"value": b"item"}, {"value": b"item"}, {"value": None}]
    parts = [copy(record, **change) for change in changes] + [copy(record, sealed=False, key=b"a")] * 2
    mirrored = [copy(record), copy(record, sealed=False), copy(record, headers=[*record.headers(), ("via", b"dc1")])]
    calls = handled(broker, native, f"{topic}-parts", *parts, *mirrored)
    assert [message.key for message in calls] == ["a", "b", None, "k", "k", "k", "a", "a", "k", "k", "k"]
    assert [message.id for message in calls[8:]] == ["order-1"] * 3
    assert len({message.id for message in calls}) == 9
    assert {unrefine_id(message.id)[0] for message in calls[:8]} == {"order-1"}
    assert {(message.id_is_stable, message.content_type) for message in calls} == {(True, "text/plain")}


def test_a_producer_that_sets_the_headers_itself_is_believed(broker, native, topic):
    records = [
        {"key": b"k", "headers": {"redeliver1_id": "a"}},
        {"headers": {"redeliver1_id": "b", "redeliver1_key": "k"}},
    ]
    assert [(each.id, each.key) for each in handled(broker, native, topic, *records)] == [("a", "k"), ("b", "k")]


def test_such_a_record_keeps_its_id_and_key_as_a_retry_a_letter_and_a_redrive(broker, native, topic):
    native.create(topic)
    broker.publish(f"{topic}-whole", b"order", key="k")
    native.write(topic, copy(native.read(f"{topic}-whole")[0], key=b"part"))
    seen = []
    arguments = {"handler": lambda message: seen.append(message) or fail(message)}
    bury(broker, topic, 1, policy=RedeliveryPolicy(delays=[0]), **arguments)
    assert broker.dead_letters(topic).redrive() == 1
    bury(broker, topic, 1, policy=ONCE, **arguments)
    assert [(each.id, each.key, each.attempt) for each in seen] == [(seen[0].id, "part", n) for n in (1, 2, 1)]


def test_a_copied_retry_brings_neither_its_attempts_nor_its_wait(broker, native, topic):
    with broker.worker(topic, fail, policy=RedeliveryPolicy(delays=["1h"])) as worker:
        broker.publish(topic, b"order", id="order-1", key="k")
        until(lambda: worker.health().retried)
    (retry,) = native.read(f"{topic}.redeliver-retry")
    records = [copy(retry, value=b"alert"), copy(retry, value=b"alert", sealed=False), copy(retry)]
    calls = handled(broker, native, f"{topic}-alerts", *records)
    assert [(each.attempt, each.last_error, each.properties["offset"]) for each in calls] == [
        (1, None, offset) for offset in range(3)
    ]
    assert len({message.id for message in calls}) == 3 and calls[2].id == "order-1"


def test_a_retry_and_a_letter_that_a_mirror_encoded_again_keep_their_history(broker, native, topic):
    def mirror(end):
        (record,) = native.read(topic + end)
        native.write(f"{topic}-mirror{end}", copy(record, value=b"schema 2", partition=0))

    broker.declare(f"{topic}-mirror")
    with broker.worker(topic, fail, policy=RedeliveryPolicy(delays=[0])) as worker:
        broker.publish(topic, b"schema 1", id="order-1", key="k")
        until(lambda: worker.health().dead_lettered)
        mirror(".redeliver-retry")
        mirror("-dlt")
    (letter,) = broker.dead_letters(topic, policy=RedeliveryPolicy(dead_letter=f"{topic}-mirror-dlt"))
    with broker.worker(f"{topic}-mirror", calls := Calls()):
        (retry,) = calls.wait(1)
    assert (retry.attempt, retry.key, letter.reason, letter.attempts) == (2, "k", "exhausted", 2)
    assert [unrefine_id(each.id)[0] for each in (retry, letter.message)] == ["order-1"] * 2


def test_other_records_at_the_same_place_and_time_have_other_ids(broker, native, topic):
    first = {"value": b"pay", "key": b"k", "headers": {"n": "1"}, "timestamp": 1_900_000_000}
    before = handled(broker, native, topic, *[first] * 4)
    native.admin.delete_topics([topic])[topic].result()
    changes = [{"value": b"refund"}, {"key": b"other"}, {"headers": {"n": "2"}}, {}]
    after = handled(broker, native, topic, *(first | change for change in changes))
    assert [old.id == new.id for old, new in zip(before, after, strict=True)] == [False, False, False, True]
    assert unrefine_id(before[0].id) == (f"{topic}:0:0:1900000000", 0)
