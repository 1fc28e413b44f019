"""Whether a handler may start at this moment."""

from __future__ import annotations

import math

from redeliver._engine.circuit import Circuit
from redeliver._engine.job import Job
from redeliver._engine.process import Process, Workload
from redeliver._settings import WorkerSettings


class Gate:
    """A lane asks just before each call, so what one handler learns holds for the very next.

    Any thread may set `stopping`. Handlers' threads move `paused_until`, and only ever forward. The pump sets `probe`.
    """

    def __init__(self, settings: WorkerSettings, process: Process, workload: Workload) -> None:
        self.stopping = False
        self.paused_until = -math.inf
        self.probe: Job | None = None
        """The job that may pass the open breaker."""

        self.circuit = None if settings.breaker is None else Circuit(settings.breaker)
        self.process = process
        self.workload = workload
        self._most_abandoned = max(16, 2 * settings.concurrency)

    @property
    def tripped(self) -> bool:
        return self.circuit is not None and self.circuit.open

    @property
    def overrun(self) -> bool:
        """Too many handlers have timed out and not ended. More would only use up the process."""
        return len(self.workload.abandoned) >= self._most_abandoned

    def pause(self, until: float) -> None:
        while self.paused_until < until:  # Again, if another thread wrote an earlier time meanwhile.
            self.paused_until = until

    def allows(self, job: Job, now: float) -> bool:
        if self.stopping or now < self.paused_until or (self.workload.abandoned and self.overrun):
            return False
        if (turn := self.process.turn) is not None and turn is not job:
            return False
        return self.circuit is None or not self.circuit.open or job is self.probe
