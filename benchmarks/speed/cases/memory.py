from collections.abc import Iterator
from dataclasses import replace

from benchmarks.speed.case import OURS, Case, Goal
from benchmarks.speed.trial import Trial


def cases() -> Iterator[Case]:
    ours = Trial("ours", count=100_000)
    trials = {OURS: ours, "async": replace(ours, variant="async")}
    trials["Dramatiq, stub broker"] = Trial("peer_dramatiq", variant="1", count=10_000)
    goals = [Goal("micros", "<=", 10), Goal("micros", "<=", 3, (OURS,), "async")]
    yield Case("memory", "engine", trials, goals, ("micros", "cpu"), 4)
