"""Workers under what RabbitMQ does to them: counted returns, a fixed window, alarms and full queues."""

import contextlib
import os
import threading

import psutil
import pytest

import redeliver
from redeliver import Message, PublishError, RedeliveryPolicy
from redeliver_kombu.rabbitmq import RabbitMQOptions
from tests.rabbitmq.support import Recorder, control, has_alarm
from tests.waiting import until

pytestmark = pytest.mark.broker("rabbitmq")

IN_AN_HOUR = RedeliveryPolicy(delays=["1h"])


@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_a_message_that_many_stops_give_back_is_not_taken_for_a_crash(server, name, tmp_path, queue_type):
    handled, count = [], 40

    def start(turn):
        def handle(message):
            started.set()
            assert finish.wait(60)
            handled.append(int(message.body))

        started, finish = threading.Event(), threading.Event()
        worker = stack.enter_context(broker.worker(name, handle, max_crashes=1, prefetch=count, state_dir=tmp_path))
        return worker, started, finish

    with redeliver.connect(server.url, queue_type=queue_type) as broker, contextlib.ExitStack() as stack:
        broker.publish_many(name, [b"%d" % n for n in range(count)])
        worker, started, finish = start(0)
        for turn in range(1, 9):
            assert started.wait(60)
            successor = start(turn)
            threading.Timer(0.1, finish.set).start()
            worker.stop()
            worker, started, finish = successor
        finish.set()
        until(lambda: len(handled) >= count or worker.health().dead_lettered)
        assert list(broker.dead_letters(name)) == []
    assert sorted(handled) == list(range(count))


@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_other_keys_pass_a_thousand_messages_of_a_blocked_key(server, name, queue_type):
    handled = []

    def handle(message):
        if message.key == "blocked":
            raise RuntimeError("not yet")
        handled.append(message.key)

    others = [f"key-{n}" for n in range(100)]
    with (
        redeliver.connect(server.url, queue_type=queue_type) as broker,
        broker.worker(name, handle, policy=IN_AN_HOUR, ordered=True, prefetch=10),
    ):
        broker.publish_many(name, [Message(b"x", key=key) for key in ["blocked"] * 1001 + others])
        until(lambda: len(handled) >= len(others))
    assert handled == others


def test_a_memory_alarm_holds_up_no_ack_or_receive(server, broker, stranger, name):
    count, handled = 3000, set()

    def handle(message):
        if int(message.body) % 10 == 0 and message.attempt == 1:
            raise RuntimeError("not yet")
        handled.add(int(message.body))

    policy, events = RedeliveryPolicy(delays=[0.05]), []
    broker.declare(name, policy=policy)
    broker.publish_many(name, [b"%d" % n for n in range(count)])
    with (
        redeliver.connect(server.url, confirm_timeout=600) as patient,
        contextlib.ExitStack() as stack,
    ):
        control(server, "set_vm_memory_high_watermark", "0")
        try:
            until(lambda: has_alarm(server))
            worker = stack.enter_context(
                patient.worker(
                    name, handle, policy=policy, prefetch=50, on_event=lambda event: events.append(event.kind)
                )
            )
            until(lambda: worker.health().handled >= count * 0.9, what=worker.health)
            assert (worker.health().retried, stranger.depth(name)) == (0, 0)
        finally:
            control(server, "set_vm_memory_high_watermark", "0.6")
        until(lambda: len(handled) == count, what=worker.health)
    assert "disconnected" not in events


@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_a_queue_that_is_kept_too_full_for_its_own_retries_drains(server, name, queue_type):
    options = RabbitMQOptions(queue_arguments={"x-max-length": 50, "x-overflow": "reject-publish"})
    seen, sent = Recorder(failures=1), []

    def keep_full():
        with contextlib.suppress(PublishError):
            while len(sent) < 300:
                sent.append(broker.publish(name, b"x"))
        return len(sent) == 300

    policy = RedeliveryPolicy(delays=["0s"])
    with redeliver.connect(server.url, queue_type=queue_type) as broker:
        broker.declare(name, policy=policy, options=options)
        assert not keep_full()
        with broker.worker(name, seen, policy=policy, options=options, prefetch=10) as worker:
            until(keep_full, pause=0.001, what=worker.health)
            until(lambda: {m.id for m in list(seen.messages) if m.attempt == 2} >= set(sent), what=worker.health)
        assert list(broker.dead_letters(name)) == []


def test_fifty_idle_sources_take_few_threads_and_descriptors(server, name):
    app, process = redeliver.App(policy=RedeliveryPolicy(max_attempts=1)), psutil.Process(os.getpid())
    for number in range(50):
        app.listen(f"{name}-{number}")(Recorder())
    threads, descriptors = process.num_threads(), process.num_fds()
    with redeliver.connect(server.url, queue_type="classic") as broker, broker.workers(app) as workers:
        until(lambda: workers.health().ready)
        until(lambda: process.num_threads() - threads <= 100, what=process.num_threads)
        assert process.num_fds() - descriptors <= 300
