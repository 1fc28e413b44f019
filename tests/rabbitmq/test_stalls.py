"""Silence that is a stall, and silence that is not."""

import contextlib
import time

import pytest

import redeliver
import testbed
from redeliver.adapter import Backlog, Outgoing, Route
from redeliver_kombu.rabbitmq import RabbitMQAdapter, _admin, _transport, _turns, _window
from tests.rabbitmq.support import ONCE, QUORUM, Recorder, is_locked, manage, take
from tests.waiting import until

pytestmark = [pytest.mark.broker("rabbitmq"), pytest.mark.usefixtures("quick_stalls")]

SINGLE = {"x-single-active-consumer": True}
KINDS = pytest.mark.parametrize("kind", [QUORUM, {}], ids=["quorum", "classic"])


@pytest.fixture
def consume(broker_url, name):
    with contextlib.ExitStack() as stack:
        adapter = stack.enter_context(contextlib.closing(RabbitMQAdapter(broker_url, queue_type="classic")))

        def consume(prefetch, *, ordered=False, publish=0):
            route = Route(source=name, dead_letter=f"{name}.dead", policy=ONCE, ordered=ordered)
            assert not any(adapter.send(name, [Outgoing(b"%d" % n, {}, str(n)) for n in range(publish)]))
            return stack.enter_context(contextlib.closing(adapter.consume(route, prefetch)))

        yield consume


def looks(consumer):
    """Some verdicts need a look before them."""
    return [consumer.backlog() for _ in range(3)]


def forget(consumer):
    """As far as the adapter knows, it goes on consuming."""
    with consumer._link:
        consumer._window.close()


@KINDS
@pytest.mark.parametrize("arguments", [{}, SINGLE], ids=["shared", "single"])
def test_a_forgotten_consumer_is_broken_even_with_nothing_waiting(consume, stranger, name, kind, arguments):
    stranger.queue(name, kind | arguments)
    consumer = consume(1)
    until(lambda: consumer.backlog() == Backlog(ready=0))
    forget(consumer)
    assert "counts no consumer" in until(lambda: consumer.backlog().broken)


@KINDS
def test_a_forgotten_consumer_is_found_beside_another_that_is_full(consume, stranger, name, kind):
    stranger.queue(name, kind)
    take(consume(1, publish=3), 1)
    consumer = consume(1)
    consumer.ack(take(consumer, 1))
    forget(consumer)
    consume(1, publish=5)
    until(lambda: consumer.backlog().ready >= 4)


def test_looks_at_a_queue_with_unknown_arguments_count_against_no_message(consume, stranger, name, monkeypatch):
    monkeypatch.setattr(_admin.Admin, "as_declared", lambda *_: None)
    stranger.queue(name, QUORUM)
    take(consume(1, publish=1), 1)
    forget(consumer := consume(1))
    stranger.publish(name, b"healthy")
    until(lambda: stranger.depth(name) == 1)
    seen = looks(consumer)
    assert [(each.body, each.redeliveries) for each in take(consume(1), 1)] == [(b"healthy", 0)]
    assert seen[-1] == Backlog(ready=None)  # The engine replaces such a consumer.


@KINDS
@pytest.mark.parametrize("arguments", [{}, SINGLE], ids=["lock", "single"])
def test_a_standby_is_not_stalled_and_its_looks_disturb_nobody(consume, stranger, name, kind, arguments):
    stranger.queue(name, kind | arguments)
    leader = consume(2, ordered=True, publish=5)
    held, standby = take(leader, 2), consume(2, ordered=True)
    assert not standby.receive(1, 0.1)
    assert looks(standby) == [Backlog(ready=0)] * 3
    leader.ack(held)
    assert [(each.body, each.redeliveries) for each in take(leader, 2)] == [(b"2", 0), (b"3", 0)]


@pytest.mark.parametrize("arguments", [QUORUM, QUORUM | SINGLE], ids=["shared", "single"])
def test_giving_way_to_a_higher_priority_is_no_stall(consume, stranger, name, arguments):
    stranger.queue(name, arguments)
    consumer = consume(5, publish=1)
    consumer.ack(take(consumer, 1))
    single = arguments != QUORUM
    stranger.channel.basic_qos(0, 1 if single else 10, False)
    stranger.channel.basic_consume(name, callback=lambda message: None, arguments={"x-priority": 10})
    for _ in range(3):
        stranger.publish(name, b"x")
    until(lambda: stranger.depth(name) == (2 if single else 0))
    assert looks(consumer) == [Backlog(ready=0)] * 3


def test_a_window_that_waiting_messages_have_filled_is_named(consume, stranger, name):
    stranger.queue(name, QUORUM | SINGLE)
    consumer = consume(2, publish=3)
    held = take(consumer, 2)
    assert not consumer.receive(1, 0.1)
    assert "raise prefetch" in until(lambda: consumer.backlog().held_back)
    consumer.ack(held)
    take(consumer, 1)
    assert consumer.backlog() == Backlog(ready=0)


def test_a_lock_whose_holder_does_not_consume_is_a_stall(broker, stranger, name):
    stranger.queue(name, QUORUM)
    stranger.channel.queue_declare(lock := f"{name}.redeliver1.lock", exclusive=True)
    stranger.publish(name, b"x")
    seen, events = Recorder(), []
    with broker.worker(name, seen, policy=ONCE, ordered=True, on_event=lambda e: events.append(e.kind)) as worker:
        until(lambda: "stalled" in events and not worker.health().ready)
        assert seen.messages == []
        stranger.channel.queue_delete(lock)
        until(lambda: seen.messages and worker.health().ready)


def test_the_holder_keeps_its_lock_under_a_policy_that_expires_queues(server, consume, stranger, name, monkeypatch):
    """A standby takes a consumer that has lost its lock for one whose node is down."""
    monkeypatch.setattr(_turns, "_LOOK_INTERVAL", 0.0)
    stranger.queue(name, QUORUM)
    leader, lock = consume(1, ordered=True), f"{name}.redeliver1.lock"
    manage(server, "PUT", f"policies/%2F/{name}", pattern=f"^{lock}", definition={"expires": 50})
    until(lambda: not is_locked(stranger, lock), pause=0.3)  # Each look puts the expiry off.
    manage(server, "DELETE", f"policies/%2F/{name}")
    leader.keep_alive([])
    assert is_locked(stranger, lock)


def test_a_holder_stops_when_another_worker_has_its_lock(consume, stranger, name, monkeypatch):
    monkeypatch.setattr(_turns, "_LOOK_INTERVAL", 0.0)
    stranger.queue(name, QUORUM)
    leader, lock = consume(1, ordered=True), f"{name}.redeliver1.lock"
    with leader._link as link:
        link.channel.queue_delete(lock)
    stranger.channel.queue_declare(lock, exclusive=True)
    with pytest.raises(redeliver.BrokerUnavailable, match="another worker has the turn"):
        leader.keep_alive([])


@pytest.mark.parametrize("node_is_down", [False, True])
def test_a_consumer_without_a_lock_is_doubted_only_while_a_node_is_down(server, stranger, name, node_is_down):
    """That is all that a new worker sees of a dead one, on a cluster that uses Mnesia."""
    stranger.queue(name, QUORUM)
    stranger.channel.basic_qos(0, 1, False)
    stranger.channel.basic_consume(name, callback=lambda message: None)
    for _ in range(3):
        stranger.publish(name, b"x")
    until(lambda: stranger.depth(name) == 2)
    with testbed.Proxy(server.url) as proxy, contextlib.ExitStack() as stack:
        adapter = stack.enter_context(contextlib.closing(RabbitMQAdapter(f"{server.url};{proxy.url}")))
        route = Route(source=name, dead_letter=f"{name}.dead", policy=ONCE, ordered=True)
        standby = stack.enter_context(contextlib.closing(adapter.consume(route, 1)))
        if node_is_down:
            proxy.close()
            assert "restart that node" in looks(standby)[-1].held_back
        else:
            assert looks(standby) == [Backlog(ready=0)] * 3


@KINDS
def test_a_channel_that_hangs_at_the_end_of_a_rest_is_broken(server, name, kind, monkeypatch):
    """A rest starts and ends with a cancel, and the first answer says nothing of the second."""
    monkeypatch.setattr(_window, "_LONGEST_ANSWER", 0)
    with testbed.Proxy(server.url) as proxy, contextlib.ExitStack() as stack:
        queue_type = "quorum" if kind else "classic"
        adapter = stack.enter_context(contextlib.closing(RabbitMQAdapter(proxy.url, queue_type=queue_type)))
        adapter.declare(route := Route(source=name, dead_letter=f"{name}.dead", policy=ONCE))
        consumer = stack.enter_context(contextlib.closing(adapter.consume(route, 1)))
        with consumer._link as link:
            consumer._window.give_way()
            while not link.cancelled:
                link.wait()
        proxy.black_hole()
        stack.callback(proxy.heal)
        assert not consumer.receive(1, 0.01)
        assert consumer._window.is_unanswered
        proxy.heal()
        until(lambda: not consumer.receive(1, 0.01) and not consumer._window.is_unanswered)


def test_a_channel_whose_answer_is_behind_a_slow_message_is_not_broken(consume, stranger, name, monkeypatch):
    stranger.queue(name, {})
    stranger.publish(name, bytes(2**20))
    monkeypatch.setattr(_transport, "_CHUNK", 64)
    monkeypatch.setattr(_window, "_LONGEST_ANSWER", 2)
    consumer = consume(64)
    until(lambda: not consumer.receive(1, 0) and consumer._link._partial[2])
    consumer.resize(1)
    overdue = time.monotonic() + 2
    until(lambda: not consumer.receive(1, 0) and time.monotonic() > overdue)
    assert consumer.backlog().broken is None
    monkeypatch.setattr(_transport, "_CHUNK", 2**17)  # Or closing would be slow too.


def test_a_worker_follows_a_queue_that_is_deleted_and_made_again(broker, stranger, name):
    seen = Recorder()
    with broker.worker(name, seen, policy=ONCE) as worker:
        until(lambda: worker.health().ready)
        stranger.channel.queue_delete(name)
        broker.declare(name, policy=ONCE)
        stranger.publish(name, b"x")
        until(lambda: seen.messages and worker.health().ready)


def test_the_loss_of_an_idle_connection_is_logged(server, name, caplog):
    with testbed.Proxy(server.url) as proxy, redeliver.connect(proxy.url, heartbeat=2, queue_type="classic") as broker:
        broker.publish(name, b"x")
        proxy.cut()
        until(lambda: "an idle connection" in caplog.text)
