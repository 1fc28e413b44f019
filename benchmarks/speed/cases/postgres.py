"""The inbox and the outbox. Here the case's server is the database."""

import functools
from collections.abc import Iterator

from benchmarks.speed.case import OURS, Case, Goal, faster
from benchmarks.speed.trial import Trial

_case = functools.partial(Case, "postgres", server_settings={"durable": True})


def cases() -> Iterator[Case]:
    trials = {
        name: Trial("ours_effects", action, count=5_000) for name, action in ((OURS, "inbox"), ("by hand", "by_hand"))
    }
    yield _case("inbox", trials, [faster(0.8, "by hand")])

    trials = {
        OURS: Trial("ours_effects", "relay", "1000", count=50_000),
        "redeliver, one key": Trial("ours_effects", "relay", "1", count=3_000),
        "publish_many": Trial("ours_effects", "publish_many", "1000", count=50_000),
    }
    yield _case("relay", trials, [faster(0.5, "publish_many")], ("rate",), units={"rate": "messages/s"})

    units = {"median": "ms from commit to handler at the median", "p99": "ms from commit to handler at p99"}
    trials = {OURS: Trial("ours_effects", "idle_relay", count=200)}
    yield _case("idle relay", trials, [Goal("p99", "<=", 50)], tuple(units), 0, units)
