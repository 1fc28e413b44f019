"""The default window: its size on a model of a broker and lanes, and what a worker does with it."""

import heapq
import os
import threading
from collections import Counter, deque
from operator import attrgetter
from types import SimpleNamespace

import attrs
import pytest

import redeliver
from redeliver._memory import MemoryAdapter
from redeliver._worker.crashes import journal
from redeliver._worker.intake import Intake
from redeliver._worker.scheduling.window import MOST_BYTES, Window
from redeliver._worker.settings import WorkerSettings
from redeliver.adapter import Consumer
from tests.core.helpers import Recorder, connect_with, raising, until


def simulate(phases, *, trip, lanes=1, confirm=0.0):
    """A broker that pushes up to the window. Gives each phase's share of the ideal rate, and its last window.

    With `confirm`, every handler fails, and its message stays in hand for that long.
    """
    inventory = SimpleNamespace(counted=0, counted_bytes=0, copying=0, prefetch=0)
    window, now, results = Window(inventory, lanes, 0.0), 0.0, []
    coming, running, copying = deque(), [], deque()
    for seconds, handler, size in phases:
        began, done = now, 0
        while now < began + seconds:
            coming.extend([now + trip] * (inventory.prefetch - inventory.counted - len(coming)))
            now = max(min(now + 1, window.deadline, *(times[0] for times in (running, coming, copying) if times)), now)
            while running and running[0] <= now:
                copying.append(heapq.heappop(running) + confirm)
            while copying and copying[0] <= now:
                copying.popleft()
                inventory.counted, done = inventory.counted - 1, done + 1
            arrivals, inventory.copying = 0, len(copying)
            while coming and coming[0] <= now:
                coming.popleft()
                arrivals += 1
            inventory.counted_bytes = size * (inventory.counted + arrivals)
            window.look(now)
            inventory.counted += arrivals
            if arrivals:
                window.arrived(arrivals, now)
            while len(running) < min(lanes, inventory.counted - inventory.copying):
                heapq.heappush(running, now + handler)
            window.look(now)
        results.append((done * handler / lanes / (now - began), inventory.prefetch))
    return results


@pytest.mark.parametrize(
    ("handler", "trip", "lanes"),
    [(0.0001, 0.004, 1), (0.001, 0.03, 1), (0.001, 0.3, 1), (0.01, 0.05, 20), (0.05, 0.2, 1), (0.5, 0.004, 4)],
)
def test_it_grows_until_the_lanes_are_busy_and_holds_little_more(handler, trip, lanes):
    _, (share, size) = simulate([(3, handler, 100), (5, handler, 100)], trip=trip, lanes=lanes)
    assert share > 0.7
    assert (size - lanes) * handler / lanes <= max(4 * trip, 0.15)


@pytest.mark.parametrize(("handler", "confirm"), [(0.0001, 0.04), (0.002, 0.08)])
def test_it_grows_for_messages_that_wait_for_their_copies(handler, confirm):
    _, (share, size) = simulate([(2, handler, 100), (2, handler, 100)], trip=0.001, confirm=confirm)
    assert share > 0.7
    assert size * handler <= 4 * confirm


def test_it_shrinks_when_handlers_turn_slow_and_grows_again():
    phases = [(1, 0.0002, 100), (1, 0.5, 100), (1, 0.0002, 100)]
    fast, slow, again = (size for _, size in simulate(phases, trip=0.004))
    assert (fast > 100, slow, again > 100) == (True, 1, True)


def test_it_is_bounded_in_bytes():
    small, large = (size for _, size in simulate([(1, 0.0002, 100), (0.01, 0.0002, 10 * 2**20)], trip=0.004))
    assert (small > 100, large) == (True, MOST_BYTES // (10 * 2**20))


class Watched(MemoryAdapter):
    """Counts deliveries as a quorum queue does."""

    capabilities = attrs.evolve(MemoryAdapter.capabilities, counts_deliveries=True)

    def __init__(self, url, **settings):
        super().__init__(url, **settings)
        self.opened, self.sizes, self.deliveries = [], [], Counter()

    def consume(self, route, prefetch):
        consumer = super().consume(route, prefetch)
        self.opened.append(prefetch)
        take = consumer.receive

        def receive(limit, timeout):
            deliveries = take(self.limit(limit, prefetch, consumer), timeout)
            for delivery in deliveries:
                delivery.redeliveries = self.deliveries[delivery.receipt]
                self.deliveries[delivery.receipt] += 1
            return deliveries

        consumer.receive = receive
        consumer.resize = lambda size: self.sizes.append(size) or self.fits(size, prefetch)
        return consumer

    def limit(self, limit, prefetch, consumer):
        return limit

    def fits(self, size, prefetch):
        return True


class Rigid(Watched):
    """Its consumer keeps the size that it was opened with."""

    capabilities = attrs.evolve(Watched.capabilities, hands_back=False)

    def limit(self, limit, prefetch, consumer):
        return min(limit, prefetch - len(consumer.held))

    def fits(self, size, prefetch):
        return prefetch / 4 < size < prefetch * 4


class Shop:
    """Quick, but for the body "slow"."""

    def __init__(self):
        self.calls, self.at_work, self.finish = [], threading.Event(), threading.Event()

    def __call__(self, message):
        self.calls.append(message)
        if message.body == b"slow":
            self.at_work.set()
            self.finish.wait()


def test_it_starts_with_one_for_each_lane(live):
    shop = Shop()
    live.publish_many("q", ["slow"] * 32)
    with live.worker("q", shop, concurrency=2), live.worker("q", shop, concurrency=3):
        until(lambda: len(shop.calls) == 5)
        ready = live.stats("q").ready
        shop.finish.set()
    assert ready == 27


def warmed_up(broker, shop, **settings):
    """A worker that is inside a slow handler, and has more in hand."""
    worker = broker.worker("q", lambda message: shop(message) if is_the_time() else None, **settings)

    def is_the_time():
        return worker.health().held > 8

    broker.publish_many("q", ["slow"] * 3000)
    return worker


def test_surplus_goes_to_an_idle_worker_with_no_attempt_used_and_no_suspect_made(caplog):
    shop, others = Shop(), []
    with connect_with(Watched) as broker, warmed_up(broker, shop) as first:
        try:
            until(shop.at_work.is_set)
            with broker.worker("q", others.append):
                until(lambda: first.health().held == 1 and len(others) + first.health().handled == 2999)
        finally:
            shop.finish.set()
        assert max(broker._adapter.deliveries.values()) == 2
    assert {message.attempt for message in others} == {1}
    assert "crash" not in caplog.text


@pytest.mark.parametrize("settings", [{"prefetch": 32}, {"ordered": True}, {"max_crashes": 1}], ids=str)
def test_nothing_goes_back_where_that_would_do_harm(clock, settings):
    def handler(message):
        if worker.health().held > 8:
            clock.advance(1)

    with connect_with(Watched, clock) as broker:
        broker.publish_many("q", [""] * 200)
        clock.run(worker := broker.worker("q", handler, **settings))
        assert (worker.health().handled, clock.elapsed > 10) == (200, True)
        assert set(broker._adapter.deliveries.values()) == {1}
        assert not ("prefetch" in settings and broker._adapter.sizes)


def test_no_message_goes_back_twice_where_the_broker_counts(clock):
    def handler(message):
        if int(message.body) % 50 == 49:
            clock.advance(1)

    with connect_with(Watched, clock) as broker:
        broker.publish_many("q", map(str, range(1000)))
        clock.run(worker := broker.worker("q", handler))
        assert worker.health().handled == 1000
        assert max(broker._adapter.deliveries.values()) <= 2


def test_an_adapter_that_cannot_follow_keeps_the_fixed_default(clock):
    class Old(Watched):
        capabilities = attrs.evolve(Watched.capabilities, resizes=False)

    with connect_with(Old, clock) as broker:
        broker.publish_many("q", [""] * 200)
        clock.run(broker.worker("q", lambda message: None))
        assert (broker._adapter.opened, broker._adapter.sizes) == ([32], [])


@pytest.mark.parametrize("base", [Consumer, object])
@pytest.mark.parametrize("slots", [False, True])
def test_the_window_changes_behind_a_wrapper_that_does_not_pass_on_resize(clock, base, slots):
    @attrs.define(slots=slots, eq=False)
    class Wrapper(base):
        inner: Consumer
        keep_alive_interval = 60
        wake = keep_alive = reject = staticmethod(lambda *held: False)
        receive, ack, release, close = (
            property(attrgetter(f"inner.{name}")) for name in ("receive", "ack", "release", "close")
        )

    class Pushing(Watched):
        def consume(self, route, prefetch):
            return Wrapper(super().consume(route, prefetch))

        def limit(self, limit, prefetch, consumer):
            return min(limit, [prefetch, *self.sizes][-1] - len(consumer.held))

    with connect_with(Pushing, clock) as broker:
        broker.publish_many("q", ["bad", "good"])
        handler = Recorder(clock, lambda message: message.body == b"bad" and redeliver.Reject("no"))
        clock.run(worker := broker.worker("q", handler, on_dead_letter=raising(OSError())), seconds=2)
        assert (worker.health().handled, broker._adapter.opened) == (1, [1])


def test_messages_that_wait_in_the_worker_do_not_use_up_the_brokers_window(clock):
    with connect_with(Watched, clock) as broker:
        broker.publish_many("q", [""] * 50)
        worker = broker.worker("q", raising(redeliver.Reject("no")), on_dead_letter=raising(OSError()))
        clock.run(worker, seconds=2)
        assert broker._adapter.sizes[-1] == worker.health().held + 1 == 51


def test_a_rigid_consumer_is_opened_again_to_grow_and_to_shrink_and_no_handler_runs_twice():
    calls, events = Counter(), []

    def handler(message):
        calls[message.id] += 1
        if max(opened) > 8 and 1 not in opened[1:]:
            until(lambda: worker._run.pumps[0]._intake.too_deep)

    with connect_with(Rigid) as broker:
        opened = broker._adapter.opened
        broker.publish_many("q", [""] * 3000)
        with (worker := broker.worker("q", handler, on_event=lambda event: events.append(event.kind))):
            until(lambda: max(opened) > 8 and 1 in opened[1:])
    assert set(calls.values()) == {1}
    assert events.count("connected") == 1


def test_it_starts_small_again_after_a_lost_connection(clock):
    class Dropping(Watched):
        def limit(self, limit, prefetch, consumer):
            if limit > 8 and len(self.opened) == 1:
                raise redeliver.BrokerUnavailable("lost")
            return limit

    with connect_with(Dropping, clock) as broker:
        broker.publish_many("q", [""] * 200)
        clock.run(worker := broker.worker("q", lambda message: None))
        assert (worker.health().handled, broker._adapter.opened) == (200, [1, 1])


def test_a_long_handler_does_not_keep_the_other_lanes_waiting_for_a_new_consumer(monkeypatch):
    monkeypatch.setattr("redeliver._worker.intake._WIND_DOWN", 0.05)
    shop = Shop()
    with connect_with(Rigid) as broker:
        broker.publish_many("q", ["slow", *[""] * 500])
        with broker.worker("q", shop, concurrency=2) as worker:
            try:
                until(lambda: worker.health().handled == 500)
            finally:
                shop.finish.set()
        assert len(shop.calls) == 501


def test_an_open_breaker_does_not_keep_the_worker_turning(broker, clock):
    broker.publish_many("q", [""] * 50)
    worker = broker.worker("q", raising(OSError()), concurrency=4, breaker=redeliver.Breaker(window=4, cooldown=60))
    clock.run(worker, seconds=30)
    assert worker.health().paused and worker._run.pumps[0]._intake.deadline > clock.monotonic()


@pytest.mark.parametrize("waiting", [0, 100])
def test_waiting_for_a_new_consumer_does_not_keep_the_worker_turning(waiting):
    settings = WorkerSettings(source="q")
    config = SimpleNamespace(settings=settings, route=SimpleNamespace(ordered=False), adapter=Rigid)
    inventory = SimpleNamespace(held=[], counted=0, counted_bytes=0, copying=0, prefetch=0)
    intake = Intake(config, inventory, None)
    intake.opening(Rigid.capabilities, 0.0)
    inventory.prefetch = 64
    intake.opening(Rigid.capabilities, 0.0)
    inventory.prefetch = inventory.counted = 2
    inventory.held = [None] * (2 + waiting)
    for now in [0.0, 0.6, 1.2, 1.8]:
        if not waiting:
            intake._window._offered += 3  # Handlers of 0.2 s.
        intake.follow(SimpleNamespace(resize=lambda size: False), now, running=1, tripped=False, may_reopen=True)
        assert intake.deadline > now
    assert intake.outgrown if waiting else intake.too_deep


def too_wide():
    """An intake that wants one message, from a consumer that was opened for 64."""
    config = SimpleNamespace(settings=WorkerSettings(source="q"), route=SimpleNamespace(ordered=False), adapter=Rigid)
    inventory = SimpleNamespace(held=[], counted=0, counted_bytes=0, copying=0, prefetch=0)
    intake = Intake(config, inventory, None)
    intake.opening(Rigid.capabilities, 0.0)
    inventory.prefetch = 64
    intake.opening(Rigid.capabilities, 0.0)

    def look(now, held, fits=False):
        inventory.held, inventory.counted = [None] * held, held
        intake.follow(SimpleNamespace(resize=lambda size: fits), now, running=held, tripped=False, may_reopen=True)
        return intake.too_deep

    look(1, held=0, fits=True)
    return look


def test_a_consumer_that_had_to_stay_is_asked_again_though_the_size_is_the_same():
    """On Classic it stays too wide for as long as its messages are those that went back once."""
    look = too_wide()
    assert any(look(now, held=1) for now in (2, 3, 4))


@pytest.mark.parametrize(("gap", "goes"), [(0.001, True), (0.1, False)], ids=["a backlog", "a trickle"])
def test_the_moment_between_two_handlers_does_not_hide_a_consumers_surplus(gap, goes):
    look = too_wide()
    turns = [(2 + 0.3 * n + late, held) for n in range(5) for late, held in [(0, 0), (gap, 0), (gap, 1)]]
    assert any(look(now, held) for now, held in turns) == goes


@pytest.mark.parametrize("has_a_suspect", [False, True])
def test_a_busy_worker_does_not_try_its_siblings_locks_at_each_receive(
    broker, clock, tmp_path, monkeypatch, has_a_suspect
):
    siblings = [broker.worker("q", print, state_dir=tmp_path) for _ in range(4)]
    clock.run(*siblings)
    if has_a_suspect:  # It was handled on another machine, so its file stays for a week.
        (next(tmp_path.rglob("*.running")).parent / "gone.suspect").write_bytes(b"c")
    tries, try_lock = [], journal._try_lock
    monkeypatch.setattr(journal, "_try_lock", lambda descriptor: tries.append(1) or try_lock(descriptor))
    worker = broker.worker("q", lambda message: None, state_dir=tmp_path, prefetch=1)
    broker.publish_many("q", [""] * 200)
    clock.run(worker)
    assert worker.health().handled == 200
    assert len(tries) < 20


@pytest.mark.parametrize("news", ["a moment passes", "a sibling has seen it", "it was a suspect already"])
def test_a_busy_worker_knows_of_a_crash_though_the_broker_shows_no_redelivery(broker, clock, tmp_path, news):
    calls, crashes = [], 1 if news != "it was a suspect already" else 2
    worker = broker.worker("q", lambda message: calls.append(message.id), state_dir=tmp_path, max_crashes=crashes)
    clock.run(worker)
    folder = next(tmp_path.rglob("*.running")).parent
    suspect = folder / journal._suspect_name(b"poison")
    if crashes == 2:
        suspect.write_bytes(b"a")
    with (folder / "1-dead.running").open("wb") as sibling:
        journal._try_lock(sibling.fileno())
        sibling.write(journal._SLOT.pack(b"poison"))
        os.utime(folder, (1, 1))  # The file system's clock is coarse.
        broker.publish("q", "", id="healthy")
        clock.run(worker, seconds=1)
        broker.publish("q", "", id="healthy")
        clock.run(worker, seconds=0)
    if news == "a moment passes":
        clock.advance(0.005)
    elif news == "a sibling has seen it":
        (folder / "1-dead.running").unlink()
        suspect.write_bytes(b"a")
    broker.publish("q", "", id="poison")
    clock.run(worker, seconds=0)
    assert calls == ["healthy"] * 2


def test_the_pause_between_two_bursts_is_not_taken_for_a_round_trip(broker, clock):
    def handler(message):
        clock.advance(0.01)
        held.append(worker.health().held)

    held, worker = [], broker.worker("q", handler)
    for _ in range(5):
        broker.publish_many("q", [""] * 200)
        clock.run(worker)
        clock.advance(0.4)
    assert len(held) == 1000 and max(held) < 16


def test_the_gaps_in_a_trickle_do_not_deepen_the_window_for_the_next_burst(broker, clock):
    """A lost connection repeats what the window holds."""

    def handler(message):
        clock.advance(0.01)
        held.append(worker.health().held)

    held, worker = [], broker.worker("q", handler)
    for _ in range(40):
        broker.publish("q", "")
        clock.run(worker, seconds=0.1)
    broker.publish_many("q", [""] * 300)
    clock.run(worker)
    assert len(held) == 340 and max(held) < 16


@pytest.mark.parametrize("later", [b"", bytes(3 * 2**20)], ids=["small bodies", "large bodies"])
def test_where_a_return_would_look_like_a_crash_the_consumer_only_grows_and_only_a_little(clock, later):
    def handler(message):
        held.append(worker.health().held)
        if len(held) == 250:
            clock.advance(2)

    held = []
    with connect_with(Watched, clock) as broker:
        broker.publish_many("q", [b""] * 300 + [later] * 30)
        clock.run(worker := broker.worker("q", handler, max_crashes=1))
        assert (held[0], max(held)) == (1, 32)
        assert broker._adapter.sizes == sorted(broker._adapter.sizes)


def test_where_a_return_would_look_like_a_crash_the_consumer_does_not_narrow_when_waiting_messages_leave(clock):
    def hook(letter):
        if clock.elapsed < 5:
            raise OSError

    with connect_with(Watched, clock) as broker:
        broker.publish_many("q", [""] * 120)
        worker = broker.worker("q", raising(redeliver.Reject("no")), max_crashes=1, on_dead_letter=hook)
        clock.run(worker, seconds=120)
        assert (worker.health().dead_lettered, max(broker._adapter.sizes)) == (120, 32)
        assert broker._adapter.sizes == sorted(broker._adapter.sizes)
