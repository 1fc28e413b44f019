"""Failures over time, and a policy's schedule, as numbers that a template can draw."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import timedelta

import attrs

from redeliver import RedeliveryPolicy
from redeliver_console._snapshot import Selection

BARS = 48
COLOURS = 5
_STEPS = (5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 3 * 3600, 6 * 3600, 12 * 3600, 86400)
_SHOWN_WAITS = 7


@attrs.frozen
class Bar:
    start: int
    count: int
    parts: list[tuple[int, float, float]]
    """Each cause's colour, top and height, in hundredths of the chart."""


@attrs.frozen
class Histogram:
    step: int
    peak: int
    bars: list[Bar]
    heights: dict[str, list[float]]
    """For each cause, its own bars in hundredths of its own peak."""


def histogram(selection: Selection, causes: Sequence[str], first: float, last: float) -> Histogram:
    steps = itertools.chain(_STEPS, (_STEPS[-1] * 2**power for power in itertools.count(1)))
    step = next(step for step in steps if last // step - first // step < BARS)
    axis = range(int(last // step) - BARS + 1, int(last // step) + 1)
    colours = {cause: colour for colour, cause in enumerate(causes[:COLOURS])}
    by_cause: defaultdict[str | None, Counter[int]] = defaultdict(Counter)
    by_bar: defaultdict[int, Counter[int]] = defaultdict(Counter)
    for cause, bar, count in selection.histogram(step, causes):
        by_cause[cause][bar] = count
        by_bar[bar][colours.get(cause or "", COLOURS)] += count
    peak = max((counts.total() for counts in by_bar.values()), default=1)
    bars = [Bar(bar * step, by_bar[bar].total(), _stack(by_bar[bar], peak)) for bar in axis]
    heights = {}
    for cause in causes:
        most = max(by_cause[cause].values(), default=1)
        heights[cause] = [_height(by_cause[cause][bar], most, least=12) for bar in axis]
    return Histogram(step, peak, bars, heights)


def _height(count: int, peak: int, *, least: float) -> float:
    """A single letter must still show."""
    return round(max(100 * count / peak, least), 2) if count else 0.0


def _stack(counts: Counter[int], peak: int) -> list[tuple[int, float, float]]:
    parts, top = [], 100.0
    for colour, count in sorted(counts.items(), reverse=True):
        height = _height(counts.total(), peak, least=2) * count / counts.total()
        top -= height
        parts.append((colour, round(top, 2), round(height, 2)))
    return parts


@attrs.frozen
class Schedule:
    errors: Sequence[str]
    """The errors of its rule, or none for the policy's own."""

    policy: RedeliveryPolicy
    waits: list[timedelta]
    goes_on: bool


def schedules(policy: RedeliveryPolicy) -> list[Schedule]:
    found = []
    for errors, applied in [
        ((), attrs.evolve(policy, rules=())),
        *((rule.on, policy.for_rule(rule)) for rule in policy.rules),
    ]:
        waits = list(itertools.islice(applied.schedule(), _SHOWN_WAITS + 1))
        found.append(Schedule(errors, applied, waits[:_SHOWN_WAITS], len(waits) > _SHOWN_WAITS))
    return found
