"""Brokers that die, come back and hand their topics over."""

import socket
from contextlib import closing
from functools import partial

import pytest

import redeliver
import testbed
from benchmarks.chaos import faults
from redeliver import RedeliveryPolicy
from redeliver.adapter import Route
from redeliver_pulsar import PulsarAdapter
from tests.pulsar.support import QUICK, Admin, Handler, succeeding, work
from tests.waiting import until

on_one_broker = pytest.mark.broker("pulsar")


def in_a_cluster(test):
    return pytest.mark.everywhere(pytest.mark.broker("pulsar-cluster")(test))


def ack_and_lose_the_acks(proxy, adapter, topic, count):
    """As a killed broker does. The proxy refuses connections afterwards."""
    consumer = adapter.consume(Route(source=topic, dead_letter=f"{topic}.dead"), count)
    held = []
    until(lambda: held.extend(consumer.receive(count, 1)) or len(held) == count)
    proxy.black_hole()
    consumer.ack(held)
    proxy.cut()
    with pytest.raises(redeliver.BrokerUnavailable):
        until(lambda: consumer.keep_alive([]))
    consumer.close()


@on_one_broker
@pytest.mark.parametrize("partitions", [0, 2])
def test_acks_that_an_outage_lost_are_repeated(broker, broker_url, admin, topic, partitions):
    if partitions:
        admin.topic("PUT", topic, "partitions", partitions)
    broker.declare(topic)
    broker.publish_many(topic, [b"order"] * 20)
    with testbed.Proxy(broker_url) as proxy, closing(PulsarAdapter(proxy.url, operation_timeout_seconds=30)) as adapter:
        ack_and_lose_the_acks(proxy, adapter, topic, 20)
        broker.publish(topic, b"new")
        proxy.heal()
        stats = partial(admin.topic, "GET", topic, "partitioned-stats" if partitions else "stats")
        until(lambda: stats()["subscriptions"]["redeliver"]["msgBacklog"] == 1)
    handler = succeeding()
    work(broker, topic, handler, handled=1)
    assert [message.body for message in handler.seen] == [b"new"]


@on_one_broker
@pytest.mark.everywhere
def test_acks_are_not_repeated_to_a_broker_that_came_back_empty():
    with testbed.start("pulsar") as first, testbed.start("pulsar") as second, testbed.Proxy(first.url) as proxy:
        sent = []
        for server in (first, second):
            with redeliver.connect(server.url, operation_timeout_seconds=30) as broker:
                broker.declare("orders")
                broker.publish_many("orders", [b"order"] * 20)
            sent.append(Admin(server).topic("GET", "orders", "internalStats")["lastConfirmedEntry"])
        assert sent[0] == sent[1], "the two brokers give the same ids to different messages"
        with closing(PulsarAdapter(proxy.url, operation_timeout_seconds=30)) as adapter:
            ack_and_lose_the_acks(proxy, adapter, "orders", 20)
            proxy._target = ("127.0.0.1", second.ports["pulsar"])
            proxy.heal()
            until(lambda: not adapter._repeater._outages)
        assert Admin(second).subscription("orders")["msgBacklog"] == 20


@on_one_broker
def test_a_rewound_subscription_is_delivered_again(broker, admin, topic):
    handler = succeeding()
    broker.publish_many(topic, [b"order"] * 20)
    with broker.worker(topic, handler) as worker:
        until(lambda: worker.health().handled == 20 and admin.subscription(topic)["msgBacklog"] == 0)
        admin.topic("POST", topic, "subscription/redeliver/resetcursor/1")
        until(lambda: worker.health().handled == 40)


@on_one_broker
def test_a_host_that_takes_connections_and_says_nothing(broker_url, topic):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        url = broker_url.replace("://", f"://127.0.0.1:{frozen.getsockname()[1]},")
        with redeliver.connect(url, operation_timeout_seconds=30) as broker:
            assert broker.publish(topic, b"order")


@in_a_cluster
def test_waiting_retries_and_letters_move_with_their_topics(server, topic):
    hosts = ",".join(f"127.0.0.1:{node.ports['http']}" for node in server.nodes)
    handler = Handler()
    with redeliver.connect(server.url, admin_url=f"http://{hosts}") as broker:
        broker.publish_many(topic, [b"%d" % number for number in range(10)])
        with broker.worker(topic, handler, policy=RedeliveryPolicy(delays=[5, 0.1])) as worker:
            until(lambda: broker.stats(topic).waiting == 10)
            owner = server.leader(f"{topic}-redeliver-RETRY")
            owner.kill()
            until(lambda: len({message.body for message in handler.seen if message.attempt == 3}) == 10, patience=120)
            until(lambda: worker.health().dead_lettered >= 10)
        assert server.leader(f"{topic}-redeliver-RETRY") is not owner
        assert len({letter.message.body for letter in broker.dead_letters(topic)}) == 10
        assert broker.stats(topic).dead >= 10


@in_a_cluster
def test_topics_move_under_load(server, topic):
    handler = Handler(lambda message: message.attempt == 1 and int(message.body) % 10 == 0)
    with redeliver.connect(server.url) as broker, broker.worker(topic, handler, policy=QUICK):
        for step in range(4):
            broker.publish_many(topic, [b"%d" % (500 * step + number) for number in range(500)])
            owner = server.leader(topic)
            (other,) = (node for node in server.nodes if node is not owner)
            bundle = Admin(owner).request("GET", f"lookup/v2/topic/persistent/public/default/{topic}/bundle").decode()
            destination = f"127.0.0.1:{other.ports['http']}"
            Admin(owner).call("PUT", f"namespaces/public/default/{bundle}/unload?destinationBroker={destination}")
            assert server.leader(topic) is other
        until(lambda: len({message.body for message in list(handler.seen) if not handler.fails(message)}) == 2000)


@in_a_cluster
def test_the_chaos_run_with_a_killed_owner(server, tmp_path):
    assert faults.run(server, tmp_path, messages=1200, faults={"leader kills": 1}).passed
