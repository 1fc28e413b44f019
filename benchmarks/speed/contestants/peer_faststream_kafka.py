"""FastStream on either Kafka client, committing after the handler, with logging off. It has no delayed retry."""

from __future__ import annotations

import asyncio
import importlib

from faststream import AckPolicy

from benchmarks.speed.contestants.ours import fill
from benchmarks.speed.trial import Meter, Trial

__all__ = ["consume", "fill"]

_MODULES = {"confluent-kafka": "faststream.confluent", "aiokafka": "faststream.kafka"}


def consume(trial: Trial, meter: Meter) -> None:
    async def handle(body: bytes) -> None:
        meter.tick()

    async def main() -> None:
        kind = importlib.import_module(_MODULES[trial.variant]).KafkaBroker
        broker = kind(trial.url.partition("://")[2], logger=None)
        broker.subscriber(
            trial.queue, group_id=trial.queue, auto_offset_reset="earliest", ack_policy=AckPolicy.NACK_ON_ERROR
        )(handle)
        await broker.start()
        await asyncio.Event().wait()

    asyncio.run(main())
