"""Three nodes, with one of them killed."""

import contextlib
import os

import pytest

import redeliver
from benchmarks.chaos import faults
from redeliver import RedeliveryPolicy
from tests.rabbitmq.support import Recorder, admin_url
from tests.waiting import until

pytestmark = [pytest.mark.broker("rabbitmq-cluster"), pytest.mark.everywhere]


def test_a_worker_moves_and_its_waiting_retries_survive_when_its_node_dies(server, name):
    seen, policy, bodies = Recorder(failures=1), RedeliveryPolicy(delays=[5]), {b"%d" % n for n in range(100)}
    with redeliver.connect(server.url) as broker, broker.worker(name, seen, policy=policy) as worker:
        broker.publish_many(name, bodies)
        until(lambda: worker.health().retried == len(bodies))
        node = server.node_of(os.getpid())
        assert server.leader(name) is node
        node.kill()

        def publish():
            with contextlib.suppress(redeliver.PublishError, redeliver.BrokerUnavailable):
                return broker.publish(f"{name}-new", b"x")

        until(publish)
        until(lambda: {message.body for message in seen.messages if message.attempt == 2} == bodies, 120)


def test_queues_are_counted_as_replicated_and_the_admin_api_fails_over(server, name):
    route = redeliver.adapter.Route(source=name, dead_letter=f"{name}.dead", policy=RedeliveryPolicy(delays=[5]))
    with redeliver.connect(server.url, admin_url=";".join(map(admin_url, server.nodes))) as broker:
        broker.declare(name, policy=route.policy)
        assert {finding.status for finding in broker._adapter.check(route)} == {"ok"}
        server.nodes[0].kill()
        assert (name, None) in broker.sources()


def test_nothing_is_lost_when_the_leader_is_killed_under_load(server, tmp_path):
    assert faults.run(server, tmp_path, messages=1200, faults={"leader kills": 1}).passed
