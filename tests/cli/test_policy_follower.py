"""What one process of `redeliver run` does with a new version of the policy file."""

import queue
import sys
import types
import uuid
from pathlib import Path

import attrs
import pytest
from confluent_kafka.admin import AdminClient, NewTopic

import redeliver
from redeliver import App, RedeliveryPolicy
from redeliver._memory import MemoryAdapter
from redeliver._policy.files import Document
from redeliver._policy.policy_file import PolicyFile
from redeliver._supervisor import policy_follower
from redeliver._supervisor.assignment import Assignment, Version
from redeliver._supervisor.service import Service
from redeliver_kafka import _names as kafka_names
from redeliver_kafka._rungs import RUNGS
from redeliver_pulsar import PulsarOptions
from tests.cli.support import PATIENCE, wait_until
from tests.cli.test_pause_on_brokers import SERVERS, on
from tests.core.helpers import Recorder, connect_with, raising


def version(text):
    return Version(0, PolicyFile.of(Document.parse(Path("policy.toml"), text), None))


class Process:
    def __init__(self, broker, source, handler, *texts, **keywords):
        app, versions, self._heard = App(), tuple(map(version, texts)), queue.SimpleQueue()
        app.listen(source, **keywords)(handler)
        unused = {
            "url": "",
            "relays": (),
            "sources": (),
            "settings": {},
            "hooks": {},
            "drain_timeout": 0,
            "log_level": 0,
        }
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "shop", types.SimpleNamespace(app=app))
            service = Service(Assignment(target="shop:app", watched=False, versions=versions, **unused))
        self.worker = service.worker(broker, lambda: None)
        self._follower = policy_follower.PolicyFollower(
            broker, self.worker, service, lambda _, said: self._heard.put(said)
        )
        self._follower.start(versions)
        self.first_remarks = self.remarks()

    def remarks(self):
        return dict(self._heard.get(timeout=PATIENCE))

    def change(self, text):
        self._follower.offer(version(text))
        return self.remarks()

    @property
    def policy(self):
        return self.worker._sources[0].controls.policy


@pytest.fixture
def source():
    return f"live-{uuid.uuid4().hex[:12]}"


@pytest.mark.parametrize("ordered", [False, True])
def test_a_waiting_message_keeps_its_time_and_count_and_goes_on_under_the_new_policy(broker, clock, ordered):
    process = Process(broker, "q", handler := Recorder(clock), "delays = [10]", ordered=ordered)
    broker.publish("q", b"", key="k")
    clock.run(process.worker, seconds=5)
    assert process.change("delays = [1, 2, 3]").keys() == {"changed"}
    clock.run(process.worker)
    assert (handler.times, [letter.attempts for letter in broker.dead_letters("q")]) == ([0, 10, 12, 15], [4])


def test_what_the_file_leaves_out_goes_back_to_the_code(broker, clock):
    own, handler = RedeliveryPolicy(max_attempts=9), Recorder(clock, lambda _: None)
    process = Process(broker, "q", handler, 'max_attempts = 2\n[sources.q]\nrate = "1/h"', policy=own, rate=1)
    broker.publish_many("q", [b""] * 4)
    clock.run(process.worker, seconds=100)
    process.change("[sources.q]")
    clock.run(process.worker)
    assert (handler.times, process.policy) == ([0, 100, 101, 102], own)


def test_a_new_rate_holds_for_what_the_lanes_have_already_been_given(broker, clock):
    def slow_down(_):
        if len(handler.times) == 2:
            process.change('[sources.q]\nrate = "1/m"')

    process = Process(broker, "q", handler := Recorder(clock, slow_down), "max_attempts = 2", prefetch=10)
    broker.publish_many("q", [b""] * 5)
    clock.run(process.worker)
    assert handler.times == [0, 0, 0, 60, 120]


def test_a_policy_that_the_broker_applies_needs_a_restart_but_a_pause_does_not(clock):
    class Retrying(MemoryAdapter):
        def capabilities_for(self, route):
            return attrs.evolve(super().capabilities_for(route), broker_retries=True)

    with connect_with(Retrying, clock) as broker:
        process = Process(broker, "q", print, "max_attempts = 2")
        assert "needs a restart" in process.change("max_attempts = 3\n[sources.q]\npaused = true")["restart"]
        assert (process.policy.max_attempts, process.worker.health().paused) == (2, True)


def test_in_an_outage_a_pause_holds_and_a_policy_waits(clock, monkeypatch):
    monkeypatch.setattr(policy_follower, "_AGAIN", 0.01)
    with connect_with(MemoryAdapter, clock) as broker:
        process = Process(broker, "q", print, "max_attempts = 2")
        with monkeypatch.context() as outage:
            outage.setattr(MemoryAdapter, "declare", raising(redeliver.BrokerUnavailable("down")))
            assert (
                "until the broker answers" in process.change("max_attempts = 3\n[sources.q]\npaused = true")["refused"]
            )
            assert (process.policy.max_attempts, process.worker.health().paused) == (2, True)
        wait_until(lambda: process.remarks().keys() == {"changed"}, "the policy")
        assert process.policy.max_attempts == 3


def test_a_new_process_skips_a_refused_version(broker):
    process = Process(broker, "q", print, "max_attempts = 2", "max_attempts = 3", 'dead_letter = "q"')
    assert "is the source 'q' itself" in process.first_remarks["refused"]
    assert process.policy.max_attempts == 3


@pytest.mark.parametrize("name", list(map(on, SERVERS)))
def test_a_policy_with_no_retries_can_get_some(name, broker_url, source):
    attempts = []

    def fail(message):
        attempts.append(message.attempt)
        raise ValueError

    with redeliver.connect(broker_url) as broker:
        process = Process(broker, source, fail, "max_attempts = 1")
        with process.worker as worker:
            assert process.change('delays = ["300ms"]').keys() == {"changed"}
            broker.publish(source, b"")
            wait_until(lambda: worker.health().dead_lettered, lambda: attempts)
    assert attempts == [1, 2]


@pytest.mark.broker("pulsar")
def test_retries_are_refused_where_pulsar_ignores_delays(broker_url, source):
    with redeliver.connect(broker_url) as broker:
        process = Process(
            broker, source, print, "max_attempts = 1", options=PulsarOptions(subscription_type="failover")
        )
        assert "Pulsar ignores delays" in process.change("max_attempts = 2")["refused"]
        assert process.policy.max_attempts == 1


@pytest.mark.broker("kafka")
def test_a_wait_is_refused_that_kafka_would_not_keep(broker_url, source):
    admin = AdminClient({"bootstrap.servers": broker_url.removeprefix("kafka://")})
    name = kafka_names.retry_topic(redeliver.adapter.Route(source=source, dead_letter=""))
    admin.create_topics([NewTopic(name, RUNGS, 1, config={"retention.ms": "3600000"})])[name].result()
    with redeliver.connect(broker_url) as broker:
        process = Process(broker, source, print, 'delays = ["1m"]')
        assert "would delete a waiting retry" in process.change('delays = ["2h"]')["refused"]
