"""What should happen to a message next. These are only values: the settler acts on them."""

from __future__ import annotations

from datetime import timedelta
from typing import TypeAlias

import attrs

from redeliver._decide import Reason
from redeliver._error_text import ErrorText


@attrs.frozen
class Handled:
    """Ack it."""

    duration: float | None = None


@attrs.frozen
class NotRun:
    """The handler did not start, or was stopped from outside. Line it up again."""


@attrs.frozen
class Halve:
    """Its batch failed, and nobody knows yet whose fault that was."""


@attrs.frozen(kw_only=True)
class RetryLater:
    """Charge an attempt, and wait. `at` and `first_failed_at` are wall times, and `due` is on the monotonic clock."""

    delay: timedelta
    at: float
    due: float
    error: ErrorText
    first_failed_at: float
    duration: float | None = None


@attrs.frozen(kw_only=True)
class Wait:
    """Wait, and come back with the same attempt number."""

    delay: timedelta = timedelta(0)
    at: float
    due: float = 0.0
    error: ErrorText | None = None
    """What the handler raised, if it ran."""

    deferred_at: float | None = None
    """Set if the handler asked for this wait: when it first did."""

    flag: bool = False
    """The copy says that the broker counted many deliveries."""

    duration: float | None = None


@attrs.frozen(kw_only=True)
class GiveUp:
    """Dead-letter it."""

    reason: Reason
    at: float
    error: ErrorText
    first_failed_at: float
    duration: float | None = None


@attrs.frozen(kw_only=True)
class LeaveToBroker:
    """Reject it, so that the broker's own policy decides."""

    error: ErrorText
    duration: float | None = None


Copied: TypeAlias = RetryLater | Wait | GiveUp
Outcome: TypeAlias = Handled | NotRun | Halve | Copied | LeaveToBroker

HANDLED, NOT_RUN, HALVE = Handled(), NotRun(), Halve()
