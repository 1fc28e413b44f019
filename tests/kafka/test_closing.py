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
from tests.kafka.support import buried, consuming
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


@pytest.mark.everywhere
def test_a_producer_closes_although_its_client_does_not(settings, hold, topic):
    producer = Producer(settings)
    producer._client(topic, "batched")
    until(hold.began.is_set)
    assert returns(producer.close)


@pytest.mark.everywhere
def test_a_reader_closes_although_its_client_does_not(settings, hold, topic):
    reader = Reader(settings, "group", topic, {0: range(1)})
    with pytest.raises(redeliver.RedeliverError):  # This broker takes no tokens.
        reader.read(1)
    until(hold.began.is_set)
    assert returns(reader.close)


ON_ITS_OWN_THREAD = """
import queue, sys, threading
from redeliver_kafka import KafkaAdapter, _clients

_clients._PATIENCE = 0.1
adapter, closed = KafkaAdapter(sys.argv[1]), queue.Queue()

def close(_):
    if threading.current_thread() is threading.main_thread():  # The answer had come already.
        closed.put(False)
    else:
        asked.wait()
        adapter.close()
        closed.put(True)

while True:
    asked = threading.Event()
    adapter._admin._client.describe_cluster().add_done_callback(close)
    asked.set()
    if closed.get():
        break
"""


def test_a_client_that_is_dropped_on_its_own_thread_does_not_kill_the_process(broker_url):
    """The garbage collector runs on any thread that runs Python, such as the one that delivers a client's answers."""
    assert subprocess.run([sys.executable, "-c", ON_ITS_OWN_THREAD, broker_url], timeout=120).returncode == 0


UNFINISHED = """
import sys, redeliver

url, topic = sys.argv[1:]

def browse():
    with redeliver.connect(url) as broker:
        broker.publish(topic, b"")
        yield from broker.dead_letters(topic)

letters = browse()
next(letters)
"""


def test_a_program_ends_quietly_with_its_clients_in_use(broker_url, broker, native, topic):
    """The interpreter closes the generator as it ends, when no other thread can run."""
    buried(broker, native, topic, 2)
    ended = subprocess.run([sys.executable, "-c", UNFINISHED, broker_url, topic], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")


FORKING = """
import gc, os, signal, sys, threading
from redeliver_kafka import KafkaAdapter, _clients
from redeliver_kafka._reader import Reader

url, topic = sys.argv[1:]
_clients._PATIENCE = 120
gc.disable()
adapter = KafkaAdapter(url)
reader = Reader(adapter._settings, "group", topic, {0: range(1)})
reader.read(1)
adapter.cycle = adapter
del adapter
for threads in range(12):  # A child's threads get the ids that the clients' threads had.
    if not os.fork():
        signal.alarm(30)
        for _ in range(threads):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        gc.collect()
        reader.close()
        sys.exit()
    assert os.wait()[1] == 0
"""


def test_a_forked_child_leaves_its_parents_clients_alone(broker_url, native, topic):
    native.create(topic)
    native.write(topic, b"")
    assert subprocess.run([sys.executable, "-c", FORKING, broker_url, topic], timeout=120).returncode == 0


FORKING_AT_WORK = """
import contextlib, os, queue, signal, sys, threading, redeliver

url, topic, work = sys.argv[1:]
with redeliver.connect(url) as broker, contextlib.ExitStack() as stack:
    seen = queue.Queue()
    if work == "pass":
        letters = iter(broker.dead_letters(topic))
        next(letters)
    elif work == "worker":
        stack.enter_context(broker.worker(topic, seen.put))
        broker.publish(topic, b"")
        seen.get(timeout=60)
    else:
        stack.enter_context(broker.guard(topic, seen.put, subscription=topic))
    for threads in range(12):
        if not os.fork():
            signal.alarm(30)
            for _ in range(threads):
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            sys.exit()
        assert os.wait()[1] == 0
    if work == "pass":
        assert len(list(letters)) == 1
"""


@pytest.mark.parametrize("work", ["pass", "worker", "guard"])
def test_a_child_that_is_forked_during_some_work_ends_quietly(broker_url, broker, native, topic, work):
    buried(broker, native, topic, 2)
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING_AT_WORK, broker_url, topic, work]
    ended = subprocess.run(command, capture_output=True, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")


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


@pytest.mark.everywhere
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
    with consuming(broker_url, topic, **{"session.timeout.ms": 120_000}) as consumer:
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
