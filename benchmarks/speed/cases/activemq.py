from collections.abc import Iterator
from dataclasses import replace

from benchmarks.speed.case import OURS, Case, faster
from benchmarks.speed.cases._common import CALM, STORM, on_every_broker


def cases() -> Iterator[Case]:
    plain = "plain loop"
    calm, storm = replace(CALM, count=8_000), replace(STORM, count=1_500)
    trials = {OURS: calm, plain: replace(calm, contestant="plain_stomp")}
    yield Case("activemq", "no-op", trials, [faster(0.8, plain)])
    trials = {OURS: storm, plain: replace(storm, contestant="plain_stomp")}
    yield Case("activemq", "storm", trials, [faster(3, plain)])

    yield from on_every_broker("activemq", scheduler="plain_stomp", count=3_000)
    yield from on_every_broker("artemis", count=3_000)
