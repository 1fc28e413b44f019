"""Dramatiq acks after the handler by default. Confirms are on, as its docs advise against losing messages.

It wraps the payload in JSON, and holds waiting retries in the worker. The variant is its threads; its default is 8.
"""

from __future__ import annotations

import threading
from typing import Any

import dramatiq

from benchmarks.speed.trial import DELAY, FAILURES, PREFETCH, Meter, Trial


def _actor(trial: Trial, meter: Meter | None) -> Any:
    from dramatiq.brokers import rabbitmq, redis, stub

    kinds: dict[str, Any] = {
        "amqp": lambda: rabbitmq.RabbitmqBroker(url=trial.url.rstrip("/"), confirm_delivery=True),
        "redis": lambda: redis.RedisBroker(url=trial.url),
        "memory": stub.StubBroker,
    }
    failures: dict[int, int] = {}

    def handle(number: int, padding: str) -> None:
        assert meter is not None
        meter.tick()
        if trial.storm:
            failures[number] = failures.get(number, 0) + 1
            if failures[number] <= FAILURES:
                raise dramatiq.Retry(delay=int(DELAY * 1000))

    return dramatiq.actor(handle, broker=kinds[trial.url.partition(":")[0]](), queue_name=trial.queue)


def _load(actor: Any, trial: Trial) -> None:
    for number in range(trial.count):
        actor.send(number, "x" * trial.size)


def fill(trial: Trial) -> None:
    _load(_actor(trial, None), trial)


def consume(trial: Trial, meter: Meter) -> None:
    actor = _actor(trial, meter)
    if trial.url.startswith("memory"):
        _load(actor, trial)
    worker: Any = dramatiq.Worker(actor.broker, worker_threads=int(trial.variant))
    worker.queue_prefetch = trial.prefetch or PREFETCH
    worker.start()
    threading.Event().wait()
