"""librdkafka kills the process if it finds a coordinator too late, or asks a former one for offsets."""

import contextlib
import subprocess
import sys
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError, KafkaException

import redeliver
from redeliver_kafka import _admin
from tests.waiting import until

pytestmark = pytest.mark.broker("kafka")

ASKING = """
import contextlib, sys
from redeliver import BrokerUnavailable
from redeliver_kafka import KafkaAdapter

admin = KafkaAdapter(sys.argv[1], timeout=20)._admin
admin.assignments(["known"])
admin._timeout = 1
print("connected", flush=True)
input()
for ask in (admin.commits, admin.assignments) * 2:
    with contextlib.suppress(BrokerUnavailable):
        sys.exit(f"a frozen broker answered {ask(['new'])}")
print("unanswered", flush=True)
input()
admin._timeout = 60
print(admin.commits(["new"]), admin.assignments(["new"]).get("new") or None)
"""


def test_a_question_that_was_given_up_does_not_kill_the_process(server):
    command = [sys.executable, "-c", ASKING, server.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "connected\n"
        server.freeze()
        try:
            print(file=child.stdin, flush=True)
            assert child.stdout.readline() == "unanswered\n"
        finally:
            server.thaw()
        assert (child.communicate("\n")[0], child.returncode) == ("{'new': {}} None\n", 0)


COUNTING = """
import sys
from redeliver_kafka import KafkaAdapter

admin = KafkaAdapter(sys.argv[1], timeout=60)._admin
admin._timeout = 60
while sys.stdin.readline():
    print(len(admin.commits([f"group-{number}" for number in range(20)])), flush=True)
"""


@pytest.mark.everywhere
@pytest.mark.broker("kafka-cluster")
def test_asking_a_former_coordinator_for_offsets_does_not_kill_the_process(server):
    command = [sys.executable, "-c", COUNTING, server.url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def count():
            print(file=child.stdin, flush=True)
            return child.stdout.readline()

        assert count() == "20\n"
        server.nodes[0].kill()
        with redeliver.connect(server.url) as broker:
            until(lambda: _is_counted(broker))  # Its groups have moved, behind the child's back.
        server.recover()
        assert count() == "20\n"
    assert child.returncode == 0


def _is_counted(broker):
    with contextlib.suppress(redeliver.BrokerUnavailable):
        return broker._adapter._admin.commits([f"group-{number}" for number in range(20)])


class Coordinator:
    """Stands for every client that asks coordinators, and for the clock. A poll takes a second if an answer is due."""

    def __init__(self):
        self.began = self.now = time.monotonic()
        self.clients, self.asked_for_offsets = 0, False
        self.error, self.silent_after = KafkaError.NOT_COORDINATOR, float("inf")
        self._is_silent = False

    def open(self):
        self.clients += 1
        return self

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def poll(self, timeout):
        self.now += self._is_silent

    def describe_consumer_groups(self, groups, request_timeout):
        future, self._is_silent = Future(), self.now - self.began > self.silent_after
        if not self._is_silent:
            future.set_exception(KafkaException(KafkaError(self.error)))
        return dict.fromkeys(groups, future)

    def list_consumer_group_offsets(self, requests, request_timeout):
        self.asked_for_offsets, future = True, Future()
        future.set_result(SimpleNamespace(topic_partitions=[]))
        return {requests[0].group_id: future}


@pytest.fixture
def coordinator(broker, monkeypatch):
    coordinator, admin = Coordinator(), broker._adapter._admin
    monkeypatch.setattr(_admin, "time", coordinator)
    monkeypatch.setattr(admin.coordinators, "_make_client", coordinator.open)
    monkeypatch.setattr(admin, "_timeout", 10)
    coordinator.commits = lambda: admin.commits(["billing"])
    return coordinator


@pytest.mark.parametrize("error", ["_TIMED_OUT", "REQUEST_TIMED_OUT", "_DESTROY_BROKER", "NOT_COORDINATOR"])
def test_offsets_are_not_asked_of_a_node_that_may_be_a_former_coordinator(coordinator, error):
    coordinator.error = getattr(KafkaError, error)
    with pytest.raises(redeliver.BrokerUnavailable, match="read the offsets of the group 'billing'"):
        coordinator.commits()
    assert not coordinator.asked_for_offsets


@pytest.mark.parametrize("error", ["GROUP_ID_NOT_FOUND", "TOPIC_AUTHORIZATION_FAILED", "_INVALID_ARG", "_BAD_MSG"])
def test_offsets_are_read_although_the_coordinator_cannot_describe_the_group(coordinator, error):
    coordinator.error = getattr(KafkaError, error)
    assert coordinator.commits() == {"billing": {}}


def test_reading_offsets_ends_in_its_time_limit(coordinator):
    coordinator.silent_after = 7
    with pytest.raises(redeliver.BrokerUnavailable, match="no answer"):
        coordinator.commits()
    assert 9 < coordinator.now - coordinator.began <= 11


def test_a_missing_coordinator_costs_few_clients(coordinator):
    """Each new client logs in, and calls the user's `oauth_cb`."""
    with pytest.raises(redeliver.BrokerUnavailable):
        coordinator.commits()
    assert coordinator.now - coordinator.began > 9
    assert 3 < coordinator.clients < 10
