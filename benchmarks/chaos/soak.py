"""The leak check: one worker, many deliveries, many reconnects."""

from dataclasses import dataclass
from pathlib import Path

import psutil

import testbed

from .faults import cut
from .ledger import Verdict
from .rig import Rig, assembled
from .worker import Crew

# Allocators keep what a burst needed. Over 200,000 deliveries, this much is 42 bytes each: less than one object.
_MEMORY_SLACK = 8 * 2**20
_WARM_UP_ROUNDS = 5


@dataclass(frozen=True)
class Usage:
    deliveries: int
    connections: int
    """All that the worker has opened so far."""
    rss: int
    threads: int
    descriptors: int


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    before: Usage
    after: Usage

    @property
    def passed(self) -> bool:
        return (
            self.verdict.passed
            and self.after.rss <= self.before.rss + _MEMORY_SLACK
            and self.after.threads <= self.before.threads
            and self.after.descriptors <= self.before.descriptors
        )


def _usage_after(rig: Rig, rounds: int, size: int) -> Usage:
    for _ in range(rounds):
        with rig.under_load(size):
            cut(rig)
    # Connections that open on demand are then open in both readings.
    with rig.under_load(100):
        pass
    rig.drain()
    worker = psutil.Process(*rig.workers)
    rss = worker.memory_info().rss
    return Usage(rig.ledger.calls.total(), rig.proxy.accepted, rss, worker.num_threads(), worker.num_fds())


def run(server: testbed.Server, folder: Path, *, deliveries: int, reconnects: int) -> Outcome:
    # Retries make 1.21 deliveries of a message.
    size = deliveries * 100 // 120 // reconnects
    with assembled(server, folder, Crew(size=1, handler_seconds=0)) as rig:
        before = _usage_after(rig, _WARM_UP_ROUNDS, size)
        after = _usage_after(rig, reconnects, size)
        return Outcome(rig.verdict(), before, after)
