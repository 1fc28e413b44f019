"""The broker's policies that drop messages: prevented where that can be done, and else found."""

import contextlib
import re

import pytest

import redeliver
from redeliver.adapter import Route
from redeliver_kombu.rabbitmq import RabbitMQAdapter
from tests.rabbitmq.support import ONCE, QUORUM, TWICE, Recorder, admin_url, manage
from tests.waiting import until

pytestmark = pytest.mark.broker("rabbitmq")


@pytest.fixture
def set_policy(server, name):
    def set_policy(suffix, definition):
        pattern = f"^{re.escape(name)}{suffix}"
        manage(server, "PUT", f"policies/%2F/{name}", pattern=pattern, definition=definition)

    yield set_policy
    manage(server, "DELETE", f"policies/%2F/{name}")


def faults(server, name, **settings):
    route = Route(source=name, dead_letter=f"{name}.dead", policy=TWICE)
    with contextlib.closing(RabbitMQAdapter(server.url, **settings)) as adapter:
        adapter.declare(route)
        return [finding for finding in adapter.check(route) if finding.status != "ok" and finding.check != "replicas"]


@pytest.mark.parametrize(
    ("queue_type", "definition"),
    [("quorum", {"max-length": 2}), ("classic", {"max-length": 2, "overflow": "drop-head"})],
)
def test_a_length_limit_over_the_dead_letters_loses_none(server, stranger, set_policy, name, queue_type, definition):
    set_policy(r"\.dead$", definition)
    seen, bodies, letters = Recorder(failures=1), [b"%d" % n for n in range(5)], set()
    with (
        redeliver.connect(server.url, queue_type=queue_type) as broker,
        broker.worker(name, seen, policy=ONCE) as worker,
    ):
        for count, body in enumerate(bodies, 1):
            broker.publish(name, body)
            seen.wait(count)
            until(lambda count=count: worker.health().dead_lettered >= min(count, 2))
        while len(letters) < len(bodies):
            letters.add(stranger.take(f"{name}.dead", patience=30).body)
    assert sorted(letters) == bodies


@pytest.mark.parametrize(
    ("suffix", "definition", "check", "status", "cause"),
    [
        (r"\.redeliver1\.", {"overflow": "drop-head"}, "delay queues", "failed", "overflow"),
        (r"\.redeliver1\.", {"expires": 600_000}, "delay queues", "failed", "expires"),
        (r"\.dead$", {"overflow": "drop-head", "max-length": 9}, "dead-letter queue", "failed", "max-length"),
        (r"\.dead$", {"overflow": "reject-publish-dlx", "max-length-bytes": 9}, "dead-letter queue", "failed", "bytes"),
        (r"\.dead$", {"expires": 600_000}, "dead-letter queue", "failed", "expires"),
        (r"\.dead$", {"message-ttl": 600_000}, "dead-letter queue", "warning", "message-ttl"),
        (r"\.dead$", {"delivery-limit": 5}, "dead-letter queue", "warning", "delivery-limit"),
        ("$", {"max-length": 9}, "source", "warning", "max-length"),
        ("$", {"delivery-limit": 5}, "source", "warning", "delivery-limit"),
    ],
)
def test_a_policy_that_drops_messages_is_found(server, set_policy, name, suffix, definition, check, status, cause):
    set_policy(suffix, definition)
    (finding,) = faults(server, name, admin_url=admin_url(server))
    assert (finding.check, finding.status) == (check, status)
    assert cause in finding.detail
    assert check == "source" or f"the policy {name!r}" in finding.cure


def test_a_harmless_policy_is_not_a_fault(server, set_policy, name):
    set_policy("", {"max-length": 9, "overflow": "reject-publish"})
    assert faults(server, name, admin_url=admin_url(server)) == []


def test_without_the_admin_api_arguments_are_checked_and_policies_are_said_to_be_unseen(server, stranger, name):
    stranger.queue(f"{name}.dead", QUORUM | {"x-max-length": 9})
    found = faults(server, name, delay_queue_type="classic", heartbeat=0)
    assert [(finding.check, finding.status) for finding in found] == [
        ("heartbeat", "warning"),
        ("policies", "warning"),
        ("delay queues", "warning"),
        ("dead-letter queue", "failed"),
    ]
    assert "admin_url" in found[1].cure


def test_looks_lose_nothing_under_a_policys_delivery_limit(server, set_policy, name):
    set_policy(r"\.dead$", {"delivery-limit": 3})
    with redeliver.connect(server.url, admin_url=admin_url(server)) as broker:
        broker.declare(name, policy=ONCE)
        broker.publish(f"{name}.dead", b"x")
        assert [len(list(broker.dead_letters(name))) for _ in range(8)] == [1] * 8
