"""A hand-written py-amqp loop across a network: collect a batch, insert it, and ack it with one frame."""

from __future__ import annotations

from typing import Any

from benchmarks.speed.contestants import _bulk, plain_amqp
from benchmarks.speed.contestants._network import distant
from benchmarks.speed.trial import Meter, Trial

fill = plain_amqp.fill


def consume(trial: Trial, meter: Meter) -> None:
    table, channel = _bulk.Table(meter), plain_amqp._channel(distant(trial.url))
    batch: list[Any] = []
    channel.basic_qos(0, _bulk.PREFETCH, False)
    channel.basic_consume(trial.queue, callback=batch.append)
    while True:
        try:
            while len(batch) < _bulk.SIZE:
                channel.connection.drain_events(timeout=_bulk.WAIT)
        except TimeoutError:
            if not batch:
                continue
        table.insert([message.body for message in batch])
        channel.basic_ack(batch[-1].delivery_tag, multiple=True)
        batch.clear()
