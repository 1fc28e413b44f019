"""The inbox and the outbox on PostgreSQL, beside what a user would write by hand."""

from __future__ import annotations

import contextlib
import os
import queue
import statistics
import time
from collections.abc import Callable, Iterator

from sqlalchemy import Column, Integer, MetaData, Table, Text
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.orm import Session, sessionmaker

import redeliver
import testbed
from benchmarks.chaos.payments.service import engine_for
from benchmarks.speed.trial import Meter, Trial, finish
from redeliver_sqlalchemy import Inbox, Outbox, metadata

_OWN = MetaData()
_CHARGES = Table("bench_charges", _OWN, Column("cents", Integer))
_SEEN = Table("bench_seen", _OWN, Column("id", Text, primary_key=True))


def _sessions(trial: Trial) -> sessionmaker[Session]:
    engine = engine_for(trial.url)
    for tables in (metadata, _OWN):
        tables.drop_all(engine)
        tables.create_all(engine)
    return sessionmaker(engine)


def _charge(message: redeliver.Message, session: Session) -> None:
    session.execute(_CHARGES.insert(), {"cents": 1})


def _handle_all(trial: Trial, handler: Callable[[redeliver.Message], object]) -> None:
    """On `memory://`, so that the database is all that is measured."""
    broker, meter = redeliver.connect("memory://"), Meter(trial)
    broker.publish_many(trial.queue, [b"x" * trial.size] * trial.count)

    def handle(message: redeliver.Message) -> None:
        handler(message)
        meter.tick()

    broker.worker(trial.queue, handle).run()


def inbox(trial: Trial) -> None:
    _handle_all(trial, Inbox(_sessions(trial)).once(_charge))


def by_hand(trial: Trial) -> None:
    sessions, record = _sessions(trial), insert(_SEEN).on_conflict_do_nothing().returning(_SEEN.c.id)

    def handle(message: redeliver.Message) -> None:
        with sessions.begin() as session:
            if session.execute(record, {"id": message.id}).first():
                _charge(message, session)

    _handle_all(trial, handle)


@contextlib.contextmanager
def _rabbitmq(trial: Trial) -> Iterator[redeliver.Broker]:
    with contextlib.ExitStack() as stack:
        if not (url := os.environ.get(testbed.variable("rabbitmq"))):
            server = testbed.start("rabbitmq")
            stack.callback(server.stop)
            url = server.url
        broker = stack.enter_context(redeliver.connect(url))
        broker.declare(trial.queue)
        yield broker


def _messages(trial: Trial) -> list[redeliver.Message]:
    """The variant is the number of keys."""
    return [redeliver.Message(b"x" * trial.size, key=str(each % int(trial.variant))) for each in range(trial.count)]


def relay(trial: Trial) -> None:
    sessions = _sessions(trial)
    outbox = Outbox(sessions)
    with sessions.begin() as session:
        for message in _messages(trial):
            outbox.publish(session, trial.queue, message.body, key=message.key)
    with _rabbitmq(trial) as broker:
        began = time.perf_counter()
        with outbox.relay(broker) as running:
            while running.health().handled < trial.count:
                time.sleep(0.005)
            seconds = time.perf_counter() - began
    finish(rate=trial.count / seconds)


def publish_many(trial: Trial) -> None:
    messages = _messages(trial)
    with _rabbitmq(trial) as broker:
        began = time.perf_counter()
        broker.publish_many(trial.queue, messages)
        seconds = time.perf_counter() - began
    finish(rate=trial.count / seconds)


def idle_relay(trial: Trial) -> None:
    sessions, waits = _sessions(trial), []
    outbox = Outbox(sessions)
    arrivals: queue.SimpleQueue[float] = queue.SimpleQueue()
    with (
        _rabbitmq(trial) as broker,
        broker.worker(trial.queue, lambda message: arrivals.put(time.perf_counter())),
        outbox.relay(broker),
    ):
        for _ in range(trial.count):
            time.sleep(0.07)
            with sessions.begin() as session:
                outbox.publish(session, trial.queue, b"x" * trial.size)
                session.flush()
                committing = time.perf_counter()
            waits.append((arrivals.get() - committing) * 1000)
    finish(median=statistics.median(waits), p99=statistics.quantiles(waits, n=100, method="inclusive")[-1])
