"""From a failure to an action. Pure: the time and the randomness are arguments."""

from __future__ import annotations

from datetime import timedelta
from typing import Literal, TypeAlias

from redeliver._durations import LONGEST_WAIT, time_until
from redeliver._error_text import leaves
from redeliver._errors import Defer, Reject, Retry
from redeliver._policy import RedeliveryPolicy, wait_after
from redeliver._rule import matches

Reason: TypeAlias = Literal["exhausted", "expired", "rejected", "undecodable", "crashed", "unknown"]

_LONGEST_DEFERRAL = timedelta(days=1)
_INSTEAD_OF_NO_WAIT = timedelta(milliseconds=100)  # A deferral spends nothing, so with no wait it would be a hot loop.


def decide(
    policy: RedeliveryPolicy, error: BaseException, attempt: int, age: float, luck: float, now: float = 0.0
) -> timedelta | Reason:
    """The wait before the next attempt, or the reason to dead-letter.

    `age` is the seconds since the first failure, and `luck`, from 0 to 1, is the share of the jitter to add.
    `now` is the wall time, for a `Retry` that names a date.
    """
    if isinstance(error, Reject):
        return "rejected"
    policy = (*policy._applied, policy)[_first_rule(policy, error)]
    if policy.max_attempts is not None and attempt >= policy.max_attempts:
        return "exhausted"
    asked = requested_wait(error, now)
    wait = wait_after(policy, attempt) if asked is None else asked
    longest = LONGEST_WAIT
    if policy.max_age is not None:
        left = policy.max_age - timedelta(seconds=max(age, 0))
        if wait > left:
            return "expired"
        longest = min(longest, left)  # Jitter must not decide whether there is another attempt.
    if policy.jitter and asked is None:
        wait = min(wait + wait * (policy.jitter * luck), longest)
    return wait


def decide_deferral(policy: RedeliveryPolicy, error: Defer, age: float, now: float) -> timedelta | Reason:
    """The wait that the handler asked for, unless it would end too late. `age` is the seconds since it first asked."""
    wait = requested_wait(error, now) or _INSTEAD_OF_NO_WAIT
    limit = _LONGEST_DEFERRAL if policy.max_age is None else policy.max_age
    return "expired" if wait > limit - timedelta(seconds=max(age, 0)) else wait


def requested_wait(error: BaseException, now: float) -> timedelta | None:
    if not isinstance(error, Retry | Defer):
        return None
    until = getattr(error, "_until", None)  # A subclass may have skipped __init__.
    return getattr(error, "after", None) if until is None else time_until(until, now)


def deciding_error(policy: RedeliveryPolicy, error: BaseException, now: float) -> BaseException:
    """What to decide by. For a group whose errors all ask for the same, that is the one that waits longest."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    inner = leaves(error)
    wishes = {
        (isinstance(leaf, Reject), isinstance(leaf, Defer), isinstance(leaf, Retry), _first_rule(policy, leaf))
        for leaf in inner
    }
    if len(wishes) > 1 or _first_rule(policy, error) < _first_rule(policy, inner[0]):
        return error
    return max(inner, key=lambda leaf: (requested_wait(leaf, now) or timedelta(0), getattr(leaf, "pause", 0) is True))


def _first_rule(policy: RedeliveryPolicy, error: BaseException) -> int:
    """The index of the rule that applies, or the number of rules if none does."""
    return next((index for index, rule in enumerate(policy.rules) if matches(rule, error)), len(policy.rules))
