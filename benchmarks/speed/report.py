"""The results as Markdown tables and a plot."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

from benchmarks.speed.case import OURS, Case

UNITS = {
    "rate": "deliveries/s",
    "cpu": "µs of CPU each",
    "micros": "µs each",
    "resident": "MiB resident",
    "mib_per_second": "MiB/s",
    "earliest": "ms late at the earliest",
    "p99": "ms late at p99",
    "brokers_p99": "ms late at p99 for a plain client",
    "beyond": "ms later than a plain client at p99",
    "idle": "% of a core when idle",
    "growth": "MiB more memory",
    "held": "unacked",
    "late": "ms late for a fresh retry",
}


def unit(case: Case, metric: str) -> str:
    return case.units.get(metric) or UNITS[metric]


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}" if abs(value) >= 1 else f"{round(value, 2):g}"


def _values(case: Case, name: str, metric: str) -> list[float]:
    return [sample[metric] for sample in case.samples[name]]


def _figure(case: Case, name: str, metric: str) -> str:
    values = _values(case, name, metric)
    spread = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return f"{_number(statistics.median(values))}{spread} {unit(case, metric)}"


def tables(cases: Sequence[Case]) -> str:
    figures = ["| Case | Contestant | Median (lowest to highest) |", "| --- | --- | --- |"]
    goals = ["| Case | Figure | Measured | Goal | Met |", "| --- | --- | --- | --- | --- |"]
    for case in cases:
        title = f"{case.broker}, {case.name}"
        medians = {
            name: {metric: statistics.median(_values(case, name, metric)) for metric in samples[0]}
            for name, samples in case.samples.items()
        }
        for name in case.samples:
            text = "; ".join(_figure(case, name, metric) for metric in case.metrics)
            figures.append(f"| {title} | {name} | {text} |")
        for goal in case.goals:
            figure, met = goal.judge(medians)
            what = unit(case, goal.metric) + (f": {goal.subject} / {' or '.join(goal.against)}" if goal.against else "")
            verdict = "yes" if met else "**no**"
            goals.append(f"| {title} | {what} | {_number(figure)} | {goal.relation} {goal.bound:g} | {verdict} |")
    return "\n".join([*figures, "", *goals, ""])


def plot(cases: Sequence[Case], path: Path) -> None:
    races = [case for case in cases if "rate" in case.metrics and case.goals]
    if not races:
        return
    from matplotlib.figure import Figure

    rows = -(-len(races) // 2)
    figure = Figure(figsize=(10, 0.4 + 1.9 * rows), layout="constrained")
    for index, case in enumerate(races, 1):
        axes = figure.add_subplot(rows, 2, index)
        for name in reversed(case.samples):
            values = _values(case, name, "rate")
            middle = statistics.median(values)
            spread = [[middle - min(values)], [max(values) - middle]]
            axes.barh(name, middle, xerr=spread, color="#1f6feb" if name.startswith(OURS) else "#afb8c1")
        axes.set_title(f"{case.broker}, {case.name}", loc="left", fontsize=11)
        axes.locator_params(axis="x", nbins=3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("deliveries a second: median, with the lowest and highest round", fontsize=10)
    figure.savefig(path, dpi=90)
