"""Concurrent calls of publish and apublish share calls of Adapter.send."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import redeliver
from redeliver import BrokerUnavailable, ConfigurationError, PublishError, PublishUnknown
from redeliver.adapter import Adapter, Header, register
from redeliver.testing import VirtualClock
from tests.waiting import until


class Gated(Adapter):
    """Sends wait at a gate. A body says what becomes of its message."""

    declare = consume = None

    def __init__(self):
        self.gate = threading.Event()
        self.calls, self.stored, self.threads = [], [], set()
        self.stalls = lambda destination, bodies: True

    def send(self, destination, messages):
        bodies = [message.body for message in messages]
        self.calls.append(bodies)
        self.threads.add(threading.current_thread())
        if self.stalls(destination, bodies):
            assert self.gate.wait(120)
        if b"raises" in bodies:
            raise ValueError("can't encode it")
        if destination == "down":
            raise BrokerUnavailable("down")
        self.stored += [message for message in messages if message.body != b"refused"]
        return [] if destination == "mute" else [PublishError("no") if body == b"refused" else None for body in bodies]

    def close(self):
        self.stored_at_close = len(self.stored)


@pytest.fixture
def adapter():
    return Gated()


@pytest.fixture
def broker(adapter):
    register("gated", lambda url: adapter)
    with redeliver.connect("gated://") as broker:
        yield broker
        adapter.gate.set()


async def start(broker, destination, bodies):
    tasks = [asyncio.create_task(broker.apublish(destination, body, id=str(n))) for n, body in enumerate(bodies)]
    await asyncio.sleep(0)
    return tasks


def publish_together(broker, adapter, destination, bodies):
    async def main():
        tasks = await start(broker, destination, bodies)
        adapter.gate.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(main())


def test_tasks_share_sends_and_hold_no_thread(broker, adapter):
    assert publish_together(broker, adapter, "q", [b""] * 1000) == [str(n) for n in range(1000)]
    assert sorted(int(message.id) for message in adapter.stored) == list(range(1000))
    assert len(adapter.calls) <= 30
    assert len(adapter.threads) <= 9


def test_a_lone_publish_stays_on_its_thread_and_many_share_sends(broker, adapter):
    adapter.stalls = lambda destination, bodies: bodies != [b"lone"]
    broker.publish("q", b"lone")
    assert adapter.threads == {threading.current_thread()}
    with ThreadPoolExecutor(100) as threads:
        calls = [threads.submit(broker.publish, "q", b"refused" if n == 70 else b"", id=str(n)) for n in range(100)]
        until(lambda: all(call.running() for call in calls) and len(adapter.calls) > 5)
        adapter.gate.set()
    assert isinstance(calls.pop(70).exception(), PublishError)
    assert [call.result() for call in calls] == [str(n) for n in range(100) if n != 70]
    assert len(adapter.calls) < 50


def test_a_bad_message_fails_only_its_caller(broker, adapter):
    results = publish_together(broker, adapter, "q", [b""] * 150 + [b"raises", b"refused"] + [b""] * 48)
    assert {n: type(result) for n, result in enumerate(results) if result != str(n)} == {
        150: ValueError,
        151: PublishError,
    }
    assert len(adapter.stored) == 198


@pytest.mark.parametrize(("destination", "kind"), [("down", BrokerUnavailable), ("mute", PublishUnknown)])
def test_a_failure_of_the_whole_send_is_each_callers_own_and_is_not_repeated(broker, adapter, destination, kind):
    errors = publish_together(broker, adapter, destination, [b""] * 200)
    assert {type(error) for error in errors} == {kind}
    assert len(set(map(id, errors))) == sum(map(len, adapter.calls)) == 200


def test_a_large_message_travels_alone(broker, adapter):
    publish_together(broker, adapter, "q", [b"", b"", bytes(2**20)] * 20)
    assert [len(call) for call in adapter.calls if any(call)] == [1] * 20


def test_stalled_destinations_and_messages_hold_up_no_others(broker, adapter):
    adapter.stalls = lambda destination, bodies: destination != "q" or b"slow" in bodies

    async def main():
        stalled = []
        for number in range(5):
            stalled += await start(broker, "q", [b"slow"])
            await asyncio.to_thread(until, lambda: len(adapter.calls) > number)  # noqa: B023
        await asyncio.wait_for(broker.apublish("q", b"passes"), 60)
        adapter.stalls = lambda destination, bodies: destination != "other"
        for number in range(10):
            stalled += await start(broker, f"stalled-{number}", [b""] * 500)
        await asyncio.to_thread(until, lambda: len(adapter.calls) > 32)
        await asyncio.wait_for(broker.apublish("other", b"passes"), 60)
        assert not any(task.done() for task in stalled)
        adapter.gate.set()
        await asyncio.gather(*stalled)

    asyncio.run(main())


def test_a_cancelled_call_harms_no_other_and_is_left_out_if_it_still_waits(broker, adapter):
    async def main():
        tasks = await start(broker, "q", [bytes(2**18)] * 20)
        await asyncio.to_thread(until, lambda: adapter.calls)
        for task in (tasks[0], tasks[-1]):
            task.cancel()
        await asyncio.sleep(0)
        adapter.gate.set()
        await asyncio.gather(*tasks[1:-1])

    asyncio.run(main())
    broker.close()
    assert sorted(int(message.id) for message in adapter.stored) == list(range(19))


def test_close_finishes_what_was_handed_in(broker, adapter):
    async def main():
        tasks = await start(broker, "q", [b""] * 300)
        threading.Timer(0.05, adapter.gate.set).start()
        broker.close()
        await asyncio.gather(*tasks)
        with pytest.raises(ConfigurationError, match="closed"):
            await broker.apublish("q", b"")

    asyncio.run(main())
    assert adapter.stored_at_close == 300
    assert not any(thread.is_alive() for thread in adapter.threads)


def test_a_loop_that_ends_first_harms_no_other(broker, adapter):
    asyncio.run(start(broker, "q", [b""] * 10))
    assert publish_together(broker, adapter, "q", [b""]) == ["0"]


def test_each_message_carries_its_callers_trace(broker, adapter):
    from opentelemetry import trace

    async def publish(number):
        parent = trace.SpanContext(number, number, is_remote=True, trace_flags=trace.TraceFlags(1))
        with trace.use_span(trace.NonRecordingSpan(parent)):
            await broker.apublish("q", b"", id=str(number))

    async def main():
        calls = asyncio.gather(*map(publish, range(1, 101)))
        await asyncio.sleep(0)
        adapter.gate.set()
        await calls

    asyncio.run(main())
    traces = {int(one.headers[Header.ID]): int(one.headers["traceparent"].split("-")[1], 16) for one in adapter.stored}
    assert traces == {number: number for number in range(1, 101)}


def test_a_delay_under_the_virtual_clock():
    clock, seen = VirtualClock(), []
    with redeliver.connect("memory://", clock=clock) as broker:

        async def forward(message):
            await asyncio.gather(*(broker.apublish("next", b"", delay=delay) for delay in (None, "1h")))

        broker.publish("first", b"", delay="1m")
        clock.run(broker.worker("first", forward), broker.worker("next", lambda _: seen.append(round(clock.elapsed))))
    assert seen == [60, 3660]
