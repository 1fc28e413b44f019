"""A handler hangs, defers its message, or takes a batch."""

from collections.abc import Sequence

from redeliver import Batch, Defer, Event, Message, RedeliveryPolicy
from redeliver_contracts._behaviour import as_named, numbered, waits
from redeliver_contracts._guarantees import DEAD_LETTERED, NEVER_EARLY, NO_LOSS
from redeliver_contracts._rig import Rig
from redeliver_contracts._run import CLOCK_SLACK


class ServiceFeatures:
    def test_a_hung_handler_times_out_and_its_message_is_retried(self, rig: Rig) -> None:
        queue, gate = rig.queue(waits(0)), rig.gate()
        queue.publish("hangs")
        run = queue.start(lambda message: gate.wait(), timeout=0.3)
        run.expect("dead_letter", 1, "a message is copied and acked while its abandoned handler still runs")
        gate.set()
        run.stop()
        (letter,) = queue.expect_letters(["hangs"], DEAD_LETTERED)
        rig.equal((letter.attempts, letter.error_type), (2, "redeliver.HandlerTimeout"), "a timeout spends an attempt")

    def test_a_deferred_message_keeps_its_attempt_and_its_age(self, rig: Rig) -> None:
        def defer(message: Message) -> None:
            raise Defer(0.2)

        queue = rig.queue(RedeliveryPolicy(initial_delay=0.1, max_attempts=2, max_age=1))
        queue.publish("deferred")
        run = queue.start(defer)
        guarantee = "every header of the library is stored, also one that a later release adds, so a deferral expires"
        run.expect("dead_letter", 1, guarantee, extra=1)
        rig.equal(set(run.attempts("deferred")), {1}, "a deferral spends no attempt")
        for before, after in zip(run.calls, run.calls[1:], strict=False):
            waited = after.started - before.started
            rig.check(waited >= 0.2 - CLOCK_SLACK, NEVER_EARLY, f"it came after {waited:.3f} s of 0.2 s")
        rig.equal(queue.expect_letters(["deferred"])[0].reason, "expired", guarantee)

    def test_one_bad_message_in_a_batch_is_the_only_dead_letter(self, rig: Rig) -> None:
        def handle(messages: Sequence[Message]) -> None:
            for message in messages:
                as_named(message)

        def ended() -> list[str]:
            return sorted(one.message.id for one in events[:] if one.message and one.kind in ("handled", "dead_letter"))

        queue, events = rig.queue(waits(0)), list[Event]()
        ids = [*numbered("healthy", 20), "poison", *numbered("sound", 19)]
        queue.publish_all(ids)
        settings = {"state_dir": rig.state_dir, "on_event": events.append, **queue.arguments}
        with rig.broker.worker(queue.name, handle, batch=Batch(size=20, wait=0.2), **settings):
            rig.wait(lambda: len(ended()) >= len(ids), NO_LOSS, lambda: f"only {ended()}")
        rig.equal(ended(), ids, "each message of a batch ends once")
        queue.expect_letters(["poison"], "only the failing message of a batch is dead-lettered")
        queue.expect_empty()
