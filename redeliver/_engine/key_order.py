"""Order by key: one message of a key at a time, from its arrival until it is settled."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import attrs

from redeliver._engine.job import MOST_SET_ASIDE, Job, State


class _History(NamedTuple):
    attempt: int
    last_error: str | None
    first_failed_at: float | None
    deferred_at: float | None
    due: float


class KeyOrder:
    """The pump owns it."""

    def __init__(self) -> None:
        self._lines: dict[str, deque[Job]] = {}
        """The first of each line has the key."""

        self._histories: dict[str, _History] = {}

    def enter(self, job: Job) -> bool:
        """Whether the job may go on now. If not, `leave` returns it when its turn comes."""
        if (key := job.message.key) is None:
            return True
        line = self._lines.setdefault(key, deque())
        line.append(job)
        if len(line) == 1:
            self._restore(job)
        return len(line) == 1

    def has_key(self, job: Job) -> bool:
        line = None if job.message.key is None else self._lines.get(job.message.key)
        return line is not None and line[0] is job

    def leave(self, job: Job) -> Job | None:
        """For a job that is gone. Returns the one that gets its key."""
        if (key := job.message.key) is None or not self.has_key(job):
            return None
        line = self._lines[key]
        line.popleft()
        if not line:
            del self._lines[key]
            return None
        self._restore(line[0])
        return line[0]

    def drop_followers(self) -> None:
        """Forget the followers that the broker has taken back."""
        for key, (first, *followers) in self._lines.items():
            self._lines[key] = deque([first, *(job for job in followers if job.state is State.BLOCKED)])

    def remember(self, job: Job) -> None:
        """The broker will hand this message over again, and knows nothing of the attempts made in the worker."""
        message = job.message
        if self.has_key(job) and (job.first_failed_at is not None or job.deferred_at is not None):
            history = _History(message.attempt, message.last_error, job.first_failed_at, job.deferred_at, job.due)
            self._histories[message.id] = history
            if len(self._histories) > MOST_SET_ASIDE:  # The oldest went to some other worker.
                del self._histories[next(iter(self._histories))]

    def _restore(self, job: Job) -> None:
        if self._histories and (history := self._histories.pop(job.message.id, None)):
            job.message = attrs.evolve(job.message, attempt=history.attempt, last_error=history.last_error)
            job.first_failed_at, job.deferred_at, job.due = history.first_failed_at, history.deferred_at, history.due
