"""The run, and the count of its charges and events."""

import json
import random
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import text
from sqlalchemy.exc import OperationalError

import redeliver
import testbed
from redeliver_sqlalchemy import metadata

from ..rig import LEASE, Stuck, Target
from . import service

FULL = {"worker kills": 12, "broker kills": 3, "database kills": 3}
_WORKERS = 2
_PATIENCE = 120


@dataclass(frozen=True)
class Outcome:
    payments: int
    charges: int
    payments_charged: int
    distinct_events: int
    payments_announced: int
    repeated_events: int
    """Deliveries of an event's id after its first. The outbox allows these."""
    dead_letters: int
    least_work_at_a_fault: int
    """The fewest payments that were sent and not yet charged when a fault struck."""

    @property
    def passed(self) -> bool:
        counts = {self.charges, self.payments_charged, self.distinct_events, self.payments_announced}
        return counts == {self.payments} and self.dead_letters == 0 and self.least_work_at_a_fault > 0


class _Shop:
    def __init__(self, target: Target, database: testbed.Server, folder: Path, *, inbox: bool) -> None:
        self._target, self._database, self._folder = target, database, folder
        self._stack = ExitStack()
        self._workers: list[subprocess.Popen[bytes]] = []
        self.events: list[tuple[str, bytes]] = []
        url = target.url if target else f"sqlite:///{folder / 'broker.db'}"
        settings = (target and testbed.chaos_settings(target.name)) or {}
        self._arguments = [url, json.dumps(settings), database.url, str(folder), "inbox" if inbox else "none"]
        self._engine = service.engine_for(database.url)
        self._stack.callback(self._engine.dispose)
        for tables in (metadata, service.charges.metadata):
            tables.drop_all(self._engine)
            tables.create_all(self._engine)
        self.broker = self._stack.enter_context(redeliver.connect(url, **settings))
        self.broker.declare(service.PAYMENTS, policy=service.POLICY)
        self._stack.enter_context(self.broker.worker(service.CHARGED, lambda m: self.events.append((m.id, m.body))))

    def close(self) -> None:
        while self._workers:
            self._end_a_worker()
        self._stack.close()

    def start_worker(self) -> None:
        command = [sys.executable, "-m", service.__name__, *self._arguments]
        with (self._folder / "workers.log").open("ab") as log:
            pipe, root = subprocess.PIPE, Path(__file__).parents[3]
            self._workers.append(subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, stderr=log))
        if b"started\n" not in (self._workers[-1].stdout or ()):
            raise Stuck("a worker could not start")

    def _end_a_worker(self) -> None:
        with self._workers.pop(0) as worker:
            worker.kill()

    def strike(self, fault: str) -> None:
        if fault == "worker kills":
            self._end_a_worker()
            self.start_worker()
        elif fault == "database kills":
            self._database.restart()
        elif self._target is not None:
            self._target.restart()

    def send_twice(self, payments: range) -> None:
        """The copies of the first half are neighbours, so that two handlers race. The others come far apart."""
        half = len(payments) // 2
        order = [*sorted([*payments[:half]] * 2), *payments[half:], *payments[half:]]
        messages = [redeliver.Message(str(number).encode(), id=f"payment-{number}") for number in order]

        def sent() -> bool:
            with suppress(redeliver.PublishError, redeliver.BrokerUnavailable):
                return bool(self.broker.publish_many(service.PAYMENTS, messages))
            return False

        self.wait(sent, "the broker to confirm")

    def ask(self, query: str) -> int:
        with suppress(OperationalError), self._engine.connect() as connection:
            return int(connection.execute(text(query)).scalar_one())
        with self._engine.connect() as connection:  # The pool has now dropped the killed database's connections.
            return int(connection.execute(text(query)).scalar_one())

    def charged(self) -> int:
        return self.ask("SELECT count(DISTINCT payment) FROM charges")

    def wait(self, condition: Callable[[], bool], what: str) -> None:
        deadline, progress = time.monotonic() + _PATIENCE, len(self.events)
        while not condition():
            if len(self.events) > progress:
                deadline, progress = time.monotonic() + _PATIENCE, len(self.events)
            if any(worker.poll() is not None for worker in self._workers):
                raise Stuck("a worker exited by itself")
            if time.monotonic() > deadline:
                raise Stuck(f"no event came for {_PATIENCE} s while waiting for {what}")
            time.sleep(0.05)

    def drain(self, payments: int) -> None:
        """Wait for every event, and then for repeats that are still under way."""
        self.wait(lambda: len({body for _, body in list(self.events)}) >= payments, "every payment's event")
        seen, quiet_since = 0, time.monotonic()

        def settled() -> bool:
            nonlocal seen, quiet_since
            try:
                stats = self.broker.stats(service.PAYMENTS, policy=service.POLICY)
            except redeliver.BrokerUnavailable:
                return False
            busy = stats.ready or stats.in_flight or stats.waiting or self.ask("SELECT count(*) FROM redeliver_outbox")
            if busy or len(self.events) > seen:
                seen, quiet_since = len(self.events), time.monotonic()
            return time.monotonic() > quiet_since + LEASE + 1

        self.wait(settled, "the last repeats")


def run(
    target: Target,
    database: testbed.Server,
    folder: Path,
    *,
    payments: int,
    faults: Mapping[str, int],
    inbox: bool = True,
    seed: int = 0,
) -> Outcome:
    plan = list(Counter(faults).elements())
    random.Random(seed).shuffle(plan)
    least_work = payments
    with closing(_Shop(target, database, folder, inbox=inbox)) as shop:
        for _ in range(_WORKERS):
            shop.start_worker()
        for step, fault in enumerate(plan):
            share = range(payments * step // len(plan), payments * (step + 1) // len(plan))
            shop.send_twice(share)
            shop.wait(lambda: shop.charged() > share[len(share) // 10], "new payments to be charged")  # noqa: B023
            least_work = min(least_work, share.stop - shop.charged())
            shop.strike(fault)
        shop.drain(payments)
        return Outcome(
            payments=payments,
            charges=shop.ask("SELECT count(*) FROM charges"),
            payments_charged=shop.charged(),
            distinct_events=len(dict(shop.events)),
            payments_announced=len({body for _, body in shop.events}),
            repeated_events=len(shop.events) - len(dict(shop.events)),
            dead_letters=sum(1 for _ in shop.broker.dead_letters(service.PAYMENTS, policy=service.POLICY)),
            least_work_at_a_fault=least_work,
        )
