from collections.abc import Iterator
from dataclasses import replace

from benchmarks.speed.case import OURS, Case, faster
from benchmarks.speed.cases._common import CALM, STORM, on_every_broker, peers_prefetch, stages, task_queues

# Redis as most people run it. Syncing each write would only hold back the peers, which write once a message.
SETTINGS = {"conf": "appendfsync everysec"}


def _cases() -> Iterator[Case]:
    peers = task_queues(3_000, storm=False)
    yield Case("redis", "no-op", {OURS: CALM, **peers}, [faster(8, *peers)])
    yield peers_prefetch("redis", peers)
    peers = task_queues(600, storm=True)
    yield Case("redis", "storm", {OURS: STORM, **peers}, [faster(3, *peers)])
    yield stages("redis", {"no-op": CALM})

    yield from on_every_broker("redis")


def cases() -> Iterator[Case]:
    return (replace(case, server_settings=SETTINGS) for case in _cases())
