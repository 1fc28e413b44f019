from collections.abc import Iterator
from dataclasses import replace

from benchmarks.speed.case import OURS, Case, faster
from benchmarks.speed.cases._common import CALM, STORM, on_every_broker


def cases() -> Iterator[Case]:
    plain = "plain loop"
    trials = {OURS: CALM, plain: replace(CALM, contestant="plain_pulsar")}
    yield Case("pulsar", "no-op", trials, [faster(0.9, plain)], rounds=2)
    trials = {OURS: STORM, plain: replace(STORM, contestant="plain_pulsar", count=800)}
    yield Case("pulsar", "storm", trials, [faster(10, plain)])

    yield from on_every_broker("pulsar", scheduler="plain_pulsar")
