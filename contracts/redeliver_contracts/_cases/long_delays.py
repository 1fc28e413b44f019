"""Messages wait: many of them, for long, or for longer than the broker can hold one."""

import time
from contextlib import closing

import pytest

from redeliver import Message, Retry
from redeliver_contracts._behaviour import numbered, outgoing, waits
from redeliver_contracts._guarantees import NEVER_EARLY, RETRIED
from redeliver_contracts._rig import Rig
from redeliver_contracts._run import CLOCK_SLACK
from redeliver_contracts._tap import id_of


class LongDelays:
    def test_the_broker_itself_holds_a_delayed_message(self, rig: Rig) -> None:
        rig.needs("delays")
        queue = rig.queue()
        early = rig.capabilities.early
        delay = min(early + 1.25, rig.capabilities.longest_delay)
        with closing(queue.consumer(1)) as consumer:
            before = time.monotonic()
            queue.publish("delayed", delay=delay)
            held = queue.take(consumer, 1, extra=delay)
            waited = time.monotonic() - before
            consumer.ack(held)
        guarantee = f"the broker holds a delay, to within the {early:g} s that Capabilities.early declares"
        rig.check(waited >= delay - early - 0.1, guarantee, f"it came after {waited:.3f} s of {delay:g} s")

    def test_waiting_retries_do_not_hold_up_fresh_messages(self, rig: Rig) -> None:
        queue = rig.queue(waits(3600))
        waiting = numbered("poison", rig.count(2000, least=40))
        queue.publish_all(waiting)
        run = queue.start(prefetch=20)
        run.expect("retry", len(waiting), "waiting retries take no room from fresh messages")
        fresh = numbered("healthy", 30)
        queue.publish_all(fresh)
        run.expect_ended(fresh, "waiting retries take no room from fresh messages")
        if rig.capabilities.delays:
            guarantee = "the broker holds the waiting retries, and the worker none"
            rig.wait(lambda: run.worker.health().held == 0, guarantee, lambda: f"{run.worker.health().held} held")
        run.stop()
        rig.equal([call for call in run.calls if call.message.attempt > 1], [], NEVER_EARLY)
        run.expect_no_duplicates()

    def test_a_short_delay_passes_a_long_one(self, rig: Rig) -> None:
        def wait_as_long_as_the_body_says(message: Message) -> None:
            if message.attempt == 1:
                raise Retry(after=float(message.body))

        queue = rig.queue()
        run = queue.start(wait_as_long_as_the_body_says)
        queue.publish("an-hour", b"3600")
        run.expect("retry", 1, RETRIED)
        queue.publish("a-moment", b"0.1")
        run.expect_ended(["a-moment"], "a short delay does not wait behind a long one")
        run.expect_schedule("a-moment", [0.1])
        rig.equal(run.attempts("an-hour"), [1], NEVER_EARLY)

    def test_a_delay_outlasts_the_lease_and_the_longest_hop(self, rig: Rig) -> None:
        hop = min(rig.capabilities.early + 1, rig.capabilities.longest_delay)
        delay = max(rig.hooks.lease, hop) + 1
        # The retry before the long one would come back meanwhile, if its ack had not ended its lease.
        queue = rig.queue(waits(0, delay))
        run = queue.through(rig.tap(short_lease=True, longest_delay=hop)).start(concurrency=2)
        queue.publish("poison")
        run.expect_schedule("poison", [0, delay])
        run.stop()
        run.expect_no_duplicates()
        queue.expect_empty()

    def test_no_delay_is_rounded_down_or_overflows(self, rig: Rig) -> None:
        rig.needs("delays")
        queue = rig.queue()
        declared = rig.adapter.capabilities_for(queue.route)
        if not declared.delays:
            pytest.skip("the adapter declares Capabilities.delays=False")
        early, longest = declared.early, min(declared.longest_delay, 30 * 86_400)
        soon = {min(early + fraction, longest) for fraction in (0.095, 0.49, 1.49)}
        delays = {f"{how} {delay:g} s": delay for how in ("send", "send_retries") for delay in {*soon, longest}}
        awaited = {id for id, delay in delays.items() if delay in soon}
        guarantee = f"a delay up to Capabilities.longest_delay is held, to within the {early:g} s of Capabilities.early"
        sent_at: dict[str, float] = {}

        def look(timeout: float = 0.02) -> bool:
            consumer.keep_alive([])
            for delivery in consumer.receive(10, timeout):
                id = str(id_of(delivery))
                waited = time.monotonic() - sent_at[id]
                rig.check(waited >= delays[id] - early - 2 * CLOCK_SLACK, guarantee, f"{id!r} came in {waited:.3f} s")
                awaited.discard(id)
                consumer.ack([delivery])
            return not awaited

        with closing(queue.consumer(10)) as consumer:
            look()
            for id in sorted(delays, key=delays.__getitem__, reverse=True):
                sent_at[id] = time.monotonic()
                rig.equal(queue.send([outgoing(id, delay=delays[id])], id.split()[0]), {id: None}, guarantee)
                look(0)
            rig.wait(look, "a delayed message comes when it is due", lambda: f"no {sorted(awaited)}", extra=max(soon))
