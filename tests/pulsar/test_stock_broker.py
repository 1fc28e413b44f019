"""The traps of a broker with stock settings, and of the client."""

import subprocess
import sys
import threading
from functools import partial

import pytest

import redeliver
import testbed
from redeliver import PublishError, RedeliveryPolicy
from redeliver.adapter import Route
from redeliver_pulsar import PulsarAdapter
from tests.pulsar.support import ONCE, PATIENCE, Handler, succeeding, work
from tests.waiting import until

pytestmark = pytest.mark.broker("pulsar")


def limit_size(admin, topic, size):
    admin.topic("POST", topic, "maxMessageSize", size)
    until(lambda: admin.topic("GET", topic, "maxMessageSize") == size)
    admin.topic("PUT", topic, "unload")  # A loaded topic learns of the limit later than the admin API.


@pytest.mark.everywhere
def test_a_fresh_retry_passes_more_than_50_000_equal_delays(broker, admin, topic, caplog):
    caplog.set_level("ERROR", "redeliver")
    policy = RedeliveryPolicy(delays=["1h"])

    def handler(message):
        if message.attempt == 1:
            raise redeliver.Retry(after=2 if message.body == b"fresh" else None)

    with broker.worker(topic, handler, policy=policy, prefetch=1000) as worker:
        broker.publish_many(topic, [b"waits"] * 52_000)
        until(lambda: worker.health().retried == 52_000, patience=240)
        broker.publish(topic, b"fresh")
        until(lambda: worker.health().handled == 1)
        until(lambda: admin.subscription(f"{topic}-redeliver-RETRY")["unackedMessages"] == 0)
        assert admin.subscription(f"{topic}-redeliver-RETRY")["msgDelayed"] == 52_000


def test_a_rejected_publish_ends_and_spares_its_neighbours(broker, admin, topic):
    broker.declare(topic)
    limit_size(admin, topic, 2000)
    with pytest.raises(PublishError, match="limits on message size") as caught:
        broker.publish_many(topic, [b"before", b"x" * 5000, b"after"])
    assert len(caught.value.confirmed) == 2
    assert caught.value.at_fault == "message"
    # Left to the client, what is behind it is stored again ten times a second.
    assert admin.subscription(topic)["msgBacklog"] < 20


def test_a_full_topic_says_so(broker, broker_url, admin, namespace):
    topic = f"{namespace}/orders"
    broker.declare(topic)
    broker.publish_many(topic, [bytes(10_000)] * 5)
    admin.call("POST", f"namespaces/{namespace}/backlogQuota", {"limitSize": 10_000, "policy": "producer_exception"})
    until(lambda: admin.call("GET", f"persistent/{topic}/stats")["backlogQuotaLimitSize"] == 10_000)
    with (
        redeliver.connect(broker_url, operation_timeout_seconds=30) as other,
        pytest.raises(PublishError, match="quota") as caught,
    ):
        other.publish(topic, b"order")
    assert caught.value.at_fault == "destination"


def test_a_terminated_topic_is_at_fault_and_says_so(broker, admin, topic):
    broker.declare(topic)
    broker.publish(topic, b"first")
    admin.topic("POST", topic, "terminate")
    with pytest.raises((PublishError, redeliver.BrokerUnavailable), match=r"(?i)terminated") as caught:
        broker.publish(topic, b"second")
    assert getattr(caught.value, "at_fault", "destination") == "destination"


def test_a_bad_property_is_the_messages_fault(broker, topic):
    with pytest.raises(PublishError, match="no schema of version") as caught:
        broker.publish(topic, b"order", properties={"schema_version": 7})
    assert caught.value.at_fault == "message"


def test_a_rejected_dead_letter_stays_on_the_source_and_runs_once(broker, admin, topic):
    broker.declare(topic)
    limit_size(admin, f"{topic}-redeliver-DLQ", 20_000)
    broker.publish_many(topic, [b"x" * 30_000, b"small"])
    handler, events = Handler(), []
    with broker.worker(topic, handler, policy=ONCE, on_event=events.append) as worker:
        until(lambda: worker.health().dead_lettered == 1 and "copy_failed" in {event.kind for event in events})
        until(lambda: admin.subscription(topic)["msgBacklog"] == 1)
        admin.topic("DELETE", f"{topic}-redeliver-DLQ", "maxMessageSize")
        until(lambda: worker.health().dead_lettered == 2)
    assert len(handler.seen) == 2
    assert {len(letter.message.body) for letter in broker.dead_letters(topic)} == {30_000, 5}


def test_the_error_is_cut_to_fit_a_topics_own_limit(broker, admin, topic):
    def fail(message):
        raise ValueError("x" * 100_000)

    broker.declare(topic)
    limit_size(admin, f"{topic}-redeliver-DLQ", 4000)
    broker.publish(topic, b"order")
    work(broker, topic, fail, dead_lettered=1, policy=ONCE)
    assert {letter.message.body for letter in broker.dead_letters(topic)} == {b"order"}


def test_a_wait_beyond_a_topics_limit_on_delays_is_made_in_hops(broker, broker_url, admin, topic):
    broker.declare(topic)
    for name in (topic, f"{topic}-redeliver-RETRY"):
        admin.topic(
            "POST", name, "delayedDelivery", {"active": True, "tickTime": 1000, "maxDeliveryDelayInMillis": 4000}
        )
        until(partial(admin.topic, "GET", name, "delayedDelivery"))
    with pytest.raises(PublishError, match="longest_delay_seconds"):
        broker.publish(topic, b"refused", delay=3600)

    handler = Handler(lambda message: message.attempt == 1)
    with redeliver.connect(f"{broker_url}?longest_delay_seconds=3&operation_timeout_seconds=30") as hopping:
        hopping.publish(topic, b"order")
        work(hopping, topic, handler, handled=1, policy=RedeliveryPolicy(delays=[7]))
    assert handler.attempts == [1, 2]
    assert handler.times[1] - handler.times[0] >= 7


def test_the_count_outlasts_an_unload(broker, admin, topic):
    handler = Handler()
    broker.publish(topic, b"order")
    with broker.worker(topic, handler, policy=RedeliveryPolicy(delays=[4, 0.1])) as worker:
        until(lambda: worker.health().retried == 1 and admin.subscription(topic)["msgBacklog"] == 0)
        admin.topic("PUT", f"{topic}-redeliver-RETRY", "unload")  # The source's unload can forget the original's ack.
        until(lambda: worker.health().dead_lettered)
    assert sorted(set(handler.attempts)) == [1, 2, 3]
    assert handler.attempts.count(1) == 1
    assert handler.times[1] - handler.times[0] >= 4


def test_the_clients_own_reconnect_does_not_repeat_what_is_held(broker, broker_url, admin, topic):
    with testbed.Proxy(broker_url) as proxy:
        adapter = PulsarAdapter(proxy.url, operation_timeout_seconds=30)
        consumer = adapter.consume(Route(source=topic, dead_letter=f"{topic}.dead"), 10)
        broker.publish(topic, b"held")
        held = until(lambda: consumer.receive(10, 1))
        proxy.cut()
        proxy.heal()
        broker.publish(topic, b"next")
        later = until(lambda: consumer.receive(10, 1))
        until(lambda: admin.subscription(f"{topic}-redeliver-RETRY")["consumers"])
        consumer.close()
        adapter.close()
    assert [delivery.body for delivery in (*held, *later)] == [b"held", b"next"]


def test_a_worker_notices_a_silent_broker(broker, broker_url, topic):
    handler = succeeding()
    with (
        testbed.Proxy(broker_url) as proxy,
        redeliver.connect(proxy.url, operation_timeout_seconds=4) as through,
        through.worker(topic, handler) as worker,
    ):
        until(lambda: worker.health().connected)
        proxy.black_hole()
        # The client's own pings need 30 to 60 s.
        assert "stopped answering" in str(until(lambda: worker.health().last_error))
        proxy.heal()
        broker.publish(topic, b"order")
        until(lambda: handler.seen)


def test_threads_share_a_producer(broker, admin, topic):
    broker.declare(topic)
    threads = [threading.Thread(target=broker.publish_many, args=(topic, [b"order"] * 300)) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE)
    assert len(admin.topic("GET", topic, "stats")["publishers"]) == 1
    assert admin.subscription(topic)["msgBacklog"] == 1800


def test_a_program_that_closes_nothing_exits_cleanly_and_prints_nothing(broker_url, topic):
    program = """if True:
        import sys
        from redeliver.adapter import Outgoing, Route
        from redeliver_pulsar import PulsarAdapter

        adapter = PulsarAdapter(sys.argv[1], operation_timeout_seconds=30)
        consumer = adapter.consume(Route(source=sys.argv[2], dead_letter="dead"), 10)
        consumer.receive(1, 0)
        adapter.send(sys.argv[2], [Outgoing(b"order", {}, "1")])
    """
    done = subprocess.run([sys.executable, "-c", program, broker_url, topic], capture_output=True, timeout=PATIENCE)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


@pytest.mark.parametrize("messages", [1, 500, 2000])
def test_exiting_under_a_running_worker_does_not_abort(broker_url, topic, messages):
    program = """if True:
        import sys, redeliver

        broker = redeliver.connect(sys.argv[1], operation_timeout_seconds=30)
        broker.worker(sys.argv[2], lambda message: None).__enter__()
        broker.publish_many(sys.argv[2], [b"order"] * int(sys.argv[3]))
    """
    command = [sys.executable, "-c", program, broker_url, topic, str(messages)]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
