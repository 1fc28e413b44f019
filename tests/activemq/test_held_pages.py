"""Classic loads a queue page by page. Messages that a worker only holds must not keep out those behind them.

These queues have no sweep for expired messages, which would load one more page every 30 s.
"""

import contextlib
from collections import Counter

import pytest

import redeliver
import testbed
from redeliver import RedeliveryPolicy
from redeliver_activemq._classic_consumer import _PAGE_TURNER, ClassicConsumer
from redeliver_activemq._connection import Connection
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


def after_each(monkeypatch, owner, method, note):
    original = getattr(owner, method)

    def noted(self, *arguments, **keywords):
        result = original(self, *arguments, **keywords)
        note(self, *arguments)
        return result

    monkeypatch.setattr(owner, method, noted)


def test_a_far_broker_loads_its_pages_between_the_workers_other_jobs(broker_url, name, wait_for, monkeypatch):
    name, turns, pages = f"unswept.{name}", [], []
    with redeliver.connect(f"{broker_url}?scheduler=false") as broker:
        broker.publish_many(name, [b"waits"] * 6000, delay=3600)
    after_each(monkeypatch, ClassicConsumer, "keep_alive", lambda *_: turns.append(None))
    after_each(
        monkeypatch,
        ClassicConsumer,
        "_subscribe",
        lambda _, window: window is _PAGE_TURNER and pages.append(len(turns)),
    )
    with (
        testbed.Proxy(broker_url, round_trip=0.1) as far,
        redeliver.connect(f"{far.url}?scheduler=false") as broker,
        broker.worker(name, print),
    ):
        wait_for(lambda: len(pages) > 6)
    assert max(Counter(pages).values()) <= 3


@pytest.mark.parametrize("event", ["a stop", "a doubt"])
def test_the_subscriptions_that_loaded_pages_cost_no_round_trips_later(broker, name, wait_for, monkeypatch, event):
    name, seen, consumers, ends = f"unswept.{name}", [], [], []

    def handle(message):
        seen.append(message.body)
        assert message.body == b"healthy"

    broker.publish_many(name, [b"blocked"] * 3000, key="blocked")
    broker.publish(name, b"healthy", key="healthy")
    after_each(monkeypatch, ClassicConsumer, "keep_alive", lambda consumer, _: consumers.append(consumer))
    with broker.worker(name, handle, policy=HOUR, ordered=True, prefetch=4000):
        wait_for(lambda: b"healthy" in seen and len(consumers[-1]._subscriptions) > 10)
        after_each(monkeypatch, Connection, "unsubscribe", lambda *_: ends.append(None))
        if event == "a doubt":
            consumers[-1]._in_doubt = True
            wait_for(lambda: ends)
    assert 0 < len(ends) < 8
