"""The decision, and what an error says about it."""

from __future__ import annotations

import gzip
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Literal, TypeAlias

import attrs

from redeliver._errors import BrokerUnavailable, ConfigurationError, Defer, Reject, Retry, UnreadableMessage
from redeliver._policy.rule import Rule, matches
from redeliver._shared.durations import show, time_until
from redeliver._shared.exceptions import causes_of, leaves

Reason: TypeAlias = Literal["exhausted", "expired", "rejected", "undecodable", "crashed", "unknown"]
Moment: TypeAlias = datetime | float

_NO_AGE = timedelta(0)


@attrs.frozen(kw_only=True)
class Decision:
    """What follows a failure. Of the actions, only `"defer"` uses up no attempt."""

    action: Literal["retry", "defer", "dead_letter", "discard"]
    delay: timedelta | None = None
    """The wait before the message comes back."""

    reason: Reason | None = None
    """Why it does not come back."""

    pause: timedelta | None = None
    """How long the consumer should start no other message, whatever becomes of this one."""


def seconds_of(name: str, moment: Moment) -> float:
    if isinstance(moment, datetime):
        return moment.timestamp()
    if isinstance(moment, bool) or not isinstance(moment, int | float) or not abs(moment) < 1e12:
        raise ConfigurationError(f"{name} must be a datetime, or seconds as time.time() gives them, not {show(moment)}")
    return moment


def age_at(now: float, name: str, since: Moment | None) -> timedelta:
    return _NO_AGE if since is None else timedelta(seconds=max(now - seconds_of(name, since), 0))


def requested_wait(error: BaseException, now: float) -> timedelta | None:
    if not isinstance(error, Retry | Defer):
        return None
    until = getattr(error, "_until", None)  # A subclass may have skipped __init__.
    return getattr(error, "after", None) if until is None else time_until(until, now)


def deciding_error(rules: Sequence[Rule], error: BaseException, now: float) -> BaseException:
    """What to decide by. For a group whose errors all ask for the same, that is the one that waits longest."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    inner = leaves(error)
    wishes = {
        (isinstance(leaf, Reject), isinstance(leaf, Defer), isinstance(leaf, Retry), first_rule(rules, leaf))
        for leaf in inner
    }
    if len(wishes) > 1 or first_rule(rules, error) < first_rule(rules, inner[0]):
        return error
    return max(inner, key=lambda leaf: (requested_wait(leaf, now) or timedelta(0), getattr(leaf, "pause", 0) is True))


def first_rule(rules: Sequence[Rule], error: BaseException, counts: Callable[[type], bool] | None = None) -> int:
    """The index of the rule that applies, or the number of rules if none does."""
    for index, rule in enumerate(rules):
        if matches(rule, error, counts):
            return index
    return len(rules)


def is_rejection(kind: type) -> bool:
    return issubclass(kind, Reject)


def may_pass(rules: Sequence[Rule], error: BaseException) -> bool:
    """Whether a decoder's error may be that of something it depends on, and not the body's."""
    if isinstance(error, Reject | UnreadableMessage):
        return False
    if isinstance(error, Retry | Defer) or any(map(_is_from_outside, causes_of(error))):
        return True
    # A rule for every exception names none, and one that allows no retry agrees that the body is bad.
    index = first_rule(rules, error, lambda kind: kind not in (Exception, BaseException))
    return index < len(rules) and (rules[index].discard or rules[index].max_attempts != 1)


def _is_from_outside(error: BaseException) -> bool:
    return isinstance(error, OSError | BrokerUnavailable) and not isinstance(error, gzip.BadGzipFile)
