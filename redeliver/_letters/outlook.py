"""What the policy would do to a letter that fails again as it did before. A letter has only its error's name."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence

from redeliver._message.records import DeadLetter
from redeliver._policy.policy import RedeliveryPolicy
from redeliver._policy.rule import Rule, is_named, loaded_as

_MOST_WAITS = 100_000


def is_discarded(policy: RedeliveryPolicy, letter: DeadLetter) -> bool:
    """Whether it is sure to be, and so to leave no letter."""
    if letter.reason in ("rejected", "undecodable", "crashed"):  # A rule for every exception spares these.
        return False
    return all(rule is not None and rule.discard for rule in _rules_for(policy, letter.error_type))


def time_to_fail(policy: RedeliveryPolicy, letters: Sequence[DeadLetter]) -> float:
    """Seconds from the first attempt until these would be letters again, by the policy or their past if that is longer.

    Their past has what the policy does not: slow handlers, waits that a handler asked for, and the workers' own policy.
    """
    rules = {rule for name in {letter.error_type for letter in letters} for rule in _rules_for(policy, name)}
    planned = max(_waits(policy if rule is None else policy.for_rule(rule)) for rule in rules)
    past = [
        (letter.failed_at - letter.first_failed_at).total_seconds()
        for letter in letters
        if letter.failed_at and letter.first_failed_at
    ]
    return max(planned, statistics.median_low(past or [0.0]))


def _rules_for(policy: RedeliveryPolicy, error_type: str | None) -> Iterator[Rule | None]:
    """All that may apply. `None` is the policy's own schedule."""
    for rule in policy.rules:
        names_it = error_type is not None and any(_covers(name, error_type) for name in rule.on)
        if names_it or rule.causes:
            yield rule
        if names_it and not rule.where:
            return
    yield None


def _covers(name: str, error_type: str) -> bool:
    if isinstance(kind := loaded_as(error_type), type):
        return is_named(name, kind.__mro__)
    return name in (error_type, error_type.rpartition(".")[2], "Exception", "BaseException")


@functools.lru_cache(maxsize=64)
def _waits(policy: RedeliveryPolicy) -> float:
    if policy.max_attempts is None and policy.max_age is not None:
        return policy.max_age.total_seconds()
    return sum(wait.total_seconds() for wait in itertools.islice(policy.schedule(), _MOST_WAITS)) * (1 + policy.jitter)
