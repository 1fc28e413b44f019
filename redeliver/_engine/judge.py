"""From what a handler raised to an outcome."""

from __future__ import annotations

import random
from collections.abc import Callable
from datetime import timedelta

from redeliver._decide import Reason, decide, decide_deferral, deciding_error, requested_wait
from redeliver._engine.config import WorkerConfig
from redeliver._engine.gate import Gate
from redeliver._engine.job import Job
from redeliver._engine.outcomes import HALVE, GiveUp, LeaveToBroker, Outcome, RetryLater, Wait
from redeliver._error_text import ErrorText, describe
from redeliver._errors import Defer, Reject


class Judge:
    """Handlers' threads call it, because `on_error` is told what follows. It tells the breaker and the gate."""

    def __init__(self, config: WorkerConfig, gate: Gate, *, always_trace: bool) -> None:
        self.broker_retries = False
        """The pump sets this when it connects."""

        self.interrupted: Callable[[], bool] = bool
        """Whether handlers are being cancelled from outside. An executor that can do that sets it."""

        self.config = config
        self._gate = gate
        self._always_trace = always_trace or config.adapter.traceback_on_retries
        self._random = random.Random()

    def succeeded(self, messages: int, started: float, *, probe: bool) -> None:
        if self._gate.circuit is not None:
            self._gate.circuit.succeeded(messages, started, probe=probe, wall=self.config.clock.time())

    def undecodable(self, job: Job, error: BaseException, *, probe: bool) -> Outcome:
        return self._give_up(job, "undecodable", error, None, probe=probe)

    def failed(self, jobs: list[Job], error: BaseException, duration: float, *, probe: bool) -> list[Outcome]:
        cause = deciding_error(self.config.route.policy, error, self.config.clock.time())
        if isinstance(cause, Defer):
            if probe and self._gate.circuit is not None:
                self._gate.circuit.inconclusive()
            return [self._deferred(job, error, cause, duration) for job in jobs]
        if len(jobs) > 1:
            return [HALVE] * len(jobs)
        if isinstance(cause, Reject):
            return [self._give_up(jobs[0], "rejected", error, duration, probe=probe)]
        return [self._charged(jobs[0], error, cause, duration)]

    def _charged(self, job: Job, error: BaseException, cause: BaseException, duration: float) -> Outcome:
        clock, circuit, message = self.config.clock, self._gate.circuit, job.message
        wall, now = clock.time(), clock.monotonic()
        since = job.failing_since()
        if circuit is not None and circuit.failed(
            message.id, since, now - duration, now, len(self._gate.workload.running)
        ):
            delay = requested_wait(cause, wall) or timedelta(0)
            text = self._describe(error)
            return Wait(delay=delay, at=wall, due=now + delay.total_seconds(), error=text, duration=duration)
        if self.broker_retries:
            return LeaveToBroker(error=self._describe(error), duration=duration)
        since = min(since or wall, wall)
        verdict = decide(self.config.route.policy, cause, message.attempt, wall - since, self._random.random(), wall)
        if isinstance(verdict, str):
            return self._give_up(job, verdict, error, duration)
        return RetryLater(
            delay=verdict,
            at=wall,
            due=now + verdict.total_seconds(),
            error=self._describe(error),
            first_failed_at=since,
            duration=duration,
        )

    def _deferred(self, job: Job, error: BaseException, defer: Defer, duration: float) -> Outcome:
        policy, wall, now = self.config.route.policy, self.config.clock.time(), self.config.clock.monotonic()
        deferred_at = min(job.deferred_since() or wall, wall)
        since = deferred_at if policy.max_age is None else min(deferred_at, job.failing_since() or wall)
        verdict = decide_deferral(policy, defer, wall - since, wall)
        if isinstance(verdict, str):
            return self._give_up(job, verdict, error, duration, since=since)
        due = now + verdict.total_seconds()
        if getattr(defer, "pause", False):
            self._gate.pause(due)
        text = self._describe(error)
        return Wait(delay=verdict, at=wall, due=due, error=text, deferred_at=deferred_at, duration=duration)

    def _give_up(
        self,
        job: Job,
        reason: Reason,
        error: BaseException,
        duration: float | None,
        *,
        since: float | None = None,
        probe: bool = False,
    ) -> Outcome:
        if probe and self._gate.circuit is not None:
            self._gate.circuit.inconclusive()
        wall = self.config.clock.time()
        since = min(job.failing_since() or since or wall, wall)
        text = describe(error, self.config.settings.redact, trace=True)
        return GiveUp(reason=reason, at=wall, error=text, first_failed_at=since, duration=duration)

    def _describe(self, error: BaseException) -> ErrorText:
        return describe(error, self.config.settings.redact, trace=self._always_trace)
