"""What a message keeps on its way through retries to the dead letters."""

import time
from datetime import UTC, datetime

import pytest

from redeliver import MessageTooLarge, RedeliveryPolicy


@pytest.fixture(autouse=True, params=[pytest.param(n, marks=pytest.mark.broker(n)) for n in ("activemq", "artemis")])
def product(request):
    return request.param


def test_reserved_and_awkward_headers_are_carried_and_never_obeyed(broker, name, fail_all):
    headers = {
        "destination": "/queue/elsewhere",
        "expires": "1",
        "persistent": "false",
        "priority": "high",
        "ack": "x",
        "AMQ_SCHEDULED_DELAY": "-1",
        "scheduledJobId": "1",
        "_AMQ_DUPL_ID": "same",
        "JMSXGroupID": "g",
        "content-length": "0",
        "transaction": "t",
        "receipt": "r",
        "reply-to": "a b",
        "JMSPriority": "x",
        "a:b\n": "name",
        " padded ": " value ",
        "nul": "a\0b",
        "emoji": "\U0001f600",
        "long": ":\n" * 15_000,
    }
    broker.publish(name, b"body", headers=headers, key="k\n\U0001f600")
    seen = fail_all(broker, name, 1)
    [letter] = broker.dead_letters(name)
    assert [(m.body, m.headers, m.key) for m in (*seen, letter.message)] == [(b"body", headers, "k\n\U0001f600")] * 3


def test_a_foreign_message_keeps_its_properties_but_not_its_expiry(broker, name, foreign, fail_all):
    shown = {"correlation-id": "c:1", "reply-to": "/queue/replies", "type": "order"}
    expires = str(round(time.time() * 1000) + 3_600_000)
    foreign.send(name, "café".encode(), {**shown, "priority": "8", "expires": expires, "content-type": "text/x-order"})
    seen = fail_all(broker, name, 1)
    assert [(m.headers, m.content_type, m.id) for m in seen] == [(shown, "text/x-order", seen[0].id)] * 2
    assert abs(seen[0].properties["timestamp"].timestamp() - time.time()) < 600
    fields = {"correlation_id": "c:1", "reply_to": "/queue/replies", "type": "order", "priority": 8}
    assert [m.properties for m in seen] == [{**fields, "timestamp": seen[0].properties["timestamp"]}] * 2
    letter = foreign.take(f"DLQ.{name}")
    expected = {**shown, "priority": "8", "expires": "0", "content-type": "text/x-order", "persistent": "true"}
    assert {header: letter.get(header) for header in expected} == expected


def test_headers_that_would_skip_a_delay_or_drop_a_copy_are_left_behind(broker, name, foreign, wait_for):
    foreign.send(name, b"x", {"AMQ_SCHEDULED_DELAY": "1", "_AMQ_DUPL_ID": name, "ack": "wrong"})
    policy = RedeliveryPolicy(delays=[0.6, 3600])
    with broker.worker(name, lambda message: 1 / 0, policy=policy) as worker:
        wait_for(lambda: worker.health().retried == 2)
    broker.publish(name, b"marker")
    assert foreign.take(name).body == b"marker"


def test_an_empty_text_from_a_stomp_client_is_an_ordinary_message(broker, name, foreign, fail_all):
    foreign.send(name, b"")
    assert [message.body for message in fail_all(broker, name, 1)] == [b"", b""]


@pytest.mark.parametrize("content_type", ["application/json", None])
def test_ten_megabytes_are_retried_intact(broker, name, fail_all, content_type):
    body = "é0123456789".encode() * 870_000
    broker.publish(name, body, content_type=content_type)
    assert [message.body == body for message in fail_all(broker, name, 1)] == [True, True]
    assert broker.dead_letters(name).purge() == 1


def test_headers_that_grow_past_the_brokers_limit_when_escaped(broker, name, product, fail_all):
    headers = {"nuls": "\0" * 60_000}
    if product == "artemis":
        with pytest.raises(MessageTooLarge, match="headers"):
            broker.publish(name, b"", headers=headers)
    else:
        broker.publish(name, b"", headers=headers)
        assert [message.headers for message in fail_all(broker, name, 1)] == [headers] * 2


@pytest.mark.parametrize("reply_to", ["/queue/replies", "replies", "a b, \U0001f600"])
def test_published_properties_are_jms_fields_and_outlast_every_copy(broker, name, foreign, fail_all, product, reply_to):
    when = datetime(2020, 1, 2, 3, 4, 5, 6000, UTC)
    properties = {"correlation_id": "c:1", "reply_to": reply_to, "type": "order", "priority": 200, "timestamp": when}
    broker.publish(name, b"x", headers={"type": "a header"}, properties=properties)
    seen = fail_all(broker, name, 1)
    [letter] = broker.dead_letters(name)
    assert [(m.properties, m.headers) for m in (*seen, letter.message)] == [(properties, {"type": "a header"})] * 3
    frame = foreign.take(f"DLQ.{name}")
    assert [frame.get(field) for field in ("correlation-id", "type", "priority")] == ["c:1", "order", "9"]
    if reply_to.endswith("replies"):
        assert frame.get("reply-to") == (reply_to if product == "artemis" else "/queue/replies")
