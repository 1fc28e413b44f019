"""A steady flow with a share of poison and no outage, through workers that have the default breaker."""

import itertools
import random
import time
from dataclasses import dataclass
from pathlib import Path

from . import workload
from .ledger import Verdict
from .rig import Stuck, Target, assembled
from .worker import Crew

_RATE = 50
_POISON_SHARE = 0.1
_GRACE = 10
"""Seconds for a busy machine to catch up. It is well under the breaker's cooldown, so a pause still shows."""
_TO_FINISH = 100


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    behind: int
    """Messages that had not reached a handler soon after the flow ended."""
    stuck: str | None

    @property
    def passed(self) -> bool:
        return self.verdict.passed and self.stuck is None and self.behind <= self.verdict.published // 100


def _mix(messages: int, seed: int) -> list[int]:
    """Poison and healthy messages in a random order, so that poison sometimes comes close together."""
    poison = itertools.islice(filter(workload.is_poison, itertools.count()), round(messages * _POISON_SHARE))
    healthy = itertools.filterfalse(workload.failures, itertools.count())
    numbers = list(itertools.islice(itertools.chain(poison, healthy), messages))
    random.Random(seed).shuffle(numbers)
    return numbers


def run(target: Target, folder: Path, *, messages: int, seed: int = 0) -> Outcome:
    behind, stuck = 0, None
    with assembled(target, folder, Crew(breaker=True)) as rig:
        rig.numbers = _mix(messages, seed)
        try:
            began = time.monotonic()
            while rig.published < messages:
                time.sleep(max(0, began + rig.published / _RATE - time.monotonic()))
                rig.publish(min(5, messages - rig.published))
            limit = time.monotonic() + _GRACE
            rig.wait(lambda: time.monotonic() > limit or not rig.unseen(rig.numbers), "the flow", poll=0.1)
            behind = len(rig.unseen(rig.numbers))
            rig.drain(_TO_FINISH)
        except Stuck as error:
            stuck = str(error)
        return Outcome(rig.verdict(), behind, stuck)
