"""The one place that acts on outcomes, and the only one that acks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import attrs

from redeliver._engine.copier import Copier, Progress
from redeliver._engine.job import Call, Inventory, Job, State
from redeliver._engine.link import Link
from redeliver._engine.outcomes import (
    HALVE,
    NOT_RUN,
    Copied,
    GiveUp,
    Halve,
    Handled,
    LeaveToBroker,
    NotRun,
    Outcome,
    RetryLater,
    Wait,
)
from redeliver._engine.quarantine import Quarantine
from redeliver._engine.reporter import Reporter
from redeliver._engine.runner import Result
from redeliver._engine.scheduler import Scheduler


class Settler:
    """The pump owns it. Each method brings all jobs to their next state before it calls the broker, which may raise."""

    def __init__(
        self,
        inventory: Inventory,
        scheduler: Scheduler,
        quarantine: Quarantine,
        copier: Copier,
        link: Link,
        reporter: Reporter,
    ) -> None:
        self._inventory = inventory
        self._scheduler = scheduler
        self._quarantine = quarantine
        self._copier = copier
        self._link = link
        self._reporter = reporter

    def settle(self, results: Sequence[Result], now: float) -> None:
        self._scheduler.outstanding -= len(results)
        handled: dict[Job, Outcome] = {}
        rejected: dict[Job, Outcome] = {}
        halves: list[Call] = []
        not_run: list[Call] = []
        running, suspects = State.RUNNING, self._quarantine.suspects
        for call, outcomes in results:
            if suspects:
                # A batch that raised may not have come as far as the message that kills.
                self._quarantine.came_back(call, now, survived=NOT_RUN not in outcomes and HALVE not in outcomes)
            unfinished, halve = [], False
            for index, job in enumerate(call):
                outcome = outcomes[index]
                if job.state is not running:
                    self._orphan_ended(job, outcome, now)
                elif isinstance(outcome, Handled):
                    handled[job] = outcome
                elif isinstance(outcome, NotRun | Halve):
                    unfinished.append(job)
                    halve = isinstance(outcome, Halve)
                elif isinstance(outcome, LeaveToBroker):
                    rejected[job] = outcome
                elif isinstance(outcome, GiveUp) or not self._stays(job, outcome):
                    self.copy(job, outcome)
                else:
                    self._wait_here(job, outcome, now)
            if halve:
                middle = (len(unfinished) + 1) // 2
                halves += filter(None, (unfinished[:middle], unfinished[middle:]))
            elif unfinished:
                not_run.append(unfinished)
        self._scheduler.put_back(halves, not_run, now)
        self._remove([*handled, *rejected], now)
        if (consumer := self._link.consumer) is not None:
            for jobs, tell_broker in ((handled, consumer.ack), (rejected, consumer.reject)):
                if jobs:
                    tell_broker([job.delivery for job in jobs])
                    self._reporter.settled(jobs)

    def copy(self, job: Job, outcome: Copied) -> None:
        self._inventory.move([job], State.COPYING)
        self._copier.add(job, outcome)

    def copy_decided(self) -> None:
        jobs, self._scheduler.decided = self._scheduler.decided, []
        for job in jobs:
            assert job.outcome is not None
            self._copier.add(job, job.outcome)

    def copied(self, progress: Progress, now: float) -> None:
        for copy in progress.uncopyable:
            assert not isinstance(copy.outcome, GiveUp)
            self._wait_here(copy.job, copy.outcome, now)
        confirmed = [copy.job for copy in progress.confirmed if copy.job.held]
        self._quarantine.gone((job for job in confirmed if isinstance(job.outcome, GiveUp)), condemned=True)
        self._remove(confirmed, now)
        try:
            if confirmed and self._link.consumer is not None:
                self._link.consumer.ack([job.delivery for job in confirmed])
        finally:  # The copies are stored, whatever became of the ack.
            self._reporter.settled({copy.job: copy.outcome for copy in progress.confirmed})

    def taken_back(self, jobs: Iterable[Job], now: float) -> None:
        """The broker has these again. Handlers that are running go on, but nothing is acked or copied for them."""
        jobs = list(jobs)
        idle = [job for job in jobs if job.state is not State.RUNNING]
        self._inventory.move([job for job in jobs if job.state is State.RUNNING], State.ORPHANED)
        self._inventory.move(idle, State.GONE)
        self._scheduler.drop_taken_back(now)
        self._copier.drop_taken_back()
        self._quarantine.gone(idle)
        self._scheduler.taken_back(idle, now)

    def _stays(self, job: Job, outcome: RetryLater | Wait) -> bool:
        """A copy would lose its place in the order, or the broker's own count of attempts."""
        return self._scheduler.has_key(job) or (isinstance(outcome, Wait) and self._link.capabilities.broker_retries)

    def _wait_here(self, job: Job, outcome: RetryLater | Wait, now: float) -> None:
        self._reporter.settled({job: outcome})
        _add_to_history(job, outcome)
        self._scheduler.keep(job, now)

    def _orphan_ended(self, job: Job, outcome: Outcome, now: float) -> None:
        if isinstance(outcome, RetryLater | Wait) and self._scheduler.has_key(job):
            self._reporter.settled({job: outcome})
            _add_to_history(job, outcome)
        self._inventory.move([job], State.GONE)
        self._quarantine.gone([job])
        self._scheduler.taken_back([job], now)

    def _remove(self, jobs: Sequence[Job], now: float) -> None:
        self._inventory.move(jobs, State.GONE)
        self._quarantine.gone(jobs)
        self._scheduler.finished(jobs, now)


def _add_to_history(job: Job, outcome: RetryLater | Wait) -> None:
    job.outcome, job.due = None, outcome.due
    if isinstance(outcome, RetryLater):
        job.first_failed_at, job.deferred_at = outcome.first_failed_at, None
        job.message = attrs.evolve(job.message, attempt=job.message.attempt + 1, last_error=outcome.error.summary)
    elif outcome.deferred_at is not None:
        job.deferred_at = outcome.deferred_at
