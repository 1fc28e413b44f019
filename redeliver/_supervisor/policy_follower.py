"""Applies each version of the policy file to the worker of one process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence

import attrs

from redeliver import Broker, BrokerUnavailable, PublishError, RedeliveryPolicy, Worker
from redeliver._letters.text import explain_error
from redeliver._policy.policy_file import PolicyFile
from redeliver._shared import hints, threads
from redeliver._supervisor.assignment import Remark, Version
from redeliver._supervisor.service import Service
from redeliver._worker.lifetime import Listening
from redeliver._worker.settings import WorkerSettings

_PASSING = (BrokerUnavailable, PublishError, OSError)
_AGAIN = 2.0


class PolicyFollower:
    """A pause or a rate holds at once. A policy is first declared on the broker, from a thread of its own."""

    def __init__(
        self, broker: Broker, worker: Worker, service: Service, report: Callable[[int, Sequence[Remark]], None]
    ) -> None:
        self._broker = broker
        self._worker = worker
        self._service = service
        self._report = report
        self._news = threading.Event()
        self._latest: Version | None = None
        self._changes: list[Remark] = []

    def start(self, versions: Sequence[Version]) -> None:
        """Call it before the worker runs. The worker was made with the first version."""
        for version in versions:
            remarks = self._apply_policies(version.file)
        self._apply_tables(version.file)
        self._report(version.number, [remark for remark in remarks if remark.kind != "changed"])
        threading.Thread(target=self._main, name="redeliver-policy", daemon=True).start()

    def offer(self, version: Version) -> None:
        self._latest, self._changes = version, self._apply_tables(version.file)
        self._news.set()

    def _main(self) -> None:
        patience = None
        while True:
            self._news.wait(patience)
            self._news.clear()
            version = self._latest
            assert version is not None
            try:
                remarks, patience = self._apply_policies(version.file), None
            except _PASSING as error:
                text = f"a new policy waits until the broker answers ({explain_error(error)})"
                remarks, patience = [Remark("refused", text)], _AGAIN
            self._report(version.number, [*self._changes, *remarks])

    def _apply_tables(self, file: PolicyFile) -> list[Remark]:
        changes = []
        for source, own in zip(self._worker._sources, self._service.own, strict=True):
            table, controls = file.table_of(own.source), source.controls
            if (rate := table.rate or own.rate) != controls.rate:
                controls.rate = rate
                limit = "no limit on its rate" if rate is None else f"a rate of {rate:g}/s in each process"
                changes.append(Remark("changed", f"{own.source} now has {limit}"))
            controls.paused = table.paused
        self._worker._wake()
        return changes

    def _apply_policies(self, file: PolicyFile) -> list[Remark]:
        def apply(pair: tuple[Listening, WorkerSettings]) -> list[Remark]:
            source, own = pair
            return list(self._apply_policy(source, file.policy_for(own.source) or own.policy or RedeliveryPolicy()))

        pairs = list(zip(self._worker._sources, self._service.own, strict=True))
        remarks = threads.side_by_side(apply, pairs, "redeliver-declare")
        return [*(remark for some in remarks for remark in some), *self._strangers(file)]

    def _apply_policy(self, source: Listening, policy: RedeliveryPolicy) -> Iterator[Remark]:
        route, name = source.route, source.route.source
        if policy == source.controls.policy:
            return
        try:
            adapter = self._broker._adapter
            if adapter.capabilities_for(route).broker_retries:
                cure = "export it to the broker, and restart that and the workers"
                yield Remark(
                    "restart", f"the broker applies the policy of {name}, so a new one needs a restart: {cure}"
                )
                return
            target = self._broker._route(name, route.subscription, policy, route.options).dead_letter
            if adapter.canonical_name(target) != adapter.canonical_name(route.dead_letter):
                text = f"the new dead_letter of {name} needs a restart; until then letters go to {route.dead_letter}"
                yield Remark("restart", text)
            policy = attrs.evolve(policy, dead_letter=route.policy.dead_letter)
            if policy == source.controls.policy:
                return
            # It makes the delay queues, and refuses what the broker could not honour.
            adapter.declare(attrs.evolve(route, policy=policy))
        except _PASSING:
            raise
        except Exception as error:
            yield Remark("refused", f"{name} keeps its policy, as the new one is refused: {explain_error(error)}")
            return
        source.controls.policy = policy
        yield Remark("changed", f"{name} now has {policy.describe()}")

    def _strangers(self, file: PolicyFile) -> Iterator[Remark]:
        """They are no mistake for sure, since services may share a file."""
        known = self._service.known_sources
        for name in (name for name in file.sources if name not in known):
            nearest = hints.nearest(name, known)
            cure = f"did you mean {nearest!r}?" if nearest else f"it reads {', '.join(known)}"
            yield Remark("unknown_source", f"the source {name!r} is ignored, as this service does not read it; {cure}")
