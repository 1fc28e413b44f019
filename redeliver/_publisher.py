"""Sends what users publish, and waits for the confirms."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from redeliver import _publish
from redeliver._clock import Clock
from redeliver._connection import Connection
from redeliver._telemetry import Telemetry, find_telemetry
from redeliver.adapter import Outgoing


class Publisher:
    def __init__(self, connection: Connection, clock: Clock) -> None:
        self._connection = connection
        self._clock = clock
        self._telemetry: Telemetry | None = None

    def send_many(self, destination: str, messages: Iterable[Outgoing], delay: float) -> list[str]:
        self._telemetry = self._telemetry or find_telemetry(self._connection.url)
        return _publish.send_all(self._connection.adapter, self._clock, self._telemetry, destination, messages, delay)

    def send(self, destination: str, message: Outgoing, delay: float) -> str:
        return self.send_many(destination, [message], delay)[0]

    async def asend(self, destination: str, message: Outgoing, delay: float) -> str:
        return await asyncio.to_thread(self.send, destination, message, delay)

    def close(self) -> None:
        """Finish what was handed in."""
