"""The worker on the virtual clock: attempts, waits and dead letters."""

import asyncio
import json
import socket
import sys
from datetime import timedelta

import attrs
import pytest

from redeliver import Listener, RedeliveryPolicy, Reject, Retry, Rule
from tests.core.helpers import Recorder, raising

ONCE = RedeliveryPolicy(max_attempts=1)


def test_three_hours_of_retries_then_a_dead_letter(broker, clock):
    handler, failures = Recorder(clock), []
    policy = RedeliveryPolicy(initial_delay="1h", multiplier=2, max_attempts=3)
    worker = broker.worker("orders", Listener(handler, on_error=failures.append), policy=policy, subscription="audit")
    sent = broker.publish("orders", b"\xff", headers={"tenant": "é"}, key="42", content_type="x/y")
    clock.run(worker)

    assert handler.times == [0, 3600, 10800]
    assert [(f.action, f.delay) for f in failures] == [
        ("retry", timedelta(hours=1)),
        ("retry", timedelta(hours=2)),
        ("dead_letter", None),
    ]
    assert [message.last_error for message in handler.messages] == [None, "ValueError: no", "ValueError: no"]
    (letter,) = broker.dead_letters("orders", subscription="audit")
    for m in (*handler.messages, letter.message):
        assert (m.id, m.body, m.headers, m.key, m.content_type) == (sent, b"\xff", {"tenant": "é"}, "42", "x/y")
        assert (m.source, m.subscription) == ("orders", "audit")
    assert (letter.attempts, letter.reason, letter.host) == (3, "exhausted", socket.gethostname())
    assert (letter.error_type, letter.error_message) == ("ValueError", "no")
    assert letter.failed_at - letter.first_failed_at == timedelta(hours=3)
    assert letter.call_site.endswith("in __call__")
    assert attrs.astuple(worker.health())[4:10] == (0, 0, 0, 0, 2, 1)


def test_the_clock_can_stop_half_way(broker, clock):
    handler = Recorder(clock)
    worker = broker.worker("q", handler)
    broker.publish("q", b"")
    clock.run(worker, seconds=5.9)
    assert (handler.times, clock.elapsed) == ([0, 1], 5.9)
    clock.run(worker)
    assert handler.times == [0, 1, 6, 31]


def test_async_handlers_on_the_virtual_clock(broker, clock):
    plain = Recorder(clock, lambda message: message.attempt < 3 and ValueError())

    async def handler(message):
        await asyncio.sleep(0)
        plain(message)

    worker = broker.worker("q", handler)
    broker.publish("q", b"")
    clock.run(worker)
    broker.publish("q", b"")
    asyncio.run(clock.arun(worker))
    assert plain.times == [0, 1, 6, 6, 7, 12]


@pytest.mark.parametrize(
    ("error", "policy", "times", "reason"),
    [
        (Reject("bad"), RedeliveryPolicy(), [0], "rejected"),
        (Retry(after=7), RedeliveryPolicy(max_attempts=3), [0, 7, 14], "exhausted"),
        (KeyError(), RedeliveryPolicy(rules=[Rule(on=KeyError, max_attempts=1)]), [0], "exhausted"),
        (KeyError(), RedeliveryPolicy(multiplier=1, initial_delay=10, max_age=35), [0, 10, 20, 30], "expired"),
        (SystemExit(1), RedeliveryPolicy(delays=[2]), [0, 2], "exhausted"),
        (asyncio.CancelledError(), RedeliveryPolicy(delays=[0]), [0, 0], "exhausted"),
    ],
)
def test_how_a_budget_ends(broker, clock, error, policy, times, reason):
    handler, failures = Recorder(clock, lambda _: error), []
    broker.publish("q", b"")
    clock.run(broker.worker("q", Listener(handler, on_error=failures.append), policy=policy))
    assert handler.times == times
    assert [failure.error for failure in failures] == [error] * len(times)
    assert [letter.reason for letter in broker.dead_letters("q")] == [reason]


def test_an_unreadable_body_is_dead_lettered_at_once(broker, clock):
    handler, failures = Recorder(clock, lambda _: None), []
    broker.publish_many("q", [b"{\xff", b"[1]"])
    clock.run(broker.worker("q", Listener(handler, decode=json.loads, on_error=failures.append)))
    assert [message.value for message in handler.messages] == [[1]]
    assert [failure.action for failure in failures] == ["dead_letter"]
    assert [(letter.reason, letter.message.body) for letter in broker.dead_letters("q")] == [("undecodable", b"{\xff")]


def test_a_coroutine_that_nobody_ran_is_not_acked(broker, clock):
    broker.publish("q", b"")
    clock.run(broker.worker("q", lambda _: asyncio.sleep(0), policy=ONCE))
    assert [letter.error_type for letter in broker.dead_letters("q")] == ["TypeError"]


def test_failing_hooks_change_nothing(broker, clock, caplog):
    handler = Recorder(clock)
    broker.publish("q", b"")
    listener = Listener(handler, on_error=lambda _: sys.exit("first hook"))
    clock.run(broker.worker("q", listener, on_event=raising(OSError("second hook"))))
    assert handler.times == [0, 1, 6, 31]
    assert [letter.error_message for letter in broker.dead_letters("q")] == ["no"]
    assert "first hook" in caplog.text
    assert "second hook" in caplog.text


def test_a_handler_cannot_change_the_copy(broker, clock):
    handler = Recorder(clock, lambda message: message.headers.clear() or ValueError())
    broker.publish("q", b"", headers={"a": "1"})
    clock.run(broker.worker("q", handler))
    assert [letter.message.headers for letter in broker.dead_letters("q")] == [{"a": "1"}]


def test_the_stack_trace_has_its_causes(broker, clock):
    def handler(_):
        try:
            json.loads("{")
        except ValueError as cause:
            raise ExceptionGroup("several", [KeyError("inner")]) from cause

    broker.publish("q", b"")
    clock.run(broker.worker("q", handler, policy=ONCE))
    (letter,) = broker.dead_letters("q")
    assert all(part in letter.traceback for part in ("JSONDecodeError", "direct cause", "KeyError: 'inner'"))


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


@pytest.mark.parametrize("error", [ValueError("x" * 5_000_000), ValueError("\0\ud800"), Unprintable()], ids=type)
def test_any_error_text_is_stored_and_logged(broker, clock, error, caplog):
    broker.publish("q", b"")
    clock.run(broker.worker("q", raising(error), policy=RedeliveryPolicy(delays=[1])))
    (letter,) = broker.dead_letters("q")
    assert "in handler" in letter.traceback
    for text in (letter.error_message, letter.traceback):
        assert 0 < len(text.encode()) <= 16_000
        assert "\0" not in text
    assert len(caplog.text.encode()) < 25_000


def test_a_worker_on_the_dead_letter_queue_starts_afresh(broker, clock):
    second = Recorder(clock, lambda _: None)
    broker.publish("q", b"x")
    clock.run(broker.worker("q", Recorder(clock)), broker.worker("q.dead", second))
    assert second.calls == [(b"x", 1)]
