"""Sends that fail: whose fault it is, and what the log says."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from redeliver import MessageTooLarge, PublishError, PublishUnknown
from redeliver_kafka import KafkaAdapter
from tests.driving import outgoing, put
from tests.kafka.support import proxy_to
from tests.waiting import until

pytestmark = pytest.mark.broker("kafka")


def test_an_invalid_record_is_at_fault_and_its_neighbours_are_stored(broker_url, native, topic):
    native.create(topic, cleanup_policy="compact")
    with contextlib.closing(KafkaAdapter(broker_url, **{"linger.ms": 100})) as adapter:
        first, keyless, last = adapter.send(topic, [outgoing(b"1", key="a"), outgoing(b"2"), outgoing(b"3", key="b")])
    assert (first, type(keyless), keyless.at_fault, last) == (None, PublishError, "message", None)
    assert [record.value() for record in native.read(topic)] == [b"1", b"3"]


def test_an_invalid_records_neighbour_is_not_stored_behind_a_later_one_of_its_key(broker_url, native, topic):
    native.create(topic, cleanup_policy="compact")
    with contextlib.closing(KafkaAdapter(broker_url, **{"linger.ms": 1000, "batch.num.messages": 2})) as adapter:
        older, _, newer = adapter.send(topic, [outgoing(b"1", key="a"), outgoing(b"2"), outgoing(b"3", key="a")])
    assert [record.value() for record in native.read(topic)] == [b"3"]
    assert (type(older), older.at_fault, newer) == (PublishError, "destination", None)


def test_a_message_is_not_blamed_for_the_size_of_another_threads(broker_url, native, topic):
    native.create(topic, max_message_bytes=10_000)
    with contextlib.closing(KafkaAdapter(broker_url, **{"linger.ms": 300})) as adapter, ThreadPoolExecutor() as pool:
        large, small = pool.map(lambda size: adapter.send(topic, [outgoing(bytes(size))])[0], (20_000, 10))
    assert (type(large), large.at_fault, small) == (MessageTooLarge, "message", None)


def test_an_outage_is_the_destinations_fault_and_its_cause_is_told(server, native, topic, caplog):
    native.create(topic)
    with contextlib.ExitStack() as stack:
        with proxy_to(server) as proxy:  # It must refuse: the client reports no error if it is reset after it connects.
            adapter = stack.enter_context(contextlib.closing(KafkaAdapter(proxy.url, timeout=2)))
            until(lambda: adapter.send(topic, [outgoing(b"body")]) == [None])
        (error,) = adapter.send(topic, [outgoing(b"body")])
    assert (type(error), error.at_fault) == (PublishUnknown, "destination")
    assert f"127.0.0.1:{server.ports['proxy']}" in str(error)
    warnings = [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]
    assert sum("_TRANSPORT as it tries to send" in text for text in warnings) == 1


def test_a_producer_whose_callback_raises_is_replaced(broker_url, native, topic, caplog):
    native.create(topic)
    faults = []

    def on_stats(text):
        if faults:
            raise faults.pop()

    with contextlib.closing(KafkaAdapter(broker_url)) as adapter:
        adapter._settings._given |= {"stats_cb": on_stats, "statistics.interval.ms": 50}
        put(adapter, topic, [b"before"])
        faults.append(ZeroDivisionError("on purpose"))
        until(lambda: "on purpose" in caplog.text)
        put(adapter, topic, [b"after"])
