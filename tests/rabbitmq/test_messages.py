"""What a message keeps on its way through retries and into the dead letters."""

import struct
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from redeliver import PublishError
from redeliver.adapter import Outgoing, Route
from tests.rabbitmq.support import ONCE, TWICE, Recorder
from tests.waiting import until

pytestmark = pytest.mark.broker("rabbitmq")

NATIVE = {
    "content_type": "application/x-python-serialize",
    "content_encoding": "utf-16",
    "priority": 7,
    "correlation_id": "café",
    "reply_to": "replies",
    "message_id": "m-1",
    "timestamp": 1_700_000_000,
    "type": "order.placed",
    "user_id": "guest",
    "app_id": "shop",
}
TYPED = {
    "compression": "application/x-gzip",
    "nested": {"list": [1, "two", None, True]},
    "big": 2**62,
    "float": 0.1,
    "decimal": Decimal("-1.25"),
    "bytes": b"\xff\x00",
    "when": datetime(2030, 1, 2, 3, 4, 5),
}


def entry(name, value):
    return len(name).to_bytes() + name + value


def sized(content):
    return struct.pack(">I", len(content)) + content


def nested(depth):
    value = b"V"
    for _ in range(depth):
        value = b"A" + sized(value)
    return value


def test_native_properties_reach_the_dead_letter(broker, stranger, name):
    seen = Recorder(failures=2)
    with broker.worker(name, seen, subscription="s", policy=TWICE):
        stranger.publish("eu.placed", b"\x80\x04\xff", name, application_headers=TYPED, expiration="60000", **NATIVE)
        letter = stranger.take(f"{name}.s.dead")
    assert [(m.body, m.id, m.key, m.headers) for m in seen.messages] == [(letter.body, "m-1", "eu.placed", TYPED)] * 2
    assert letter.body == b"\x80\x04\xff"
    assert letter.properties == NATIVE | {"delivery_mode": 2, "application_headers": letter.headers}
    assert TYPED.items() <= letter.headers.items()
    assert [letter.headers[f"redeliver1_{field}"] for field in ("exchange", "routing_key", "expiration")] == [
        name,
        "eu.placed",
        "60000",
    ]
    assert not [header for header in letter.headers if header.startswith("x-")]


def test_properties_are_native_and_the_same_on_each_attempt_and_on_the_letter(broker, stranger, name):
    native = {key: NATIVE[key] for key in NATIVE.keys() - {"content_type", "message_id"}} | {"expiration": "600000"}
    properties = native | {"timestamp": datetime.fromtimestamp(native["timestamp"], UTC)}
    broker.publish(name, b"x", properties=properties)
    assert native.items() <= stranger.take(name).properties.items()
    seen = Recorder(failures=2)
    with broker.worker(name, seen, policy=TWICE) as worker:
        broker.publish(name, b"x", properties=properties)
        until(lambda: worker.health().dead_lettered)
    (letter,) = broker.dead_letters(name)
    assert [dict(message.properties) for message in (*seen.messages, letter.message)] == [properties] * 3


def test_an_imported_letter_neither_expires_nor_is_refused_for_its_user(broker, stranger, name):
    route, properties = Route(source=name, dead_letter=f"{name}.dead"), {"expiration": "0", "user_id": "somebody"}
    assert broker._adapter.send_dead_letters(route, [Outgoing(b"x", {}, "1", properties=properties)]) == [None]
    assert [dict(letter.message.properties) for letter in broker.dead_letters(name)] == [properties]


def test_a_timestamp_in_milliseconds_is_read_as_such(broker, stranger, name):
    seen = Recorder()
    with broker.worker(name, seen, policy=ONCE):
        for timestamp in (1_700_000_000_500, 2**64 - 1):
            stranger.publish(name, b"x", timestamp=timestamp)
        seen.wait(2)
    assert seen.messages[0].properties["timestamp"] == datetime.fromtimestamp(1_700_000_000.5, UTC)


@pytest.mark.parametrize(
    "properties", [{"expiration": "soon"}, {"expiration": -1}, {"app_id": 3}, {"app_id": "é" * 200}]
)
def test_a_property_that_the_broker_would_choke_on_is_refused(broker, name, properties):
    with pytest.raises(PublishError, match=f"the property {next(iter(properties))} must be"):
        broker.publish(name, b"x", properties=properties)


def test_a_carbon_copy_is_not_repeated_by_a_retry(broker, stranger, name):
    stranger.queue(f"{name}-cc")
    with broker.worker(name, Recorder(failures=2), policy=TWICE):
        stranger.publish(name, b"x", application_headers={"CC": [f"{name}-cc"]})
        stranger.take(f"{name}.dead")
    assert stranger.depth(f"{name}-cc") == 1


def test_headers_that_the_broker_would_obey_stay_data(broker, stranger, name):
    stranger.queue(f"{name}-cc")
    headers = {"CC": [f"{name}-cc"], "BCC": "text", "x-death": "no", "x-delivery-count": 99, "raw": b"utf-8"} | TYPED
    seen = Recorder(failures=1)
    with broker.worker(name, seen, policy=TWICE):
        broker.publish(name, b"", headers=headers)
        seen.wait(2)
    assert [message.headers for message in seen.messages] == [headers] * 2
    assert stranger.depth(f"{name}-cc") == 0


@pytest.mark.parametrize("value", [float("nan"), [float("inf")], 2**64, Decimal("1e30"), object(), {1: 2}], ids=type)
def test_a_value_that_amqp_lacks_is_refused(broker, name, value):
    with pytest.raises(PublishError, match="can't carry the header 'odd'"):
        broker.publish(name, b"x", headers={"odd": value})


@pytest.mark.parametrize(
    ("flags", "fields", "kept", "headers"),
    [
        (0x2000, sized(kept := entry(b"at", b"T" + struct.pack(">Q", 17 * 10**11))), kept, {"at": 17 * 10**11}),
        (0x2000, sized(kept := entry(b"\xff", b"S" + sized(b"\xfe"))), kept, {"\\xff": b"\xfe"}),
        (0x2000, sized(kept := entry(b"deep", nested(3000))), kept, {"deep": nested(3000)[5:]}),
        (0x2000, sized(kept := entry(b"tiny", b"b\x05")), kept, {"tiny": 5}),
        (0x0400, b"\x03\xff\xfe\xfd", b"\x03\xff\xfe\xfd", {}),
    ],
    ids=["milliseconds", "name", "nesting", "narrow integer", "correlation id"],
)
def test_what_py_amqp_cant_parse_is_handled_and_kept(broker, stranger, name, flags, fields, kept, headers):
    seen = Recorder(failures=2)
    with broker.worker(name, seen, policy=TWICE) as worker:
        stranger.publish_raw(name, b"odd", flags, fields)
        until(lambda: worker.health().dead_lettered)
    assert [(message.body, message.headers) for message in seen.messages] == [(b"odd", headers)] * 2

    frames = []
    stranger.connection.on_inbound_frame = lambda frame: frames.append(frame) or frame[0] == 3
    stranger.channel.send_method((60, 70), "Bsb", (0, f"{name}.dead", True))
    stranger.connection.drain_events(timeout=60)
    stranger.connection.collect()
    assert kept in frames[1][2]


def test_headers_that_fill_the_frame_do_not_strand_a_message(broker, stranger, name):
    headers, seen = {"wide": "x" * 130_900}, Recorder(failures=2)
    with broker.worker(name, seen, policy=TWICE) as worker:
        stranger.publish(name, b"body", application_headers=headers)
        until(lambda: worker.health().dead_lettered)
    (letter,) = broker.dead_letters(name)
    assert [(m.body, m.headers) for m in (*seen.messages, letter.message)] == [(b"body", headers)] * 3
    assert (letter.reason, letter.attempts) == ("exhausted", 2)


def test_a_garbled_library_header_is_dead_lettered_with_its_bytes(broker, stranger, name):
    seen = Recorder()
    with broker.worker(name, seen, policy=ONCE):
        stranger.publish(name, b"no table", application_headers={"redeliver1_headers_in_body": 4})
        stranger.publish(name, b"next")
        assert stranger.take(f"{name}.dead").body == b"no table"
        seen.wait(1)
    assert seen.bodies == [b"next"]
