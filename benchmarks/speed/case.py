"""A case: the trials that are compared, and the goals that their figures are held to."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from benchmarks.speed.trial import Trial

OURS = "redeliver"
_COMPARE = {">=": operator.ge, "<=": operator.le}


@dataclass(frozen=True)
class Goal:
    """`metric` of `subject`, alone or as a ratio to the best of `against`, must be `relation` to `bound`."""

    metric: str
    relation: str
    bound: float
    against: tuple[str, ...] = ()
    subject: str = OURS

    def judge(self, medians: dict[str, dict[str, float]]) -> tuple[float, bool]:
        figure = medians[self.subject][self.metric]
        if self.against:
            figure /= (max if self.relation == ">=" else min)(medians[name][self.metric] for name in self.against)
        return figure, bool(_COMPARE[self.relation](figure, self.bound))


@dataclass(frozen=True)
class Case:
    broker: str
    name: str
    trials: dict[str, Trial]
    goals: list[Goal]
    metrics: tuple[str, ...] = ("rate", "cpu")
    rounds: float = 1
    """As a share of the rounds asked for: quick, noisy cases get more, and slow ones fewer."""

    units: Mapping[str, str] = field(default_factory=dict)
    """How to print the metrics that only this case has."""

    server_settings: Mapping[str, Any] = field(default_factory=dict)
    """For `testbed.start`."""

    samples: dict[str, list[dict[str, float]]] = field(default_factory=dict)


def faster(times: float, *against: str) -> Goal:
    return Goal("rate", ">=", times, against)
