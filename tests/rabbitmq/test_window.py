"""The window that follows the work: it widens, narrows and gives back, and large bodies stay out of memory."""

import contextlib
import threading
import time
import tracemalloc
from unittest import mock

import pytest

import redeliver
from redeliver.adapter import Outgoing, Route
from redeliver_kombu.rabbitmq import RabbitMQAdapter, _consumer, _turns, _window
from tests.rabbitmq.support import ONCE, QUORUM, admin_url, filled, manage, numbers, take
from tests.waiting import until

pytestmark = pytest.mark.broker("rabbitmq")

MIB = 2**20


@pytest.fixture
def classic(broker_url):
    with contextlib.closing(RabbitMQAdapter(broker_url, queue_type="classic")) as adapter:
        yield adapter


@pytest.fixture
def large(classic, stranger, name):
    """Fills the queue with bodies of 2 MiB, and gives the most memory that was in use since."""

    def fill(count, **route):
        route = filled(classic, name, 0, **route)
        assert not any(classic.send(name, [Outgoing(bytes([n]) * 2 * MIB, {}, str(n)) for n in range(count)]))
        tracemalloc.start()
        return route, lambda: tracemalloc.get_traced_memory()[1]

    yield fill
    tracemalloc.stop()
    stranger.channel.queue_delete(name)


def test_it_widens_with_no_message_out_of_order_or_delivered_again(adapter, name):
    with contextlib.closing(adapter.consume(filled(adapter, name, 1500), 1)) as consumer:
        taken = []
        for size in (1, 4, 16, 64, 256, 1024):
            assert consumer.resize(size)
            taken += (last := take(consumer, size))
            consumer.ack(last)
    assert numbers(taken) == list(range(1365))
    assert not any(delivery.redeliveries for delivery in taken)


def test_changes_of_size_alone_gather_no_messages(adapter, stranger, name):
    with contextlib.closing(adapter.consume(filled(adapter, name, 100), 2)) as consumer:
        take(consumer, 1)
        until(lambda: consumer.receive(0, 0.05) or consumer._link.inbox)
        for size in (2, 1) * 20:
            consumer.resize(size)
            consumer.receive(0, 0)
        assert stranger.depth(name) >= 97


def test_a_narrower_window_gives_back_what_was_not_taken_and_what_is_released(adapter, stranger, name):
    route = filled(adapter, name, 100)
    with contextlib.closing(adapter.consume(route, 100)) as consumer:
        taken = take(consumer, 10)
        until(lambda: stranger.depth(name) == 0)
        consumer.resize(1)
        consumer.release(taken[2:])
        until(lambda: stranger.depth(name) == 98)
        consumer.ack(taken[:2])
        consumer.ack(own := take(consumer, 1))
    with contextlib.closing(adapter.consume(route, 100)) as other:
        assert sorted(numbers(own + take(other, 97))) == list(range(2, 100))


def test_it_gives_back_what_a_consumer_got_whose_start_it_has_not_yet_seen(classic, stranger, name):
    with contextlib.closing(classic.consume(filled(classic, name, 60), 40)) as consumer:
        take(consumer, 1)
        stranger.channel.queue_purge(name)
        filled(classic, name, 2000)
        consumer.resize(2000)
        consumer.ack(take(consumer, 41))
        until(lambda: stranger.depth(name) == 0)
        consumer.resize(100)
        consumer.resize(1)
        time.sleep(_window._SLOW)
        until(lambda: consumer.keep_alive([]) or stranger.depth(name) == 2040 - 1 - 41 - 1)


def test_changes_in_quick_succession_do_not_crash_the_brokers_channel(classic, name):
    for _ in range(10):
        with contextlib.closing(classic.consume(filled(classic, name, 1), 4096)) as consumer:
            for size in (1024, 256, 64, 16, 4, 1):
                consumer.resize(size)
            consumer.ack(take(consumer, 1))
            until(lambda c=consumer: c.keep_alive([]) or c._link.cancelled == _window._tag(5))


def test_a_quorum_queue_gets_no_message_back_twice(broker, stranger, name):
    adapter = broker._adapter
    route = filled(adapter, name, 20)
    with contextlib.closing(adapter.consume(route, 10)) as consumer:
        take(consumer, 10)
    until(lambda: stranger.depth(name) == 20)
    with contextlib.closing(adapter.consume(route, 20)) as consumer:
        until(lambda: stranger.depth(name) == 0)
        consumer.resize(1)
        until(lambda: consumer.keep_alive([]) or stranger.depth(name) >= 9)
        assert [(int(each.body), each.redeliveries) for each in take(consumer, 10)] == [(n, 1) for n in range(10)]


def test_a_release_before_a_close_counts_once(broker, name):
    adapter = broker._adapter
    route = filled(adapter, name, 3)
    with contextlib.closing(adapter.consume(route, 10)) as consumer:
        consumer.release(take(consumer, 3))
        time.sleep(0.1)  # Enough for a nack to bring them here again.
    with contextlib.closing(adapter.consume(route, 10)) as consumer:
        assert [delivery.redeliveries for delivery in take(consumer, 3)] == [1, 1, 1]


def test_acks_between_a_large_release_and_a_close_are_not_lost(broker, stranger, name, monkeypatch):
    monkeypatch.setattr(_consumer, "_ACK_GRACE", 2.0)  # For a loaded machine.
    route = filled(broker._adapter, name, 300)
    with contextlib.closing(broker._adapter.consume(route, 300)) as consumer:
        taken = take(consumer, 300)
        consumer.release(taken[2:])
        consumer.ack(taken[:2])
    filled(broker._adapter, name, 1)
    with contextlib.closing(broker._adapter.consume(route, 400)) as consumer:
        assert sorted(numbers(take(consumer, 299))) == [0, *range(2, 300)]
        assert not consumer.receive(1, 0.1)


def test_a_full_worker_is_a_consumer_again_after_a_short_rest(classic, stranger, name, monkeypatch):
    monkeypatch.setattr(_window, "_LONGEST_REST", 0)
    with contextlib.closing(classic.consume(filled(classic, name, 3), 3)) as consumer:
        consumer.release(take(consumer, 3)[1:])
        until(lambda: not stranger.channel.queue_declare(name, passive=True).consumer_count)
        until(lambda: consumer.keep_alive([]) or stranger.channel.queue_declare(name, passive=True).consumer_count)


def test_a_close_just_after_a_change_logs_nothing(classic, name, caplog):
    with contextlib.closing(classic.consume(filled(classic, name, 0), 10)) as consumer:
        consumer.resize(1)
    assert "during closing" not in caplog.text


def test_a_queue_with_auto_delete_outlasts_each_change(classic, stranger, name):
    stranger.channel.queue_declare(name, durable=True, auto_delete=True)
    with contextlib.closing(classic.consume(filled(classic, name, 30), 1)) as consumer:
        for size in (8, 1, 16):
            consumer.resize(size)
            running, *surplus = take(consumer, size)
            consumer.release(surplus)
            consumer.ack([running])
        assert stranger.has_queue(name)


@pytest.mark.parametrize(
    ("arguments", "ordered", "resizes", "hands_back"),
    [
        ({}, False, True, True),
        (QUORUM | {"x-delivery-limit": 10}, False, True, True),
        (QUORUM, False, False, True),  # A policy that can't be seen may drop what comes back.
        (QUORUM, True, True, False),
        ({"x-single-active-consumer": True}, False, False, False),
        (QUORUM | {"x-delivery-limit": 3}, False, False, False),
    ],
)
def test_it_is_fixed_where_a_change_could_do_harm(classic, stranger, name, arguments, ordered, resizes, hands_back):
    stranger.queue(name, arguments)
    capabilities = classic.capabilities_for(filled(classic, name, 0, ordered))
    assert (capabilities.resizes, capabilities.hands_back) == (resizes, hands_back)


def test_a_policys_low_delivery_limit_fixes_it_too(server, stranger, name):
    stranger.queue(name, QUORUM)
    route = Route(source=name, dead_letter=f"{name}.dead", policy=ONCE)
    with contextlib.closing(RabbitMQAdapter(server.url, admin_url=admin_url(server))) as adapter:
        until(lambda: adapter.capabilities_for(route).resizes)
        manage(server, "PUT", f"policies/%2F/{name}", pattern=f"^{name}$", definition={"delivery-limit": 1})
        until(lambda: not adapter.capabilities_for(route).resizes)
    manage(server, "DELETE", f"policies/%2F/{name}")


def test_it_is_fixed_for_a_user_who_may_not_see_the_delivery_limit(server, stranger, name):
    stranger.queue(name, QUORUM | {"x-delivery-limit": 1})
    manage(server, "PUT", f"users/{name}", password="secret", tags="")
    manage(server, "PUT", f"permissions/%2F/{name}", configure=f"^{name}.dead", read=f"^{name}", write="")
    with contextlib.closing(RabbitMQAdapter(server.url, username=name, password="secret")) as adapter:
        capabilities = adapter.capabilities_for(Route(source=name, dead_letter=f"{name}.dead", policy=ONCE))
    manage(server, "DELETE", f"users/{name}")
    assert (capabilities.resizes, capabilities.hands_back) == (False, False)


def test_large_bodies_in_a_wide_window_go_back_without_filling_memory(classic, stranger, name, large):
    route, most_memory = large(40)
    with contextlib.closing(classic.consume(route, 4096)) as consumer:
        take(consumer, 1)
        until(lambda: stranger.depth(name) == 0)
        consumer.resize(1)
        until(lambda: consumer.keep_alive([]) or stranger.depth(name) == 38)
        consumer.resize(4096)
        take(consumer, 2)
    assert most_memory() < 24 * MIB


def test_what_an_ordered_consumer_must_read_ahead_stays_out_of_memory(classic, stranger, name, large, monkeypatch):
    monkeypatch.setattr(_turns, "_LOOK_INTERVAL", 0)
    monkeypatch.setattr(_window, "_READ_INTERVAL", 0)
    monkeypatch.setattr(_window, "_MOST_KEPT", 4 * MIB)
    monkeypatch.setattr(_window, "_MOST_READ_AHEAD", 50 * MIB)
    stranger.queue(name)
    route, most_memory = large(40, ordered=True)
    with contextlib.closing(classic.consume(route, 2001)) as consumer:
        until(lambda: consumer.keep_alive([]) or len(consumer._link.inbox) >= 25)
        for _ in range(10):
            consumer.keep_alive([])
        assert len(consumer._link.inbox) < 35
        assert most_memory() < 32 * MIB
        first = consumer.receive(100, 0)
        assert len(first) == 4
        taken = [(each.id, type(each.body), each.body) for each in (*first, *take(consumer, 36))]
    assert taken == [(str(n), bytes, bytes([n]) * 2 * MIB) for n in range(40)]


@pytest.mark.everywhere
def test_the_broker_does_not_hang_up_while_large_bodies_wait_behind_a_long_handler(classic, name, large):
    with contextlib.closing(classic.consume(large(60)[0], 100)) as consumer:
        for _ in range(9):  # RabbitMQ gives up on a write after 30 s.
            time.sleep(consumer.keep_alive_interval)
            consumer.keep_alive([])
        assert not any(delivery.redeliveries for delivery in take(consumer, 60))


def test_an_idle_worker_gets_what_is_behind_a_handler_that_turned_slow(broker_url, name):
    """On a quorum queue, those that an earlier pause of the machine had sent back would stay."""
    go_on, stuck, handled = threading.Event(), threading.Event(), []

    def first(message):
        if len(handled) >= 2000:
            stuck.set()
            go_on.wait(120)
        handled.append(message)

    with redeliver.connect(broker_url, queue_type="classic") as broker:
        broker.publish_many(name, [b"%d" % n for n in range(4000)])
        with broker.worker(name, first, policy=ONCE) as worker, contextlib.ExitStack() as stack:
            stack.callback(go_on.set)
            assert stuck.wait(60)
            with broker.worker(name, handled.append, policy=ONCE):
                until(lambda: len(handled) >= 3997)
                go_on.set()
                until(lambda: len(handled) >= 4000)
            assert worker.health().retried == 0
    assert sorted((int(each.body), each.attempt) for each in handled) == [(n, 1) for n in range(4000)]


def test_slow_handlers_make_no_suspects_where_one_return_would_look_like_a_crash(broker, name, tmp_path):
    handled = []

    def handle(message):
        handled.append(int(message.body))
        time.sleep(1 if len(handled) == 500 else 0.0002)

    broker.publish_many(name, [b"%d" % n for n in range(1000)])
    with (
        mock.patch.object(broker._adapter, "send_retries", wraps=broker._adapter.send_retries) as copies,
        broker.worker(name, handle, policy=ONCE, max_crashes=1, state_dir=tmp_path),
    ):
        until(lambda: len(handled) >= 1000)
    assert copies.call_count == 0
    assert handled == list(range(1000))
