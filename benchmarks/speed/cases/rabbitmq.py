from collections.abc import Iterator
from dataclasses import replace

from benchmarks.speed.case import OURS, Case, faster
from benchmarks.speed.cases._common import CALM, STORM, on_every_broker, task_queues
from benchmarks.speed.trial import Trial


def cases() -> Iterator[Case]:
    peers = task_queues(4_000, storm=False) | {"FastStream": Trial("peer_faststream", count=8_000)}
    trials = {OURS: CALM, "redeliver, quorum": replace(CALM, variant="quorum", count=20_000)}
    trials |= {"py-amqp loop": replace(CALM, contestant="plain_amqp"), **peers}
    yield Case("rabbitmq", "no-op", trials, [faster(3, *peers), faster(0.8, "py-amqp loop")])
    peers = task_queues(600, storm=True)
    trials = {OURS: STORM, "redeliver, quorum": replace(STORM, variant="quorum", count=3_000)}
    trials |= {"py-amqp loop": replace(STORM, contestant="plain_amqp"), **peers}
    yield Case("rabbitmq", "storm", trials, [faster(8, *tuple(peers)[:2]), faster(0.7, "py-amqp loop")])

    yield from on_every_broker("rabbitmq", scheduler="plain_amqp")
