"""Retries wait on the rungs of one topic."""

import random
import time

import pytest

from redeliver import Message, RedeliveryPolicy, Retry
from tests.kafka.support import Calls, bury, fail
from tests.waiting import until

pytestmark = pytest.mark.broker("kafka")


def test_mixed_delays_are_never_early_and_pass_a_backlog_of_long_ones(broker, topic):
    chance = random.Random(0)
    delays = [3600] * 3000 + [round(chance.uniform(0, 3.6), 3) for _ in range(200)]
    failed, waited = {}, {}

    def handle(message):
        if message.attempt == 1:
            failed[message.id] = time.time()
            raise Retry(after=float(message.body))
        assert message.id not in waited
        waited[message.id] = time.time() - failed[message.id]

    broker.publish_many(topic, [Message(b"%f" % delay, id=str(number)) for number, delay in enumerate(delays)])
    with broker.worker(topic, handle, prefetch=500) as worker:
        until(lambda: len(waited) == 200 and worker.health().held == 0)
    assert [id for id, seconds in waited.items() if seconds < delays[int(id)] - 0.002] == []
    assert (broker.stats(topic).ready, broker.stats(topic).waiting) == (0, 3000)


def test_a_delayed_publish_waits_on_each_subscriptions_own_rungs(broker, native, topic):
    native.create(topic)
    broker.publish(topic, b"later", delay="1h")
    broker.publish(topic, b"now")
    for subscription in ("billing", "audit"):
        calls = Calls()
        with broker.worker(topic, calls, subscription=subscription):
            until(lambda: native.committed(subscription, topic) == {0: 2})  # noqa: B023
        assert calls.bodies == [b"now"]
        (waiting,) = native.read(f"{topic}.redeliver-retry.{subscription}")
        assert (waiting.value(), waiting.partition()) == (b"later", 12)  # 2,048 seconds


def test_a_writer_whose_clock_runs_ahead_does_not_block_a_rung(broker, native, topic):
    broker.declare(topic)
    ahead = int(time.time() + 3000) * 1000
    retry = {"value": b"skewed", "partition": 1, "headers": {"redeliver1_kafka_wait": "1000"}, "timestamp": ahead}
    native.write(f"{topic}.redeliver-retry", retry)
    calls = Calls()
    with broker.worker(topic, calls):
        calls.wait(1)


def test_garbled_headers_of_the_adapter_delay_nothing(broker, native, topic):
    native.create(topic)
    garbage = [b"soon", b"-5", b"9" * 5000, b"\xff", None, b"1 1 99999999999 1", b"9" * 18 + b" 1"]
    names = ("redeliver1_kafka_wait", "redeliver1_kafka_origin")
    native.write(topic, *({"value": b"poison", "headers": [(name, value) for name in names]} for value in garbage))
    bury(broker, topic, len(garbage), policy=RedeliveryPolicy(delays=[0]))
    assert [letter.message.properties["offset"] for letter in broker.dead_letters(topic)] == list(range(len(garbage)))


def test_a_message_that_cannot_move_to_a_rung_waits_in_the_worker(broker, native, topic, caplog):
    native.create(f"{topic}.redeliver-retry", 23, retention_ms=-1, max_message_bytes=1000)
    calls = Calls()
    with broker.worker(topic, calls):
        broker.publish(topic, b"warm")
        calls.wait(1)
        before = time.time()
        broker.publish(topic, bytes(5000), delay=3)
        calls.wait(2)
    assert calls.times[1] >= before + 3
    assert "could not be moved" in caplog.text


def test_finished_retries_are_deleted_and_waiting_ones_stay(broker, native, topic):
    broker.publish_many(topic, [b"poison"] * 10)
    with broker.worker(topic, fail, policy=RedeliveryPolicy(delays=[0, 3600])) as worker:
        until(lambda: worker.health().retried == 20)
    assert [record.partition() for record in native.read(f"{topic}.redeliver-retry")] == [12] * 10
