"""One call of the listener, with one message or a batch."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from redeliver._engine.job import Call, Job
from redeliver._engine.judge import Judge
from redeliver._engine.outcomes import GiveUp, LeaveToBroker, Outcome, RetryLater, Wait
from redeliver._error_text import Redact
from redeliver._listener import Given, Listener
from redeliver._records import Failure, Message
from redeliver._telemetry import AttemptSpan

_NONE: Mapping[Any, Any] = MappingProxyType({})


class Attempt:
    """One lane owns it, or the lane that replaces that one. It is the `Supervisor` of the listeners inside it.

    A listener asks for the verdict before `on_error`, and the verdict is kept for as long as the same error is raised.
    """

    __slots__ = (
        "abandoned",
        "deadline",
        "ended",
        "error",
        "jobs",
        "judge",
        "lane",
        "listeners",
        "probe",
        "span",
        "started",
        "unread",
        "verdicts",
    )

    def __init__(self, jobs: Call, lane: int, judge: Judge, started: float, probe: bool) -> None:
        self.jobs = jobs
        self.lane = lane
        self.judge = judge
        self.started = started
        self.probe = probe
        self.deadline = math.inf
        self.abandoned = self.ended = False
        self.span: AttemptSpan | None = None
        self.listeners: tuple[Listener, ...] = ()
        """Those that have begun and have something to report to, outermost first."""

        self.error: BaseException | None = None
        self.verdicts: Mapping[Job, Outcome] = _NONE
        """What follows if `error` is what the call ends with."""

        self.unread: Mapping[Job, tuple[Outcome, BaseException]] = _NONE
        """Messages that the call goes on without."""

    @property
    def redact(self) -> Redact | None:
        return self.judge.config.settings.redact

    @property
    def loop(self) -> asyncio.AbstractEventLoop | None:
        return self.judge.config.loop

    def covers(self, given: Given) -> bool:
        if self.ended:  # A task or a thread that the handler left behind.
            return False
        batched = self.judge.config.settings.batch is not None
        if isinstance(given, Message):
            return not batched and given.id == self.jobs[0].message.id
        return batched and {message.id for message in given} <= {job.message.id for job in self.jobs}

    def report_to(self, listener: Listener) -> None:
        self.listeners += (listener,)

    def failed(self, given: Given, error: BaseException, *, undecodable: bool = False) -> Sequence[Failure]:
        late = self.abandoned or self.judge.config.clock.monotonic() > self.deadline  # Then the timeout is reported.
        if late or isinstance(error, KeyboardInterrupt) or self.judge.interrupted():
            return ()
        messages = [given] if isinstance(given, Message) else given
        if not undecodable:
            self.decide(error)
            return self.failures(messages)
        if (job := self._job_of(messages[0])) is None:
            return [Failure(message=messages[0], error=error)]
        if self.judge.config.settings.batch is not None:
            return [self.leave_out(job, error)]
        self.error, self.verdicts = error, {job: self.judge.undecodable(job, error, probe=self.probe)}
        return self.failures(messages)

    def leave_out(self, job: Job, error: BaseException) -> Failure:
        self.unread = {**self.unread, job: (self.judge.undecodable(job, error, probe=self.probe), error)}
        return Failure(message=job.message, error=error, action="dead_letter")

    def decide(self, error: BaseException) -> None:
        if error is not self.error:
            jobs = [job for job in self.jobs if job not in self.unread]
            duration = self.judge.config.clock.monotonic() - self.started
            outcomes = self.judge.failed(jobs, error, duration, probe=self.probe) if jobs else []
            self.error, self.verdicts = error, dict(zip(jobs, outcomes, strict=True))

    def failures(self, decoded: Sequence[Message] = ()) -> list[Failure]:
        """What `on_error` hears of the verdicts: nothing of a deferral, or of a batch that will be halved."""
        assert self.error is not None
        seen = {message.id: message for message in decoded}
        failures = []
        for job, outcome in self.verdicts.items():
            message = seen.get(job.message.id, job.message)
            match outcome:
                case GiveUp():
                    failures.append(Failure(message=message, error=self.error, action="dead_letter"))
                case RetryLater(delay=delay) | Wait(delay=delay, deferred_at=None):
                    failures.append(Failure(message=message, error=self.error, action="retry", delay=delay))
                case LeaveToBroker():
                    failures.append(Failure(message=message, error=self.error))
        return failures

    def _job_of(self, message: Message) -> Job | None:
        same_id = [job for job in self.jobs if job.message.id == message.id and job not in self.unread]
        return next((job for job in same_id if job.message.body == message.body), same_id[0] if same_id else None)
