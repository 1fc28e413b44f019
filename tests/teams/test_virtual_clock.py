"""A production app under the virtual clock."""

import asyncio
import contextlib
import contextvars
import inspect
import io
import itertools
import pdb
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import redeliver
from redeliver._worker.running import hangs
from redeliver_kombu.rabbitmq import RabbitMQOptions

ONCE = redeliver.RedeliveryPolicy(max_attempts=1)


@pytest.fixture
def broker(broker):
    broker.publish("q", "")
    return broker


def errors(broker):
    return [letter.error_type for letter in broker.dead_letters("q")]


def test_a_handler_with_a_timeout_runs_on_the_tests_thread(clock, broker):
    threads, before = [], signal.getsignal(signal.SIGURG)
    clock.run(broker.worker("q", lambda _: threads.append(threading.current_thread()), timeout=30))
    assert (threads, signal.getsignal(signal.SIGURG)) == ([threading.current_thread()], before)


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_a_blocked_handler_does_not_take_its_whole_timeout(clock, broker, monkeypatch, on_main_thread):
    monkeypatch.setattr(hangs, "_LOOKS_HUNG", 0.1)
    never = threading.Event()

    def stuck_here(message):
        while not never.is_set():
            with contextlib.suppress(Exception):
                never.wait()

    worker = broker.worker("q", stuck_here, timeout="1h", policy=ONCE)
    with ThreadPoolExecutor(1) as pool:
        clock.run(worker) if on_main_thread else pool.submit(clock.run, worker).result()
    never.set()
    (letter,) = broker.dead_letters("q")
    assert (letter.error_type, "stuck_here" in letter.traceback) == ("redeliver.HandlerTimeout", True)
    assert clock.elapsed == 3600


def test_a_busy_handler_times_out(clock, broker):
    clock.run(broker.worker("q", lambda _: any(each < 0 for each in itertools.count()), timeout=0.1, policy=ONCE))
    assert errors(broker) == ["redeliver.HandlerTimeout"]


def test_a_slow_handler_that_moves_on_is_not_hung():
    frame = inspect.currentframe()
    watch = hangs.Watch(30)
    assert not any(watch.is_hung([(frame, look // 30)]) for look in range(500))
    assert any(watch.is_hung([(frame, look // 30)]) for look in range(101))


def test_a_debugger_may_hold_a_handler(clock, broker):
    class Person(io.StringIO):
        def readline(self):
            time.sleep(1)
            return "continue\n"

    def handle(message):
        pdb.Pdb(stdin=Person(), stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()
        return None

    clock.run(broker.worker("q", handle, timeout=0.5, policy=ONCE))
    assert errors(broker) == []


def test_options_for_the_real_broker_are_ignored_only_under_the_clock(clock, broker):
    handled = []
    clock.run(broker.worker("q", handled.append, options=RabbitMQOptions()))
    assert len(handled) == 1
    with redeliver.connect("memory://") as other, pytest.raises(redeliver.ConfigurationError, match="no options"):
        other.worker("q", print, options=RabbitMQOptions())


def test_a_new_worker_for_an_app_takes_the_place_of_the_last(clock, broker):
    app, handled = redeliver.App(), []
    app.listen("q", ordered=True)(handled.append)
    clock.run(broker.workers(app))
    broker.publish("q", "")
    clock.run(broker.workers(app))
    assert len(handled) == 2


@pytest.mark.parametrize("awaited", [False, True])
def test_each_run_has_its_own_lifespans_loop_and_variables(clock, broker, awaited):
    client, made, seen = contextvars.ContextVar("client"), [], []

    @contextlib.asynccontextmanager
    async def lifespan():
        made.append((asyncio.get_running_loop(), object()))
        client.set(made[-1][1])
        yield

    async def look(given):
        seen.append((asyncio.get_running_loop(), client.get()))

    app = redeliver.App(lifespan=lifespan, on_dead_letter=look, policy=ONCE)

    @app.listen("q")
    async def handle(message):
        await look(message)
        raise KeyError

    worker = broker.workers(app)
    for _ in range(2):
        asyncio.run(clock.arun(worker)) if awaited else clock.run(worker)
        broker.publish("q", "")
    assert seen == [made[0], made[0], made[1], made[1]]
