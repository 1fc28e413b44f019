from collections.abc import Iterator
from dataclasses import replace

from benchmarks.speed.case import OURS, Case, Goal, faster
from benchmarks.speed.cases._common import CALM, STORM, on_every_broker, peers_prefetch, stages, task_queues
from benchmarks.speed.trial import Trial


def cases() -> Iterator[Case]:
    peers = task_queues(4_000, storm=False) | {"FastStream": Trial("peer_faststream", count=8_000)}
    trials = {OURS: CALM, "redeliver, quorum": replace(CALM, variant="quorum", count=20_000)}
    trials |= {"py-amqp loop": replace(CALM, contestant="plain_amqp"), **peers}
    yield Case("rabbitmq", "no-op", trials, [faster(5, *peers), faster(0.8, "py-amqp loop")])
    yield peers_prefetch("rabbitmq", peers)
    peers = task_queues(600, storm=True)
    trials = {OURS: STORM, "redeliver, quorum": replace(STORM, variant="quorum", count=3_000)}
    trials |= {"py-amqp loop": replace(STORM, contestant="plain_amqp"), **peers}
    yield Case("rabbitmq", "storm", trials, [faster(8, *tuple(peers)[:2]), faster(0.7, "py-amqp loop")])

    slow = Trial("ours_sharing", variant="quorum", count=32)
    trials = {OURS: slow, "prefetch=1": replace(slow, prefetch=1)}
    yield Case("rabbitmq", "slow handlers", trials, [faster(0.7, "prefetch=1")], ("rate",))

    yield from on_every_broker("rabbitmq", scheduler="plain_amqp")
    yield from _across_a_network()


def _across_a_network() -> Iterator[Case]:
    ours, threaded = Trial("ours_distant", "apublish", "200", count=40_000), "redeliver, 200 threads"
    trials = {OURS: ours, threaded: replace(ours, action="publish")}
    trials["aio-pika"] = replace(ours, contestant="peer_aio_pika", count=15_000)
    goals = [faster(1.5, "aio-pika"), Goal("rate", ">=", 1, ("aio-pika",), threaded)]
    yield Case("rabbitmq", "publishers", trials, goals, units={"rate": "confirmed publishes/s"})

    calm = Trial("ours_distant", count=60_000)
    by_hand = {f"prefetch={prefetch}": replace(calm, prefetch=prefetch) for prefetch in (200, 1000, 4000)}
    yield Case("rabbitmq", "distant no-op", {OURS: calm, **by_hand}, [faster(0.7, *by_hand)])

    trials = {OURS: replace(calm, variant="failing"), "no failures": calm}
    yield Case("rabbitmq", "tenth fails", trials, [faster(0.7, "no failures")])
    yield stages("rabbitmq", {"no-op": CALM, "tenth fails": replace(trials[OURS], count=CALM.count)})

    limits = {"start": 1, "threads": 100, "descriptors": 300, "idle": 2.3}
    goals = [Goal(metric, "<=", bound) for metric, bound in limits.items()]
    units = {"start": "s to start", "threads": "threads", "descriptors": "descriptors"}
    trials = {OURS: Trial("ours_distant", "idle", "quorum")}
    yield Case("rabbitmq", "50 idle sources", trials, goals, tuple(limits), 0, units)
