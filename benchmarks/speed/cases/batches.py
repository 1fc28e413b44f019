from collections.abc import Iterator
from dataclasses import replace

from benchmarks.speed.case import OURS, Case, faster
from benchmarks.speed.trial import Trial


def cases() -> Iterator[Case]:
    """Across a network, 500 messages at a time go into one insert."""
    ours, loop = Trial("ours_batches", count=100_000), "py-amqp loop"
    trials = {OURS: ours, loop: replace(ours, contestant="plain_amqp_batches")}
    yield Case("rabbitmq", "batches", trials, [faster(0.8, loop)])
