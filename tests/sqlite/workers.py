"""Whole workers on a broker that counts deliveries and has a prefetch. The Redis and SQS tests use these too."""

import contextlib
import threading

import psutil

import redeliver
from tests.sqlite.support import PATIENCE, numbered
from tests.waiting import until


def check_a_rolling_deploy_condemns_nothing(url, source, state_dir):
    """Each worker prefetches all that is left and handles one, and the next starts before it has stopped."""
    rounds = 8
    handled = []

    def start(gate):
        def handle(message):
            assert gate.wait(PATIENCE)
            handled.append(message.body)

        return stack.enter_context(broker.worker(source, handle, prefetch=100, max_crashes=1, state_dir=state_dir))

    with redeliver.connect(url, timeout=30) as broker, contextlib.ExitStack() as stack:
        broker.publish_many(source, numbered(50))
        worker = start(gate := threading.Event())
        for _ in range(rounds):
            until(lambda worker=worker: worker.health().running)
            stopping = threading.Thread(target=worker.stop)
            stopping.start()
            until(lambda worker=worker: not worker.health().ready)
            worker = start(next_gate := threading.Event())
            gate.set()
            stopping.join()
            gate = next_gate
        gate.set()
        until(lambda: len(handled) + broker.stats(source).dead >= 50)
        assert sorted(handled) == sorted(numbered(50))


def check_other_keys_pass_1000_blocked_followers(url, source):
    handled = []

    def handle(message):
        if message.key == "stuck":
            handled.append(message.body)
            raise KeyError
        passed.add(message.key)

    passed = set()
    with redeliver.connect(url, timeout=30) as broker:
        for body in numbered(1001):
            broker.publish(source, body, key="stuck")
        for number in range(100):
            broker.publish(source, b"x", key=str(number))
        with broker.worker(source, handle, ordered=True, policy=redeliver.RedeliveryPolicy(delays=["1h"])):
            until(lambda: len(passed) == 100)
    assert handled == [b"0"]


def check_50_idle_workers_stay_small(url, source):
    process = psutil.Process()
    threads, descriptors = process.num_threads(), process.num_fds()
    with redeliver.connect(url, timeout=30) as broker:
        app = redeliver.App()
        for number in range(50):
            app.listen(f"{source}-{number}")(print)
        with broker.workers(app) as workers:
            until(lambda: workers.health().ready)
            assert process.num_threads() - threads <= 100
            assert process.num_fds() - descriptors <= 300
