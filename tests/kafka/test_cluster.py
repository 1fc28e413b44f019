"""Three nodes."""

import contextlib

import pytest

import redeliver
from benchmarks.chaos import faults
from redeliver.adapter import Route
from redeliver_kafka import KafkaAdapter

pytestmark = [pytest.mark.broker("kafka-cluster"), pytest.mark.everywhere]


def test_the_topics_that_redeliver_makes_pass_every_check(broker_url, topic):
    route = Route(source=topic, dead_letter=f"{topic}-dlt")
    with contextlib.closing(KafkaAdapter(broker_url)) as adapter:
        adapter.declare(route)
        findings = adapter.check(route)
    assert {(each.check, each.status) for each in findings} == {
        ("replication", "ok"),
        ("retention", "ok"),
        ("size", "ok"),
    }


def test_nothing_is_confirmed_without_enough_replicas(server, topic):
    with redeliver.connect(server.url, timeout=5, partitions=1) as broker:
        broker.publish(topic, b"stored")
        leader = server.leader(topic)
        for node in server.nodes:
            if node is not leader:
                node.kill()
        with pytest.raises(redeliver.PublishUnknown):
            broker.publish(topic, b"on one node at most")


def test_nothing_is_lost_when_a_leader_is_killed(server, tmp_path):
    outcome = faults.run(server, tmp_path, messages=1200, faults={"leader kills": 1})
    assert outcome.passed, f"{outcome}\nThe workers' log is in {tmp_path}"
