"""librdkafka's close can wait for ever: for one of the client's own threads, or for a group that has ended."""

import gc
import subprocess
import sys
import threading
import time

import confluent_kafka
import pytest
from confluent_kafka import KafkaError, KafkaException, TopicPartition

import redeliver
from redeliver_kafka import KafkaAdapter, _clients
from redeliver_kafka._producer import Producer
from redeliver_kafka._reader import Reader
from redeliver_kafka._settings import Settings
from tests.kafka.support import consuming
from tests.waiting import until

pytestmark = pytest.mark.broker("kafka")


class Hold:
    """Keeps one of librdkafka's threads until the test ends. Its own races do that once in thousands of closes."""

    def __init__(self):
        self.began, self.over = threading.Event(), threading.Event()
        self._test = threading.get_ident()
        self._has_given_a_token = False

    def __call__(self, _):
        if threading.get_ident() != self._test:
            self.began.set()
            self.over.wait()

    def on(self, admin_client):
        """A future that is done already calls back on the test's thread, so it may take several."""
        until(lambda: admin_client.describe_cluster().add_done_callback(self) or self.began.wait(1))

    def get_token(self, config):
        if self._has_given_a_token:
            self(config)
        self._has_given_a_token = True
        return "token", time.time() + 2


@pytest.fixture
def hold(monkeypatch):
    monkeypatch.setattr(_clients, "_PATIENCE", 0.1)
    hold = Hold()
    yield hold
    hold.over.set()


@pytest.fixture
def settings(broker_url, hold):
    """A client with these is held when it renews its token."""
    return Settings(broker_url, {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": hold.get_token, "timeout": 1})


def returns(call):
    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(20)
    return not thread.is_alive()


def test_a_connection_closes_although_its_admin_client_does_not(broker, hold):
    hold.on(broker._adapter._admin._client)
    assert returns(broker.close)


def test_whoever_gives_up_on_a_coordinator_goes_on_although_the_client_does_not_close(broker, hold):
    """A worker does that on the thread that fetches and acks."""
    coordinators = broker._adapter._admin.coordinators
    hold.on(coordinators.open())
    assert returns(coordinators.close)


def test_the_garbage_collector_goes_on_although_a_client_does_not_close(broker_url, hold):
    cycle = [KafkaAdapter(broker_url)]
    cycle.append(cycle)
    hold.on(cycle[0]._admin._client)
    holder = [cycle]
    del cycle
    assert returns(lambda: holder.clear() or gc.collect())


def test_a_producer_closes_although_its_client_does_not(settings, hold, topic):
    producer = Producer(settings)
    producer._client(topic, "batched")
    until(hold.began.is_set)
    assert returns(producer.close)


def test_a_reader_closes_although_its_client_does_not(settings, hold, topic):
    reader = Reader(settings, "group", topic, {0: range(1)})
    with pytest.raises(redeliver.RedeliverError):  # This broker takes no tokens.
        reader.read(1)
    until(hold.began.is_set)
    assert returns(reader.close)


ON_ITS_OWN_THREAD = """
import sys, threading
from redeliver_kafka import KafkaAdapter, _clients

_clients._PATIENCE = 0.1
adapter, closed = KafkaAdapter(sys.argv[1]), threading.Event()

def close(_):
    if threading.current_thread() is not threading.main_thread() and not closed.is_set():
        asked.wait()
        adapter.close()
        closed.set()

while not closed.is_set():
    asked = threading.Event()
    adapter._admin._client.describe_cluster().add_done_callback(close)
    asked.set()
    closed.wait(10)
"""


def test_a_client_that_is_dropped_on_its_own_thread_does_not_kill_the_process(broker_url):
    """The garbage collector runs on any thread that runs Python, such as the one that delivers a client's answers."""
    assert subprocess.run([sys.executable, "-c", ON_ITS_OWN_THREAD, broker_url], timeout=120).returncode == 0


LEAVING = """
import faulthandler, os, sys
from redeliver.adapter import Route
from redeliver_kafka._group import Member
from redeliver_kafka._settings import Settings

url, topic = sys.argv[1:]
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # So that the threads cut in on each other.
for turn in range(20):
    routes = [Route(source=topic, dead_letter="-", subscription=f"{topic}-{turn}-{n}") for n in range(20)]
    members = [Member(Settings(url, {}), route, {}) for route in routes]
    for member in members:
        member._subscribe([topic])
    while any(member.joining for member in members):
        for member in members:
            member._client.poll(0.002)
    for member in members:
        faulthandler.dump_traceback_later(60, exit=True)
        member._subscribe([topic])  # This starts a rebalance, of which the member hears only as it closes.
        member.close()
"""


def test_leaving_just_as_a_rebalance_begins_does_not_freeze_the_process(broker_url, native, topic):
    """It is a race, which a plain close loses once in some hundreds of times."""
    native.create(topic)
    assert subprocess.run([sys.executable, "-c", LEAVING, broker_url, topic], timeout=240).returncode == 0
    groups = [f"{topic}-{turn}-{n}" for turn in range(20) for n in range(20)]
    for future in native.admin.delete_consumer_groups(groups).values():  # Other tests ask about every group.
        future.exception()


@pytest.mark.parametrize("rebalancing", [False, True])
def test_a_closing_members_callback_returns_only_when_the_race_is_over(broker_url, topic, monkeypatch, rebalancing):
    found = []

    class Watched(confluent_kafka.Consumer):
        def subscribe(self, topics, on_revoke, **others):
            def watched(client, partitions):
                on_revoke(client, partitions)
                try:
                    client.committed([TopicPartition(topic, 0)], 0.01)
                except KafkaException as error:
                    found.append(error.args[0].code())

            super().subscribe(topics, on_revoke=watched, **others)

    monkeypatch.setattr(confluent_kafka, "Consumer", Watched)
    monkeypatch.setattr(_clients, "_ENDS_WITHIN", 60)
    with consuming(broker_url, topic) as consumer:
        member = consumer._member
        until(lambda: consumer.receive(1, 0.05) or member.serving)
        found.clear()
        if rebalancing:
            member._subscribe(member.topics)
    assert until(lambda: found) == [KafkaError._DESTROY]


@pytest.mark.parametrize("rebalancing", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_a_member_that_closes_leaves_its_group_unless_it_is_static(broker_url, native, topic, static, rebalancing):
    settings = {"session.timeout.ms": 120_000} | ({"group.instance.id": "pod"} if static else {})
    native.create(topic)
    with consuming(broker_url, topic, **settings) as consumer:
        member = consumer._member
        until(lambda: consumer.receive(1, 0.05) or member.serving)
        if rebalancing:
            member._subscribe(member.topics)
    assert len(native.admin.describe_consumer_groups([topic])[topic].result().members) == static
