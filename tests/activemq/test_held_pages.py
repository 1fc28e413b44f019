"""Classic loads a queue page by page. Messages that a worker only holds must not keep out those behind them.

These queues have no sweep for expired messages, which would load one more page every 30 s.
"""

import contextlib

import pytest

import redeliver
from redeliver import RedeliveryPolicy
from tests.activemq.servers import url_of

pytestmark = pytest.mark.broker("activemq")

HOUR = RedeliveryPolicy(delays=[3600])


@pytest.fixture
def broker_url(tuned):
    return url_of(tuned)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_healthy_message_behind_many_waiting_retries_is_handled(broker_url, name, wait_for, caplog, workers):
    name, seen = f"unswept.{name}", []
    with redeliver.connect(f"{broker_url}?scheduler=false") as broker, contextlib.ExitStack() as stack:
        broker.publish_many(name, [b"waits"] * 6000, delay=3600)
        broker.publish(name, b"healthy")
        for _ in range(workers):
            stack.enter_context(broker.worker(name, lambda message: seen.append(message.body)))
        wait_for(lambda: seen)
    assert seen == [b"healthy"]
    assert "messages wait for it" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "count", "prefetch"), [("unswept", 950, None), ("unswept", 3000, 4000), ("exclusive.unswept", 3000, 4000)]
)
def test_a_healthy_key_passes_a_long_blocked_one(broker, name, foreign, wait_for, caplog, kind, count, prefetch):
    name, seen = f"{kind}.{name}", []

    def handle(message):
        seen.append(message.body)
        assert message.body == b"healthy"

    broker.publish_many(name, [b"blocked"] * count, key="blocked")
    broker.publish(name, b"healthy", key="healthy")
    with broker.worker(name, handle, policy=HOUR, ordered=True, prefetch=prefetch):
        wait_for(lambda: seen)
        if "exclusive" in kind:  # This standby would get the queue if any subscription ended.
            foreign.connection.subscribe(f"/queue/{name}")
        wait_for(lambda: b"healthy" in seen)
    assert seen == [b"blocked", b"healthy"]
    assert "messages wait for it" not in caplog.text
