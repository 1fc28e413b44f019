"""The worker calls the listener that it was given, in a fresh context, and looks inside exception groups."""

import asyncio
import contextvars
import json

import pytest

from redeliver import Listener, Message, RedeliveryPolicy, Reject, Retry, Rule
from tests.core.helpers import Recorder, raising, until

TWICE = RedeliveryPolicy(delays=[3])


def subclassed(calls, handler, **arguments):
    class Counting(Listener):
        def __call__(self, message):
            calls.append(message.body)
            return super().__call__(message)

    return Counting(handler, **arguments)


def subclassed_async(calls, handler, **arguments):
    class Counting(Listener):
        async def __call__(self, message):
            calls.append(message.body)
            return await asyncio.to_thread(super().__call__, message)

    return Counting(handler, **arguments)


def in_a_function(calls, handler, **arguments):
    listener = Listener(handler, **arguments)
    return lambda message: calls.append(message.body) or listener(message)


def in_a_coroutine(calls, handler, **arguments):
    async def awaited(message):
        handler(message)

    async def wrapper(message):
        calls.append(message.body)
        await Listener(awaited, **arguments)(message)

    return wrapper


@pytest.mark.parametrize("wrap", [subclassed, subclassed_async, in_a_function, in_a_coroutine])
def test_a_wrapped_listener_has_the_same_outcomes(broker, clock, wrap):
    calls, failures = [], []
    broker.publish_many("q", [b"{", b"1"])
    listener = wrap(calls, raising(KeyError()), decode=json.loads, on_error=failures.append)
    clock.run(broker.worker("q", listener, policy=TWICE))
    assert calls == [b"{", b"1", b"1"]
    assert [(f.action, f.message.value) for f in failures] == [("dead_letter", None), ("retry", 1), ("dead_letter", 1)]
    assert [(x.reason, x.attempts) for x in broker.dead_letters("q")] == [("undecodable", 1), ("exhausted", 2)]


@pytest.mark.parametrize(("instead", "reasons"), [(None, []), (Reject(), ["rejected"])])
def test_what_leaves_the_wrapper_decides(broker, clock, instead, reasons):
    listener = Listener(raising(KeyError()), on_error=print)

    def wrapper(message):
        try:
            listener(message)
        except KeyError:
            if instead:
                raise instead from None

    broker.publish("q", b"")
    clock.run(broker.worker("q", wrapper))
    assert ([letter.reason for letter in broker.dead_letters("q")], clock.elapsed) == (reasons, 0)


def test_a_listener_that_a_handler_calls_with_another_message_is_not_the_attempt(broker, clock):
    failures = []
    inner = Listener(print, decode=json.loads, on_error=failures.append)
    broker.publish("q", b"")
    clock.run(broker.worker("q", lambda _: inner(Message(b"{")), policy=TWICE))
    assert [failure.action for failure in failures] == [None, None]
    assert [letter.reason for letter in broker.dead_letters("q")] == ["exhausted"]


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.parametrize("virtual", [False, True])
def test_each_attempt_starts_from_the_context_that_started_the_worker(broker, live, clock, kind, virtual):
    tenant, seen = contextvars.ContextVar("tenant"), []

    def plain(message):
        seen.append(tenant.get())
        tenant.set(message.id)

    async def awaited(message):
        plain(message)
        await asyncio.sleep(0)
        assert tenant.get() == message.id

    tenant.set("start")
    chosen = broker if virtual else live
    chosen.publish_many("q", [b""] * 3)
    worker = chosen.worker("q", plain if kind == "plain" else awaited)
    if virtual:
        clock.run(worker)
    else:
        with worker:
            until(lambda: worker.health().handled == 3)
    assert (seen, tenant.get()) == (["start"] * 3, "start")


def in_a_task_group(*errors):
    async def fail(error):
        raise error

    async def handler(_):
        async with asyncio.TaskGroup() as group:
            for error in errors:
                group.create_task(fail(error))

    return handler


RULES = RedeliveryPolicy(delays=[3], rules=[Rule(on=KeyError, delays=[7]), Rule(on=Exception, delays=[3])])


@pytest.mark.parametrize(
    ("errors", "ends_at", "reason", "error_type"),
    [
        ([Reject("bad")], 0, "rejected", "redeliver.Reject"),
        ([Retry(after=2), Retry(after=5)], 5, "exhausted", "redeliver.Retry"),
        ([KeyError(1), ExceptionGroup("nested", [KeyError(2)])], 7, "exhausted", "KeyError"),
        ([Reject("bad"), OSError()], 3, "exhausted", "ExceptionGroup"),
    ],
)
def test_a_group_is_judged_by_its_errors_where_they_agree(broker, clock, errors, ends_at, reason, error_type):
    failures = []
    broker.publish("q", b"")
    clock.run(broker.worker("q", Listener(in_a_task_group(*errors), on_error=failures.append), policy=RULES))
    (letter,) = broker.dead_letters("q")
    assert (clock.elapsed, letter.reason, letter.error_type) == (ends_at, reason, error_type)
    assert letter.call_site.endswith("in handler" if error_type == "ExceptionGroup" else "in fail")
    assert isinstance(failures[-1].error, ExceptionGroup)


def test_a_rule_for_the_group_itself_still_applies(broker, clock):
    handler = Recorder(clock, lambda _: ExceptionGroup("several", [KeyError()]))
    broker.publish("q", b"")
    clock.run(broker.worker("q", handler, policy=RedeliveryPolicy(rules=[Rule(on=ExceptionGroup, delays=[9])])))
    assert handler.times == [0, 9]


def test_a_subclass_may_skip_an_async_handler(broker, clock):
    class Skipping(Listener):
        def __call__(self, message):
            return super().__call__(message) if message.body else None

    async def handler(_):
        raise Reject

    broker.publish_many("q", [b"", b"1"])
    clock.run(broker.worker("q", Skipping(handler)))
    assert [letter.reason for letter in broker.dead_letters("q")] == ["rejected"]


def test_a_subclass_may_keep_its_failures_under_that_name(broker, clock):
    class Noting(Listener):
        def __init__(self, handler):
            self._failures = []
            super().__init__(handler, on_error=self._failures.append)

    broker.publish("q", b"")
    clock.run(broker.worker("q", listener := Noting(raising(Reject()))))
    assert [failure.action for failure in listener._failures] == ["dead_letter"]
