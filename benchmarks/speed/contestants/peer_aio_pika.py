"""aio-pika across a network: tasks share a channel, and each awaits the confirm of a persistent message."""

from __future__ import annotations

import asyncio

import aio_pika

from benchmarks.speed.contestants._network import distant
from benchmarks.speed.trial import Meter, Trial


def apublish(trial: Trial) -> None:
    """The variant is the number of tasks."""
    url, meter, body = distant(trial.url).removesuffix("/"), Meter(trial), b"x" * trial.size

    async def main() -> None:
        connection = await aio_pika.connect(url)
        channel = await connection.channel(publisher_confirms=True)
        await channel.declare_queue(trial.queue, durable=True)

        async def publisher() -> None:
            while True:
                message = aio_pika.Message(body, delivery_mode=aio_pika.DeliveryMode.PERSISTENT)
                await channel.default_exchange.publish(message, trial.queue)
                meter.tick()

        await asyncio.gather(*(publisher() for _ in range(int(trial.variant))))

    asyncio.run(main())
