"""The window that follows the work: it widens, narrows, keeps groups in order, and keeps large bodies out of memory."""

import contextlib
import itertools
import threading
import time
import tracemalloc

import pytest

import redeliver
from redeliver.adapter import Header, Outgoing, Route
from redeliver_activemq import ActiveMQAdapter, ActiveMQOptions, _classic_consumer, _consumer
from tests.activemq.servers import url_of
from tests.waiting import until

BOTH = pytest.mark.parametrize(
    "product", [pytest.param(n, marks=pytest.mark.broker(n)) for n in ("activemq", "artemis")]
)
MIB, SLOW = 2**20, 0.2


@pytest.fixture
def adapter(broker_url):
    with contextlib.closing(ActiveMQAdapter(broker_url)) as opened:
        yield opened


def filled(adapter, name, count, *, keys=0, size=0):
    route = Route(source=name, dead_letter=f"DLQ.{name}")
    adapter.declare(route)
    key_of = (lambda n: str(n % keys)) if keys else (lambda n: None)
    messages = [
        Outgoing((b"%d" % n).ljust(size), {Header.KEY: key_of(n)} if keys else {}, str(n), key_of(n))
        for n in range(count)
    ]
    assert not any(adapter.send(name, messages))
    return route


def take(consumer, count):
    taken = []
    until(lambda: taken.extend(consumer.receive(count - len(taken), 0.1)) or len(taken) == count, pause=0)
    return taken


def counted_more_than(foreign, name, deliveries):
    """On Classic only a selector can see the count."""
    selector = {"browser": "true", "selector": f"JMSXDeliveryCount > {deliveries}"}
    foreign.connection.subscribe(f"/queue/{name}", selector)
    frames = iter(lambda: foreign.connection.next_message(90), None)
    return len(list(itertools.takewhile(lambda frame: frame.get("browser") != "end", frames)))


@BOTH
def test_it_widens_while_messages_are_held_and_delivers_none_again(product, adapter, name):
    with contextlib.closing(adapter.consume(filled(adapter, name, 200), 1)) as consumer:
        taken = []
        for size in (1, 2, 8, 32, 128):
            assert consumer.resize(size)
            taken += take(consumer, size - len(taken))
        consumer.ack(taken)
        assert consumer.resize(100)
        assert not consumer.resize(1)
    assert sorted(int(each.body) for each in taken) == list(range(128))
    assert not any(each.redeliveries for each in taken)


@pytest.mark.broker("activemq")
def test_a_stop_counts_at_most_twice_against_what_a_widened_consumer_holds(adapter, foreign, name):
    with contextlib.closing(adapter.consume(filled(adapter, name, 100), 1)) as consumer:
        held = []
        for size in (2, 4, 8, 16, 32, 64, 128):
            consumer.resize(size)
            held += take(consumer, min(size, 90) - len(held))
        consumer.ack(held)
    assert counted_more_than(foreign, name, 1) == 10
    assert counted_more_than(foreign, name, 3) == 0


@pytest.mark.broker("activemq")
def test_a_lone_worker_keeps_the_order_while_it_widens_and_gives_back_again_and_again(
    adapter, foreign, name, monkeypatch
):
    monkeypatch.setattr(_classic_consumer, "_DRAIN_PATIENCE", 90)
    route, taken = filled(adapter, name, 100), []
    for _ in range(3):
        with contextlib.closing(adapter.consume(route, 1)) as consumer:
            for size in (4, 8, 16):
                consumer.resize(size)
                for _ in range(9):
                    taken += (last := take(consumer, 1))
                    consumer.ack(last)
            assert not consumer.resize(1)
    assert [int(each.body) for each in taken] == list(range(81))
    assert counted_more_than(foreign, name, 3) == 0


@pytest.mark.broker("activemq")
def test_what_another_gave_back_does_not_go_back_again_behind_the_rest(adapter, name):
    route = filled(adapter, name, 20)
    with contextlib.closing(adapter.consume(route, 16)) as consumer:
        assert consumer.resize(1)  # It may be a standby, whose first messages will be such.
        take(consumer, 16)
    with contextlib.closing(adapter.consume(route, 8)) as consumer:
        take(consumer, 1)
        assert consumer.resize(1)


@pytest.mark.broker("activemq")
def test_what_went_back_is_not_withheld_for_a_growth_that_must_wait_for_it(adapter, name, monkeypatch):
    """A batch would stay short, and wait for its time to pass."""
    monkeypatch.setattr(_classic_consumer, "_DRAIN_PATIENCE", 900)
    route = filled(adapter, name, 20)
    with contextlib.closing(adapter.consume(route, 16)) as consumer:
        take(consumer, 16)
    with contextlib.closing(adapter.consume(route, 5)) as consumer:
        consumer.resize(20)
        take(consumer, 1)
        assert [int(each.body) for each in take(consumer, 4)] == [1, 2, 3, 4]


@pytest.mark.broker("activemq-stock")
def test_retries_in_their_own_window_neither_widen_nor_narrow_it(adapter, name):
    route = filled(adapter, name, 0)
    assert not any(adapter.send(name, [Outgoing(b"x", {Header.DUE: 1}, str(n)) for n in range(5)]))
    with contextlib.closing(adapter.consume(route, 1)) as consumer:
        take(consumer, 5)
        assert consumer.resize(6)
        assert consumer.resize(1)


def widens_and_keeps_order(adapter, route):
    with contextlib.closing(adapter.consume(route, 1)) as consumer:
        taken = []
        for size in (4, 16):
            consumer.resize(size)
            for _ in range(30):
                taken += (last := take(consumer, 1))
                consumer.ack(last)
        taken += take(consumer, 3)
    assert [int(each.body) for each in taken] == list(range(63))


@BOTH
def test_one_group_does_not_stay_with_the_narrowest_window(product, adapter, name):
    widens_and_keeps_order(adapter, filled(adapter, name, 100, keys=1))


@pytest.mark.broker("activemq")
def test_with_groups_it_is_modest_until_held_messages_fill_it_and_a_stop_keeps_their_order(adapter, name):
    route = filled(adapter, name, 200, keys=100)
    with contextlib.closing(adapter.consume(route, 1)) as consumer:
        held = take(consumer, 1)
        assert consumer.resize(100)
        held += take(consumer, 32)
        assert consumer._prefetch() == 33
        until(lambda: consumer.keep_alive(held) or consumer._connection.messages)
        consumer.ack(held[:1])
        assert consumer.resize(1)
    with contextlib.closing(adapter.consume(route, 200)) as consumer:
        numbers = [int(each.body) for each in take(consumer, 199)]
    assert all(numbers.index(n) < numbers.index(n + 100) for n in range(1, 100))


@pytest.mark.broker("activemq")
def test_nor_does_an_exclusive_queue_on_classic(tuned, name):
    with contextlib.closing(ActiveMQAdapter(url_of(tuned))) as adapter:
        widens_and_keeps_order(adapter, filled(adapter, f"exclusive.{name}", 100))


def keep_order(url, name, keys):
    seen = []
    with contextlib.ExitStack() as stack:
        brokers = [stack.enter_context(redeliver.connect(url)) for _ in range(3)]
        filled(brokers[0]._adapter, name, 1000, keys=keys)
        for worker in [broker.worker(name, lambda message: seen.append(int(message.body))) for broker in brokers]:
            stack.enter_context(worker)
        until(lambda: len(seen) >= 1000, 90)
    for key in range(every := keys or 1):
        assert [n for n in seen if n % every == key] == list(range(key, 1000, every))


@BOTH
def test_groups_keep_their_order_among_workers_whose_windows_grow(product, broker_url, name):
    keep_order(broker_url, name, 7)


@pytest.mark.broker("activemq")
def test_so_does_an_exclusive_queue_on_classic(tuned, name):
    keep_order(url_of(tuned), f"exclusive.{name}", 0)


@pytest.mark.broker("activemq")
def test_an_idle_consumer_ends_its_narrower_subscriptions(adapter, name):
    with contextlib.closing(adapter.consume(filled(adapter, name, 1), 1)) as consumer:
        held = take(consumer, 1)
        consumer.resize(8)
        until(lambda: consumer.keep_alive(held) or consumer._prefetch() == 8)
        consumer.ack(held)
        for _ in range(2):
            consumer.keep_alive([])
        assert consumer._prefetch() == 7


@pytest.mark.broker("artemis")
@pytest.mark.parametrize(
    ("user", "settings", "resizes"),
    [
        ("admin", {}, True),
        ("admin", {"exclusive": True}, False),
        ("admin", {"max-consumers": 2}, False),
        ("admin", {"purge-on-no-consumers": True}, False),
        ("admin", {"group-rebalance": True}, False),
        ("admin", {"consumers-before-dispatch": 2}, False),
        ("plain", {}, False),
    ],
)
def test_it_is_fixed_on_an_artemis_queue_that_may_mind_its_consumers(secured_url, admin, name, settings, resizes):
    admin.queue(name, **settings)
    with contextlib.closing(ActiveMQAdapter(secured_url)) as adapter:
        assert adapter.capabilities_for(Route(source=name, dead_letter=f"DLQ.{name}")).resizes == resizes


@pytest.mark.broker("activemq")
@pytest.mark.parametrize("how", [{"ordered": True}, {"options": ActiveMQOptions(mode="broker")}])
def test_it_is_fixed_where_a_change_could_do_harm(adapter, name, how):
    assert not adapter.capabilities_for(Route(source=name, dead_letter=f"DLQ.{name}", **how)).resizes


@BOTH
def test_an_idle_worker_gets_what_is_behind_handlers_that_turned_slow(product, broker, name):
    """New messages must follow those that went back as the window grew. Otherwise Classic's would stay."""
    slow, handled = threading.Event(), []

    def first(message):
        if len(handled) >= 400:
            slow.set()
            time.sleep(SLOW)
        handled.append(message)

    filled(broker._adapter, name, 700)
    with broker.worker(name, first) as worker:
        assert slow.wait(90)
        until(lambda: worker.health().handled >= 401)
        with broker.worker(name, handled.append):
            until(lambda: len(handled) >= 700, 90)
            assert worker.health().handled < 450
    assert sorted((int(each.body), each.attempt) for each in handled) == [(n, 1) for n in range(700)]


@pytest.mark.broker("activemq")
def test_large_bodies_in_a_wide_window_stay_in_the_broker(adapter, name, monkeypatch):
    monkeypatch.setattr(_consumer, "_MOST_READ_AHEAD", 3 * MIB)
    monkeypatch.setattr(_consumer, "_MOST_TAKEN", 2 * MIB)
    route = filled(adapter, name, 0)
    with contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        with contextlib.closing(adapter.consume(route, 1000)) as consumer:
            filled(adapter, name, 30, size=MIB // 2)  # Only now: all that comes before a receipt has to be read.
            tracemalloc.start()
            until(lambda: consumer.keep_alive([]) or len(consumer._connection.messages) >= 6)
            for _ in range(10):
                consumer.keep_alive([])
                time.sleep(0.02)
            assert len(consumer.receive(100, 0)) == 4
        assert tracemalloc.get_traced_memory()[1] < 10 * MIB
