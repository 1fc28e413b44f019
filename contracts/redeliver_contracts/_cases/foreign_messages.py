"""A message can't be decoded, comes from another producer, or has garbled headers."""

from redeliver.adapter import Header
from redeliver_contracts._behaviour import fail, numbered, waits
from redeliver_contracts._guarantees import DEAD_LETTERED, INTACT
from redeliver_contracts._rig import Rig

_GARBLED = [
    {Header.FAILURES: "many"},
    {Header.FAILURES: "-7"},
    {Header.FAILURES: "9" * 40},
    {Header.FAILURES: "1", Header.FIRST_FAILED_AT: "yesterday"},
    {Header.DUE: "soon", Header.DELAY: "nan"},
    {Header.DUE: "9" * 14, Header.DELAY: "100"},
]


class ForeignMessages:
    def test_an_undecodable_body_is_dead_lettered_at_once(self, rig: Rig) -> None:
        queue = rig.queue(waits(3600))
        queue.publish("undecodable", b"\xff\xfe\0{")
        queue.publish("healthy", b"text")
        run = queue.start(decode=bytes.decode)
        run.expect_ended(["undecodable", "healthy"], "an undecodable body is dead-lettered, and the worker goes on")
        rig.equal([call.message.value for call in run.calls], ["text"], "the handler gets decoded bodies only")
        (letter,) = queue.expect_letters(["undecodable"])
        rig.equal((letter.reason, letter.message.body), ("undecodable", b"\xff\xfe\0{"), INTACT)

    def test_another_producers_message_is_retried_under_one_id(self, rig: Rig) -> None:
        queue = rig.queue(waits(0.05, 0))
        queue.write(b"\xffforeign", {"origin": "elsewhere"})
        run = queue.start(fail)
        run.expect("dead_letter", 1, DEAD_LETTERED)
        id = run.calls[0].id
        rig.equal([call.id for call in run.calls], [id] * 3, "a message has one id on all attempts")
        run.expect_schedule(id, [0.05, 0])
        got = queue.expect_letters([id])[0].message
        rig.equal((got.body, dict(got.headers)), (b"\xffforeign", {"origin": "elsewhere"}), INTACT)

    def test_garbled_headers_neither_crash_nor_loop(self, rig: Rig) -> None:
        queue = rig.queue(waits(0))
        ids = numbered("poison", len(_GARBLED))
        for id, headers in zip(ids, _GARBLED, strict=True):
            queue.write(b"body", {Header.ID: id, **headers})
        run = queue.start()
        guarantee = "a garbled header costs at most a fresh budget"
        run.expect_ended(ids, guarantee)
        for id, headers in zip(ids, _GARBLED, strict=True):
            rig.check(1 <= len(run.attempts(id)) <= 2, guarantee, f"attempts {run.attempts(id)} with {headers}")
        queue.expect_letters(ids)

    def test_another_writers_letter_is_listed_and_left_alone(self, rig: Rig) -> None:
        queue = rig.queue(waits())
        queue.bury(["poison"])
        queue.write(b"foreign", {}, queue.route.dead_letter)
        guarantee = "a letter that names no source is listed, and removed only on request"
        reasons = {letter.message.body: letter.reason for letter in queue.letters(2, guarantee)}
        rig.equal(reasons, {b"body": "exhausted", b"foreign": "unknown"}, guarantee)
        rig.equal((queue.dead_letters().purge(), queue.dead_letters().purge(include_foreign=True)), (1, 1), guarantee)

    def test_an_unreadable_message_is_dead_lettered_and_the_worker_goes_on(self, rig: Rig) -> None:
        write_unreadable = rig.fixture("write_unreadable")
        queue = rig.queue(waits(3600))
        write_unreadable(queue.name)
        queue.publish("healthy")
        run = queue.start()
        guarantee = "what the adapter can't read is handed over with Delivery.unreadable set, not raised or dropped"
        run.expect_ended(["healthy"], guarantee)
        run.expect("dead_letter", 1, guarantee)
        rig.equal([call.id for call in run.calls], ["healthy"], guarantee)
        rig.equal(len(queue.letters(1, guarantee)), 1, guarantee)
