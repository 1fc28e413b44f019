"""FastStream on a durable queue, acking after the handler, with logging off. It has no delayed retry."""

from __future__ import annotations

import asyncio

from faststream import AckPolicy
from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

from benchmarks.speed.contestants.plain_amqp import fill
from benchmarks.speed.trial import PREFETCH, Meter, Trial

__all__ = ["consume", "fill"]


def consume(trial: Trial, meter: Meter) -> None:
    async def handle(body: bytes) -> None:
        meter.tick()

    async def main() -> None:
        broker = RabbitBroker(
            trial.url.rstrip("/"), logger=None, default_channel=Channel(prefetch_count=trial.prefetch or PREFETCH)
        )
        broker.subscriber(RabbitQueue(trial.queue, durable=True), ack_policy=AckPolicy.NACK_ON_ERROR)(handle)
        await broker.start()
        await asyncio.Event().wait()

    asyncio.run(main())
