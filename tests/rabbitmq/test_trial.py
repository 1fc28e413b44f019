"""A policy that the worker can't see may drop each message that goes back. So the window grows only after a trial."""

import contextlib
import select
import threading
import time
import types

import attrs
import pytest

import redeliver
import testbed
from redeliver_kombu.rabbitmq import RabbitMQAdapter, _client, _trial, _window
from tests.rabbitmq.support import ONCE, QUORUM, Recorder, admin_url, filled, manage, numbers, take
from tests.waiting import until

pytestmark = pytest.mark.broker("rabbitmq")


@pytest.fixture
def quorum(broker_url):
    with contextlib.closing(RabbitMQAdapter(broker_url)) as adapter:
        yield adapter


@pytest.fixture
def set_limit(server, name):
    path = f"policies/%2F/{name}"
    yield lambda most: manage(server, "PUT", path, pattern=f"^{name}$", definition={"delivery-limit": most})
    manage(server, "DELETE", path)


def consumers(stranger, name):
    return stranger.channel.queue_declare(name, passive=True).consumer_count


def waiting_for_a_trial(adapter, stranger, route):
    consumer = adapter.consume(route, 1)
    consumer.resize(8)
    until(lambda: consumer.receive(8, 0.01) or consumers(stranger, route.source) == 2)
    return contextlib.closing(consumer)


@pytest.mark.parametrize("most", [0, 1])
def test_handlers_that_turn_slow_lose_nothing_under_a_limit_that_cannot_be_seen(broker, name, set_limit, caplog, most):
    set_limit(most)
    broker.publish_many(name, [b"%d" % n for n in range(600)])
    handled, stuck, go_on = [], threading.Event(), threading.Event()

    def handle(message):
        if len(handled) == 300:
            stuck.set()
            go_on.wait(120)
        handled.append(int(message.body))

    with broker.worker(name, handle, policy=ONCE) as worker, contextlib.ExitStack() as stack:
        stack.callback(go_on.set)
        assert stuck.wait(60)
        until(lambda: worker.health().held == 1)
        go_on.set()
        until(lambda: len(handled) >= 600, what=lambda: f"600 messages, and got {len(handled)}")
    assert sorted(handled) == list(range(600))
    assert ("delivery-limit" in caplog.text) == (most == 0)


def test_the_message_of_the_trial_keeps_its_place_and_an_ack_covers_no_other(quorum, stranger, name):
    route = filled(quorum, name, 0)
    with waiting_for_a_trial(quorum, stranger, route) as consumer:
        filled(quorum, name, 3)
        consumer.ack(first := take(consumer, 1))
        assert [(each.body, each.redeliveries) for each in first] == [(b"0", 0)]
    with contextlib.closing(quorum.consume(route, 10)) as other:
        assert sorted(numbers(take(other, 2))) == [1, 2]
        assert stranger.depth(name) == 0


def test_the_message_of_the_trial_does_not_go_back_again(quorum, stranger, name, set_limit):
    set_limit(1)
    with waiting_for_a_trial(quorum, stranger, filled(quorum, name, 0)) as consumer:
        filled(quorum, name, 2)
        tried, _ = take(consumer, 2)
        consumer.resize(1)
        consumer.release([tried])
        assert numbers(take(consumer, 1)) == [0]


def test_a_message_that_has_come_back_before_is_proof_enough(quorum, stranger, name, set_limit):
    set_limit(1)
    route = filled(quorum, name, 4)
    with contextlib.closing(quorum.consume(route, 4)) as consumer:
        take(consumer, 4)
    until(lambda: stranger.depth(name) == 4)
    with contextlib.closing(quorum.consume(route, 1)) as consumer:
        consumer.resize(4)
        assert sorted((each.body, each.redeliveries) for each in take(consumer, 4)) == [
            (b"%d" % n, 1) for n in range(4)
        ]


def test_workers_that_wait_for_a_trial_together_repeat_nothing(quorum, stranger, name, caplog):
    route = filled(quorum, name, 0)
    with waiting_for_a_trial(quorum, stranger, route) as first, contextlib.closing(quorum.consume(route, 1)) as second:
        second.resize(8)
        until(lambda: second.receive(8, 0.01) or consumers(stranger, name) == 4)
        for consumer in (first, second):
            filled(quorum, name, 1)
            consumer.ack(take(consumer, 1))
            until(lambda c=consumer: c.receive(8, 0.01) or c._window.size > 1)
    assert "delivery-limit" not in caplog.text


def test_a_dropped_message_with_none_behind_it_is_still_handled(quorum, stranger, name, set_limit, monkeypatch):
    monkeypatch.setattr(_trial, "_LONGEST_SILENCE", 0.2)
    set_limit(0)
    with waiting_for_a_trial(quorum, stranger, filled(quorum, name, 0)) as consumer:
        for _ in range(3):
            filled(quorum, name, 1)
            consumer.ack(take(consumer, 1))
        assert not consumer._trial.has_passed


def test_nothing_is_given_back_after_a_failed_trial(quorum, stranger, name, set_limit):
    set_limit(0)
    with waiting_for_a_trial(quorum, stranger, filled(quorum, name, 0)) as consumer:
        filled(quorum, name, 5)
        running, *surplus = take(consumer, 3)
        consumer.resize(1)
        consumer.release(surplus)
        consumer.ack([running])
        for number in range(1, 5):
            consumer.ack(one := take(consumer, 1))
            assert numbers(one) == [number]


def test_messages_that_only_wait_can_be_passed_after_a_failed_trial(quorum, stranger, name, set_limit, monkeypatch):
    monkeypatch.setattr(_window, "_MOST_UNTRIED", 2)
    set_limit(0)
    with waiting_for_a_trial(quorum, stranger, filled(quorum, name, 0)) as consumer:
        filled(quorum, name, 8)
        assert sorted(numbers(take(consumer, 8))) == list(range(8))


def test_a_message_that_expires_in_the_trial_does_not_keep_the_window_at_its_least(quorum, stranger, name, monkeypatch):
    """At the head of a queue that lags behind its time to live, each is about to."""
    monkeypatch.setattr(_trial, "_FIRST_PAUSE", 600)
    with waiting_for_a_trial(quorum, stranger, filled(quorum, name, 0)) as consumer:
        stranger.publish(name, b"0", expiration="0")
        filled(quorum, name, 300)
        consumer.resize(200)
        for _ in range(100):
            consumer.ack(take(consumer, 2))
        assert (consumer._trial.has_passed, consumer._window.size) == (False, 32)


@pytest.mark.parametrize("arguments", [QUORUM, QUORUM | {"x-delivery-limit": 0}])
def test_a_fixed_window_cancels_only_a_full_consumer_without_a_trial(
    quorum, stranger, name, set_limit, monkeypatch, arguments
):
    """A cancel sends back what is on its way to the consumer."""
    set_limit(0)
    stranger.queue(name, arguments)
    cancel, held, held_at_cancel = _client.cancel, [], []

    def note(channel, tag):
        if "trial" not in tag:
            held_at_cancel.append(len(held))
        cancel(channel, tag)

    monkeypatch.setattr(_client, "cancel", note)
    with contextlib.closing(quorum.consume(filled(quorum, name, 3), 4)) as consumer:
        held += take(consumer, 3)
        assert not consumer.receive(4, 0)
        assert held_at_cancel == []
        filled(quorum, name, 9)
        until(lambda: held.extend(consumer.receive(4, 0.1)) or len(held) == 12)
        assert sorted(numbers(held)) == sorted([*range(3), *range(9)])
        assert held_at_cancel[0] >= (6 if arguments == QUORUM else 4)  # The trial has brought two.


def test_a_worker_that_was_busy_during_the_trial_repeats_nothing(server, stranger, name, monkeypatch):
    with (
        testbed.Proxy(server.url, round_trip=0.05) as proxy,
        contextlib.closing(RabbitMQAdapter(proxy.url)) as adapter,
        waiting_for_a_trial(adapter, stranger, filled(adapter, name, 0)) as consumer,
    ):
        stranger.publish(name, b"0")
        taken, link = [], consumer._link
        until(lambda: taken.extend(consumer.receive(1, 0)) or consumer._trial._stand_ins, pause=0.001)
        until(lambda: taken or len(link.inbox) > 1 or select.select([link.transport._socket], [], [], 0)[0])
        monkeypatch.setattr(_trial, "time", types.SimpleNamespace(monotonic=lambda: time.monotonic() + 60))
        consumer.ack(taken or take(consumer, 1))
        stranger.publish(name, b"1")
        assert numbers(take(consumer, 1)) == [1]


def test_the_window_grows_once_the_policy_is_mended(broker, name, set_limit, caplog, monkeypatch):
    monkeypatch.setattr(_trial, "_FIRST_PAUSE", 0.05)
    set_limit(0)
    broker.declare(name)
    with contextlib.closing(broker._adapter.consume(filled(broker._adapter, name, 0), 1)) as consumer:
        consumer.resize(8)

        def works():
            broker.publish_many(name, [b"0", b"1"])
            for _ in range(2):
                consumer.ack(take(consumer, 1))

        until(lambda: works() or "delivery-limit" in caplog.text)
        set_limit(50)
        until(lambda: works() or consumer._trial.has_passed)


@pytest.mark.parametrize("way", ["admin_url", "prefetch"])
def test_there_is_no_trial_with(way, server, name, monkeypatch):
    monkeypatch.setattr(_trial.Trial, "begin", lambda self: begun.append(self))
    begun, handler = [], Recorder()
    settings, arguments = ({"admin_url": admin_url(server)}, {}) if way == "admin_url" else ({}, {"prefetch": 4})
    with redeliver.connect(server.url, **settings) as broker:
        broker.publish_many(name, [b""] * 300)
        until(lambda: manage(server, "GET", f"queues/%2F/{name}").get("effective_policy_definition") is not None)
        with broker.worker(name, handler, policy=ONCE, **arguments):
            handler.wait(300)
    assert begun == []


def test_a_guard_of_the_same_queue_does_not_keep_a_worker_from_its_trial(quorum, stranger, name):
    route = filled(quorum, name, 0)
    quorum.capabilities_for(route)
    quorum.capabilities_for(attrs.evolve(route, guarded=True))
    with waiting_for_a_trial(quorum, stranger, route):
        assert consumers(stranger, name) == 2
