"""Handlers that take a list."""

import collections
import json

import pytest

from redeliver import Batch, Breaker, ConfigurationError, Listener, Message, RedeliveryPolicy, Reject
from tests.core.helpers import raising, until


@pytest.fixture(params=["plain", "async"])
def as_kind(request):
    def awaited(handler):
        async def wrapper(messages):
            handler(messages)

        return wrapper

    return awaited if request.param == "async" else lambda handler: handler


def test_a_batch_goes_when_it_is_full_or_has_waited(broker, clock, as_kind):
    calls = []
    handler = as_kind(lambda messages: calls.append((type(messages), len(messages), clock.elapsed)))
    worker = broker.worker("q", handler, batch=Batch(size=500, wait="2s"))
    broker.publish_many("q", [b""] * 1200)
    clock.run(worker, seconds=1)
    broker.publish_many("q", [b""] * 50)
    clock.run(worker)
    assert calls == [(list, 500, 0), (list, 500, 0), (list, 250, 2)]


@pytest.mark.parametrize(("error", "reason", "attempts"), [(ValueError, "exhausted", 4), (Reject, "rejected", 1)])
def test_one_bad_row_in_500(broker, clock, as_kind, error, reason, attempts):
    stored, failures = [], []

    def insert(messages):
        if any(message.value == 137 for message in messages):
            raise error
        stored.extend((message.value, message.attempt) for message in messages)

    broker.publish_many("q", map(str, range(500)))
    listener = Listener(as_kind(insert), decode=json.loads, on_error=failures.append)
    worker = broker.worker("q", listener, batch=Batch(size=500), breaker=Breaker())
    clock.run(worker)
    assert stored == [(number, 1) for number in range(500) if number != 137]
    assert [(x.message.body, x.reason, x.attempts) for x in broker.dead_letters("q")] == [(b"137", reason, attempts)]
    assert [failure.message.value for failure in failures] == [137] * attempts


def test_a_batch_goes_on_without_an_unreadable_body(broker, clock, as_kind):
    calls, failures = [], []
    broker.publish_many("q", [b"1", b"{", b"3"])
    listener = Listener(as_kind(calls.append), decode=json.loads, on_error=failures.append)
    clock.run(broker.worker("q", listener, batch=Batch(size=3)))
    assert [[message.value for message in messages] for messages in calls] == [[1, 3]]
    assert [(failure.message.body, failure.action) for failure in failures] == [(b"{", "dead_letter")]
    assert [(letter.message.body, letter.reason) for letter in broker.dead_letters("q")] == [(b"{", "undecodable")]


def test_a_batch_that_fails_as_a_whole_costs_each_message_one_attempt(broker, clock):
    attempts = collections.Counter()

    def handler(messages):
        if not clock.elapsed:
            raise OSError
        attempts.update(message.attempt for message in messages)

    broker.publish_many("q", [b""] * 50)
    clock.run(broker.worker("q", handler, batch=Batch(size=50)))
    assert attempts == {2: 50}


def test_the_breaker_sees_an_outage_behind_batches(broker, clock):
    calls = []

    def handler(messages):
        calls.append(len(messages))
        if clock.elapsed < 600:
            raise OSError

    broker.publish_many("q", [b""] * 2000)
    worker = broker.worker("q", handler, batch=Batch(size=500), breaker=Breaker())
    clock.run(worker, seconds=599)
    assert (worker.health().paused, worker.health().retried, len(calls) < 50) == (True, 9, True)
    clock.run(worker)
    assert (worker.health().handled, worker.health().dead_lettered) == (2000, 0)


def test_batches_keep_each_keys_order_across_threads(live):
    done, failed = collections.defaultdict(list), set()

    def handler(messages):
        if bad := {m.id for m in messages if int(m.body) % 7 == 0 and m.attempt == 1}:
            failed.update(bad)
            raise ValueError
        for message in messages:
            done[message.key].append(int(message.body))

    live.publish_many("q", [Message(b"%d" % number, key=key) for number in range(50) for key in "abcdef"])
    settings = {"ordered": True, "concurrency": 2, "policy": RedeliveryPolicy(delays=[0.001])}
    with live.worker("q", handler, batch=Batch(size=4, wait=0.01), **settings) as worker:
        until(lambda: worker.health().handled == 300)
    assert (list(done.values()), worker.health().retried) == ([list(range(50))] * 6, len(failed))


def test_a_stop_gives_an_unfilled_batch_back(broker, clock):
    calls = []
    broker.publish_many("q", [b""] * 3)
    for seconds in (1, 60):
        worker = broker.worker("q", calls.append, batch=Batch(size=10, wait=60))
        clock.run(worker, seconds=seconds)
        worker.stop()
    assert [[message.attempt for message in messages] for messages in calls] == [[1, 1, 1]]


def test_outside_a_worker_each_message_of_a_failed_list_is_reported():
    failures = []
    with pytest.raises(KeyError):
        Listener(raising(KeyError()), decode=json.loads, on_error=failures.append)([Message(b"1"), Message(b"2")])
    assert [failure.message.value for failure in failures] == [1, 2]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (lambda: {"batch": Batch(size=0)}, "size"),
        (lambda: {"batch": Batch(wait="long")}, "wait"),
        (lambda: {"batch": 500}, "must be a Batch"),
        (lambda: {"batch": Batch(size=500), "prefetch": 100}, "500 or more"),
        (lambda: {"batch": Batch(size=500), "concurrency": 100}, "at most"),
    ],
)
def test_a_senseless_batch_is_refused(broker, settings, words):
    with pytest.raises(ConfigurationError, match=words):
        broker.worker("q", print, **settings())


@pytest.mark.parametrize("bodies", [[b"{"], [b"{", b"{"], [b"{", b"1"]])
def test_an_unreadable_body_is_dead_lettered_however_short_its_batch(broker, clock, as_kind, bodies):
    failures = []
    listener = Listener(as_kind(lambda _: None), decode=json.loads, on_error=failures.append)
    broker.publish_many("q", bodies)
    worker = broker.worker("q", listener, batch=Batch())
    clock.run(worker)
    bad = bodies.count(b"{")
    assert [letter.reason for letter in broker.dead_letters("q")] == ["undecodable"] * bad
    assert ([failure.action for failure in failures], worker.health().handled) == (
        ["dead_letter"] * bad,
        len(bodies) - bad,
    )


@pytest.mark.parametrize("count", [1, 2])
def test_a_listener_that_a_batch_handler_calls_with_other_messages_raises_as_usual(broker, clock, count):
    inner = Listener(lambda _: None, decode=json.loads)
    broker.publish_many("q", [b"{"] * count)
    policy = RedeliveryPolicy(max_attempts=1)
    clock.run(broker.worker("q", lambda ms: inner([Message(m.body) for m in ms]), batch=Batch(), policy=policy))
    assert [letter.reason for letter in broker.dead_letters("q")] == ["exhausted"] * count
