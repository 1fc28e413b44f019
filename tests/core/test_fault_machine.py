"""A state machine drives the real engine on the virtual clock, with a fault possible at every adapter call.

The laws: nothing is lost, early, out of order or over its budget; no false verdict of `crashed`; and progress.
"""

import collections
import contextlib
import itertools
import logging
import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import redeliver
from redeliver import Breaker, BrokerUnavailable, Message, RedeliveryPolicy
from redeliver.adapter import register
from redeliver.testing import VirtualClock
from tests.core import faulty_broker

WAITS = [0.5, 4, 100]
POLICY = RedeliveryPolicy(delays=WAITS)
POISON, KILLER = 9, -1
FAULTS = [
    *faulty_broker.FAULTS,
    *(("handler", fault) for fault in ("crash", "slow", "outlive the connection", "have company", "defer")),
]
# Without a journal the broker's count is the only evidence, and it can't show what was running when a process died.
UNSEEN_DEATHS = {fault for fault in faulty_broker.FAULTS if "crash" in fault[1]}


class Death(KeyboardInterrupt):
    """It unwinds a process that has already died."""


class ProcessClock(VirtualClock):
    """Each process has a clock of its own, and all of them show the world's time."""

    def __init__(self, world):
        self.world = world

    _elapsed = property(lambda self: self.world.now, lambda self, now: setattr(self.world, "now", now))

    def time(self):
        return super().time() + self.world.skew


def pumps_of(worker):
    return [] if worker._run is None else worker._run.pumps


class World(RuleBasedStateMachine):
    @initialize(
        ordered=st.booleans(),
        breaker=st.booleans(),
        prefetch=st.sampled_from([1, 3, 32]),
        max_crashes=st.sampled_from([1, 2, 3]),
        sources=st.sampled_from(["q", "qq", "qr"]),
        bound=st.sampled_from([None, None, 2]),
        keeps_state=st.sampled_from([True, True, False]),
        batches=st.sampled_from([False, False, True]),
    )
    def start(
        self, ordered, breaker, prefetch, max_crashes=3, sources="q", bound=None, keeps_state=True, batches=False
    ):
        logging.disable(logging.ERROR)
        register("faulty", faulty_broker.Faulty)
        self.now = self.skew = self.gained = 0.0
        self.sources, self.bound, self.store = sources, bound, None
        self.keeps_state = keeps_state or ordered or bound is not None  # The broker's count needs copies.
        self.folder, self.lives = tempfile.TemporaryDirectory(), itertools.count()
        self.state_dir = Path(self.folder.name, "first")
        self.armed, self.broken, self.running, self.broker, self.workers = [], [], [], None, []
        self.failures, self.keys, self.source_of, self.handled = {}, {}, {}, set()
        self.duplicates, self.calls, self.deliveries, self.deaths = (collections.Counter() for _ in range(4))
        self.failed = collections.defaultdict(list)
        self.settings = {"ordered": ordered, "prefetch": prefetch, "policy": POLICY, "max_crashes": max_crashes}
        self.settings["breaker"] = Breaker(window=4, failure_ratio=0.75, cooldown=7) if breaker else None
        if batches:
            self.settings["batch"] = redeliver.Batch(size=min(prefetch, 3), wait=0.2)
        self.outside = redeliver.connect("faulty://", clock=ProcessClock(self), world=self)
        for source in sources:
            self.outside.declare(source)
        self.outside._adapter.dead = True  # It only publishes and reads letters, and meets no fault.

    def take_fault(self, call):
        for index, (armed_call, fault) in enumerate(self.armed):
            if armed_call == call:
                del self.armed[index]
                return fault
        return None

    def die(self):
        """The journal stays as it is at this moment, and the broker takes back all that the process held."""
        self.deaths.update(set(self.running))
        earlier, self.state_dir = self.state_dir, Path(self.folder.name, str(next(self.lives)))
        if self.keeps_state and earlier.exists():
            shutil.copytree(earlier, self.state_dir)
        self.broker._adapter.dead = True
        for consumer in self.broker._adapter.consumers:
            consumer.close()
        self.ask_to_stop()
        raise Death

    def ask_to_stop(self):
        for worker in self.workers:
            for pump in pumps_of(worker):
                pump.stop(None)

    def letters(self):
        letters = (letter for source in set(self.sources) for letter in self.outside.dead_letters(source))
        return {letter.message.id: letter for letter in letters}

    def handler(self, worker, given):
        messages = [given] if isinstance(given, Message) else given
        before = list(self.running)
        self.running += [message.id for message in messages]
        try:
            for message in messages:
                self.check_call(message)
            self.meet_fault(worker, messages)
            if any(self.failures[message.id] == KILLER for message in messages):
                self.die()
            failing = [message for message in messages if message.attempt <= self.failures[message.id]]
            for message in failing:
                self.failed[message.id, message.attempt].append(self.now + self.gained)
            if failing:
                raise ValueError
            self.handled.update(message.id for message in messages)
        finally:
            self.running = before

    def check_call(self, message):
        identity, attempt = message.id, message.attempt
        self.calls[identity] += 1
        now = self.now + self.gained  # A wall clock that jumps ahead can't be told from time that has passed.
        if attempt > 1 and not any(now >= at + WAITS[attempt - 2] - 1e-5 for at in self.failed[identity, attempt - 1]):
            self.broken.append(f"attempt {attempt} of {identity} was early")
        if self.is_behind_its_key(identity):
            self.broken.append(f"{identity} overtook a message of its key")

    def is_behind_its_key(self, identity):
        if not self.settings["ordered"] or self.keys[identity] is None:
            return False
        line = [other for other in self.keys if self.keys[other] == self.keys[identity]]
        earlier = {other for other in line[: line.index(identity)] if self.source_of[other] == self.source_of[identity]}
        return bool(earlier - self.handled - set(self.letters()))

    def meet_fault(self, worker, messages):
        fault = self.take_fault("handler")
        if fault == "crash":
            self.die()
        elif fault == "defer":
            self.duplicates.update(message.id for message in messages)
            raise redeliver.Defer(3, pause=True)
        elif fault == "have company" and len(self.running) == len(messages):
            self.clock.run(*(other for other in self.workers if other is not worker), seconds=0)
        elif fault is not None:  # The pump goes on meanwhile, as it does beside a real lane.
            self.armed += [("keep_alive", "disconnect")] * (fault == "outlive the connection")
            for _ in range(4):
                self.clock.advance(0.5)
                pumps_of(worker)[0].step(patient=False)
        if self.broker._adapter.dead:
            raise Death

    def add_worker(self, source):
        def handler(given):
            self.handler(worker, given)

        worker = self.broker.worker(source, handler, state_dir=self.state_dir, **self.settings)
        self.workers.append(worker)

    def work(self, seconds):
        """Run for that long, with a new process after each stop or death."""
        until = self.now + seconds
        for _ in range(500):
            with contextlib.suppress(Death, BrokerUnavailable):  # The latter only at the start.
                if self.broker is None:
                    self.now += 0.01
                    self.clock = ProcessClock(self)
                    self.broker = redeliver.connect("faulty://", clock=self.clock, world=self)
                    for source in self.sources:
                        self.add_worker(source)
                self.clock.run(*self.workers, seconds=0)
                while self.all_alive() and self.now < until - 1e-3:
                    self.clock.run(*self.workers, seconds=min(until - self.now, max(self.now, 50)))
                if self.all_alive():
                    return
            self.stop()
        raise AssertionError("the process dies for ever")

    def all_alive(self):
        return all(worker.health().alive for worker in self.workers)

    @rule(
        failures=st.lists(st.sampled_from([POISON, 1, 0, 3, 0, KILLER]), max_size=4),
        key=st.sampled_from([None, *"ab"]),
        faults=st.lists(st.sampled_from(FAULTS), min_size=1, max_size=3) | st.just([]),
        seconds=st.sampled_from([2, 0, 0.3, 40]),
    )
    def publish_and_run(self, failures, key, faults, seconds):
        for count in failures:
            identity = str(len(self.keys))
            self.failures[identity], self.keys[identity] = count, key
            self.source_of[identity] = source = self.sources[len(self.keys) % len(self.sources)]
            self.outside.publish(source, b"", id=identity, key=key)
        self.armed += [fault for fault in faults if self.keeps_state or fault not in UNSEEN_DEATHS]
        self.work(seconds)

    @rule(times=st.sampled_from([2, 8]))
    def deploy(self, times):
        """Each of these workers is stopped just after it has taken its first messages."""
        self.publish_and_run([0], None, [("received", "stop")] * times, 2)

    @rule(seconds=st.sampled_from([-3600, -2, 2, 3600]))
    def jump_the_clock(self, seconds):
        if self.keeps_state:  # The broker's count is trusted by comparing the times of two processes.
            self.skew += seconds
            self.gained += max(seconds, 0)

    @rule()
    def crash(self):
        if self.broker is not None and self.keeps_state:
            with contextlib.suppress(Death):
                self.die()
            self.stop()

    @rule()
    def stop(self):
        if self.broker is not None:
            for worker in self.workers * 2:
                with contextlib.suppress(Death):
                    worker.stop()
            self.broker.close()
        self.broker, self.workers = None, []

    @rule()
    def ready_means_that_work_goes_on(self):
        self.armed.clear()
        self.work(200)
        if all(worker.health().ready for worker in self.workers):
            untouched = set(self.keys) - set(self.calls) - set(self.letters())
            assert [identity for identity in untouched if not self.is_behind_its_key(identity)] == []

    @invariant()
    def nothing_is_broken(self):
        assert self.broken == []
        if self.settings["breaker"] is None and "batch" not in self.settings:  # Probes and halves are uncharged.
            for identity, calls in self.calls.items():
                budget = min(max(self.failures[identity], 0) + 1, POLICY.max_attempts)
                assert calls <= budget * (1 + self.duplicates[identity])
        assert all(attempt <= POLICY.max_attempts for _, attempt in self.failed)

    @invariant()
    def no_verdict_is_false(self):
        for identity, letter in self.letters().items():
            if letter.reason == "crashed":
                assert self.deaths[identity] >= self.settings["max_crashes"], f"{identity} was falsely condemned"
            else:
                assert self.failures[identity] == POISON

    def teardown(self):
        if not hasattr(self, "outside"):
            return
        try:
            self.armed.clear()
            for _ in range(20):  # Time can run out just as a process dies.
                self.work(10 * 86400 if self.settings["breaker"] else 7200)
                if not any(worker.health().held for worker in self.workers):
                    break
            self.nothing_is_broken()
            self.no_verdict_is_false()
            assert set(self.keys) - self.handled - set(self.letters()) == set(), "there was no progress"
            assert [worker.health().held for worker in self.workers] == [0] * len(self.sources)
        finally:
            self.stop()
            self.folder.cleanup()
            logging.disable(logging.NOTSET)


TestFaults = World.TestCase
TestFaults.settings = settings(
    max_examples=int(os.environ.get("REDELIVER_TEST_EXAMPLES", "200")), stateful_step_count=20
)


def test_a_key_waits_until_its_quarantined_message_is_stored():
    """A history that the machine found."""
    world = World()
    world.start(ordered=True, breaker=False, prefetch=3)
    world.publish_and_run([0, 0], "a", [("handler", "crash")] * 3 + [("send", "refuse")] * 2, 40)
    assert [letter.reason for letter in world.letters().values()] == ["crashed"]
    world.teardown()
