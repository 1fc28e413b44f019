"""Rolling restarts: workers stop cleanly, two at a time, while their replacements already run."""

from dataclasses import dataclass
from pathlib import Path

from .ledger import Verdict
from .rig import Stuck, Target, assembled
from .worker import Crew

# Slow handlers leave most of a prefetch unstarted, so each stop gives the same messages back again.
# No process dies here, so even the strictest `max_crashes` must condemn nothing.
_CREW = Crew(handler_seconds=0.5, max_crashes=1)
_LEAST_STOPS = 6


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    stops: int
    stuck: str | None

    @property
    def passed(self) -> bool:
        return self.verdict.passed and self.stuck is None and self.stops >= _LEAST_STOPS


def run(target: Target, folder: Path, *, messages: int, stops: int = 50) -> Outcome:
    """Replace workers until `stops` have stopped, or no message is left to give back."""
    stopped, stuck = 0, None
    with assembled(target, folder, _CREW) as rig:
        try:
            numbers = rig.publish(messages)
            while stopped < stops and rig.unseen(numbers):
                for oldest in list(rig.workers)[:2]:
                    rig.start_worker()
                    rig.stop_worker(oldest)
                    stopped += 1
                rig.await_stops()
            rig.drain()
        except Stuck as error:
            stuck = str(error)
        return Outcome(rig.verdict(), stopped, stuck)
