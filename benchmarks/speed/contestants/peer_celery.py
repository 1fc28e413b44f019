"""Celery with late acks and confirms, and no results or events. The default pool is solo, its quickest here.

It wraps the payload in JSON. Waiting retries are held in the worker, which on RabbitMQ is idle for most of a storm.
A variant is another pool, such as "prefork", or "prefork+policy" for the same with `use_policy`.
"""

from __future__ import annotations

import os
import signal
from typing import Any

import celery
from celery import signals

import redeliver
import redeliver_celery
from benchmarks.speed.trial import DELAY, FAILURES, PREFETCH, Meter, Trial


def _task(trial: Trial, meter: Meter | None) -> Any:
    app = celery.Celery(broker=trial.url)
    app.conf.update(
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        task_ignore_result=True,
        task_default_queue=trial.queue,
        broker_transport_options={"confirm_publish": True},
        worker_prefetch_multiplier=trial.prefetch or PREFETCH,
        worker_enable_remote_control=False,
    )

    def handle(task: Any, padding: str) -> None:
        assert meter is not None
        meter.tick()
        if trial.storm and task.request.retries < FAILURES:
            raise task.retry(countdown=DELAY)

    return app.task(handle, name="handle", bind=True)


def fill(trial: Trial) -> None:
    task = _task(trial, None)
    for _ in range(trial.count):
        task.delay("x" * trial.size)


def consume(trial: Trial, meter: Meter) -> None:
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "--loglevel=CRITICAL"]
    pool, _, policy = trial.variant.partition("+")
    app = _task(trial, meter).app
    if policy:
        redeliver_celery.use_policy(app, redeliver.RedeliveryPolicy())
    # Under prefork, the meter ends only the child.
    signals.worker_ready.connect(lambda **_: signal.signal(signal.SIGCHLD, lambda *_: os._exit(0)), weak=False)
    app.worker_main(["worker", f"--pool={pool or 'solo'}", "--concurrency=1", *quiet])
