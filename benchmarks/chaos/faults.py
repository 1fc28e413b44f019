"""The chaos run: each fault strikes while the workers are busy."""

import random
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import testbed

from . import workload
from .ledger import Verdict
from .rig import LEASE, Rig, Stuck, Target, assembled
from .worker import Crew

_WHILE_DOWN = 50


def _kill_worker(rig: Rig) -> None:
    rig.kill_worker(rig.busy_worker)
    rig.start_worker()


def _join(rig: Rig) -> None:
    rig.start_worker()


def _leave(rig: Rig) -> None:
    leaving = rig.busy_worker
    if len(rig.workers) == 1:
        rig.start_worker()
    rig.stop_worker(leaving)
    rig.await_stops()


def _kill_leader(rig: Rig) -> None:
    rig.cluster.leader(workload.SOURCE).kill()


def _kill_workers_node(rig: Rig) -> None:
    worker = rig.busy_worker
    rig.cluster.node_of(worker).kill()
    rig.cluster.node_of(worker)  # raises unless this worker moves; its peers could hide that it did not


def _kill_broker(rig: Rig) -> None:
    rig.server.restart()


def cut(rig: Rig) -> None:
    rig.proxy.cut()
    rig.proxy.heal()


def _black_hole(rig: Rig) -> None:
    """Leases run out and heartbeats are missed. Then what was held up arrives, stale."""
    rig.proxy.black_hole()
    time.sleep(2 * LEASE)
    rig.proxy.heal()


def _lose_replies(rig: Rig) -> None:
    """The broker takes copies and acks, but the workers never learn that it did."""
    rig.proxy.black_hole(replies_only=True)
    time.sleep(1)
    cut(rig)


FAULTS: dict[str, Callable[[Rig], None]] = {
    "worker kills": _kill_worker,
    "broker kills": _kill_broker,
    "cuts": cut,
    "black holes": _black_hole,
    "lost replies": _lose_replies,
    "leader kills": _kill_leader,
    "node kills": _kill_workers_node,
    "joins": _join,
    "leaves": _leave,
}
_FAILOVERS = ("leader kills", "node kills")


def full(target: Target) -> dict[str, int]:
    """The faults of a whole run."""
    if isinstance(target, testbed.Cluster):
        return {"leader kills": 2, "node kills": 2, "worker kills": 6, "joins": 3, "leaves": 3}
    if isinstance(target, testbed.Server):
        return {"worker kills": 20, "broker kills": 3, "cuts": 4, "black holes": 2, "lost replies": 3}
    return {"worker kills": 20, "joins": 3, "leaves": 3}


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    struck: Counter[str]
    least_work: int
    """The fewest messages that were short of their last attempt when a fault struck."""
    resent: int
    stuck: str | None
    failovers: list[float]
    """Seconds from each kill of a node until messages published after it had reached a handler."""

    @property
    def passed(self) -> bool:
        return self.verdict.passed and self.stuck is None and self.least_work > 0


def _go_on_without_the_node(rig: Rig) -> None:
    numbers = rig.publish(_WHILE_DOWN)
    rig.wait(lambda: not rig.unseen(numbers), "the workers to go on while a node is down")


def run(server: Target, folder: Path, *, messages: int, faults: Mapping[str, int], seed: int = 0) -> Outcome:
    """Run on a broker that has not seen a run before. The ledger and the workers' log are left in `folder`."""
    plan = list(Counter(faults).elements())
    random.Random(seed).shuffle(plan)
    struck: Counter[str] = Counter()
    least_work, stuck = messages, None
    failovers: list[float] = []
    with assembled(server, folder, Crew()) as rig:
        try:
            for step, fault in enumerate(plan, 1):
                target = messages * step // len(plan)
                reserved = _WHILE_DOWN if fault in _FAILOVERS else 0
                with rig.under_load(target - rig.published - reserved):
                    least_work = min(least_work, rig.work_left())
                    began = time.monotonic()
                    FAULTS[fault](rig)
                    struck[fault] += 1
                if reserved:
                    _go_on_without_the_node(rig)
                    failovers.append(time.monotonic() - began)
                    rig.cluster.recover()
            rig.drain()
        except (Stuck, testbed.BrokerUnavailable) as error:
            stuck = str(error)
        return Outcome(rig.verdict(), struck, least_work, rig.resent, stuck, failovers)
