"""Acks, counts, heartbeats and order, through the adapter's own interface."""

import contextlib
import os
import threading
import time
from types import SimpleNamespace

import pytest

import redeliver
import testbed
from redeliver.adapter import Outgoing
from tests.rabbitmq.support import QUORUM, filled, numbers, take
from tests.waiting import until

pytestmark = pytest.mark.broker("rabbitmq")


def test_acks_in_any_order_spare_what_is_held_and_all_arrive_before_a_close(adapter, stranger, name):
    route = filled(adapter, name, 300)
    with contextlib.closing(adapter.consume(route, 300)) as consumer:
        taken = take(consumer, 290)
        consumer.ack(taken[9::-1] + taken[11:20])
        for delivery in taken[21:]:
            consumer.ack([delivery])
    until(lambda: stranger.depth(name) >= 12)
    with contextlib.closing(adapter.consume(route, 300)) as consumer:
        assert sorted(numbers(take(consumer, 12))) == [10, 20, *range(290, 300)]


def test_fresh_messages_pass_those_that_are_held_and_the_window_then_narrows_again(adapter, stranger, name):
    with contextlib.closing(adapter.consume(filled(adapter, name, 100), 10)) as consumer:
        taken = [delivery for count in (10, 10, 10, 1, 9) for delivery in take(consumer, count)]
        assert numbers(taken) == list(range(40))
        consumer.ack(taken)
        taken = take(consumer, 10)
        assert stranger.depth(name) == 50
        consumer.ack(taken)
    until(lambda: stranger.depth(name) == 50)


def test_the_brokers_count_is_read_and_never_drops_a_message(adapter, name):
    route, counts = filled(adapter, name, 1), []
    for _ in range(25):
        with contextlib.closing(adapter.consume(route, 1)) as consumer:
            counts.append(take(consumer, 1)[0].redeliveries)
    counted = adapter.capabilities_for(route).counts_deliveries
    assert counted == (adapter.queue_type == "quorum")
    assert counts == (list(range(25)) if counted else [0] + [1] * 24)


def test_a_republished_count_is_ignored(adapter, stranger, name):
    route = filled(adapter, name, 0)
    stranger.publish(name, b"x", application_headers={"x-delivery-count": 19})
    with contextlib.closing(adapter.consume(route, 1)) as consumer:
        (delivery,) = take(consumer, 1)
    assert (delivery.redeliveries, delivery.headers) == (0, {})


def test_wake_ends_a_receive(adapter, name):
    with contextlib.closing(adapter.consume(filled(adapter, name, 0), 1)) as consumer:
        threading.Timer(0.1, consumer.wake).start()
        assert not consumer.receive(1, 3600)
    assert consumer.wake()


@pytest.mark.parametrize("made_by", ["the worker", "somebody else"])
def test_one_ordered_consumer_is_active_and_the_next_goes_on_in_order(adapter, stranger, name, made_by):
    if made_by == "somebody else":
        stranger.queue(name, QUORUM if adapter.queue_type == "quorum" else None)
    route = filled(adapter, name, 200, ordered=True)
    first = adapter.consume(route, 50)
    with contextlib.closing(adapter.consume(route, 50)) as second:
        with contextlib.closing(first):
            taken = take(first, 50)
            assert not second.receive(50, 0.7)
            first.ack(taken[5:40])
        assert numbers(take(second, 50)) == [*range(5), *range(40, 85)]


def test_idle_connections_keep_their_heartbeats(server, name):
    with testbed.Proxy(server.url) as proxy, redeliver.connect(proxy.url, heartbeat=2) as broker:
        broker.publish_many(name, [b"1", b"2"])
        letters = iter(broker.dead_letters("any", policy=redeliver.RedeliveryPolicy(dead_letter=name)))
        next(letters)
        opened = proxy.accepted
        time.sleep(7)  # The broker gives up on a silent client after three heartbeats.
        broker.publish(name, b"3")
        assert len(list(letters)) == 1
        assert proxy.accepted == opened


def test_a_publisher_that_was_cut_off_while_idle_reconnects(server, stranger, name):
    with testbed.Proxy(server.url) as proxy, redeliver.connect(proxy.url) as broker:
        broker.publish(name, b"1")
        proxy.cut()
        proxy.heal()
        until(lambda: not proxy.connections)
        broker.publish(name, b"2")
    assert [stranger.take(name).body for _ in range(2)] == [b"1", b"2"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_connections_alone(broker, stranger, name):
    broker.publish(name, b"parent")
    if (child := os.fork()) == 0:
        try:
            broker.publish(name, b"child")
            broker.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    broker.publish(name, b"parent")
    assert [stranger.take(name).body for _ in range(3)] == [b"parent", b"child", b"parent"]


@pytest.mark.parametrize("then", ["receive", "keep_alive"])
def test_many_acks_behind_a_held_message_are_sent_without_it(adapter, name, then):
    route = filled(adapter, name, 100)
    with contextlib.closing(adapter.consume(route, 100)) as consumer:
        first, *rest = take(consumer, 100)
        consumer.ack(rest)
        ask = {"receive": lambda: consumer.receive(0, 0.1), "keep_alive": lambda: consumer.keep_alive([first])}[then]
        assert not any(adapter.send(name, [Outgoing(b"100", {}, "100")]))
        # The broker's window is full until it has those acks.
        until(lambda: ask() or consumer._link.inbox)
        assert numbers(take(consumer, 1)) == [100]


@pytest.mark.parametrize("then", ["receive", "resize"])
def test_acks_behind_a_held_message_do_not_wait_for_a_busy_worker_to_run_dry(adapter, stranger, name, then):
    """A kill would repeat their messages. The worker is either taking what has arrived, or narrowing its window."""
    with contextlib.closing(adapter.consume(filled(adapter, name, 101), 100)) as consumer:
        _, *rest = take(consumer, 90)
        until(lambda: consumer.keep_alive([]) or consumer._link.inbox)
        consumer.ack(rest)
        ask = {"receive": lambda: consumer.receive(0, 0), "resize": lambda: consumer.resize(99)}[then]
        until(lambda: (ask(), stranger.depth(name))[1] == 0, 10)


def test_acks_do_not_wait_for_as_long_as_older_messages_keep_ending(adapter, stranger, name, monkeypatch):
    with contextlib.closing(adapter.consume(filled(adapter, name, 200), 100)) as consumer:
        taken, now = take(consumer, 100), [time.monotonic()]
        monkeypatch.setattr("redeliver_kombu.rabbitmq._consumer.time", SimpleNamespace(monotonic=lambda: now[0]))
        consumer.ack(taken[20:])
        for slow in taken[:10]:
            now[0] += 0.02
            consumer.ack([slow])
        monkeypatch.undo()
        until(lambda: stranger.depth(name) == 10, 10)


def test_acks_wait_only_once_for_slow_messages(adapter, stranger, name, monkeypatch):
    """Or one slow handler would leave the others a single window for each wait."""
    with contextlib.closing(adapter.consume(filled(adapter, name, 300), 100)) as consumer:
        (first, second, *rest), now = take(consumer, 100), [time.monotonic()]
        monkeypatch.setattr("redeliver_kombu.rabbitmq._consumer.time", SimpleNamespace(monotonic=lambda: now[0]))
        consumer.ack(rest[:20] + rest[21:])
        now[0] += 1
        consumer.ack([first])
        until(lambda: consumer.keep_alive([second]) or len(consumer._link.inbox) == 98)
        consumer.ack([second, *consumer.receive(98, 0)])
        monkeypatch.undo()
        until(lambda: stranger.depth(name) == 3, 10)
