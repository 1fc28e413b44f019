"""`Defer` and `rate`."""

import collections
import http.server
import itertools
import pickle
import threading
import time
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from redeliver import Batch, Breaker, ConfigurationError, Defer, Listener, Message, RedeliveryPolicy, Retry
from tests.core.helpers import Recorder, until


@pytest.mark.parametrize("ordered", [False, True])
def test_a_deferral_is_uncharged_unreported_and_unseen_by_the_breaker(broker, clock, ordered):
    handler = Recorder(clock, lambda m: ValueError("no") if m.attempt == 1 else clock.elapsed < 100 and Defer("10s"))
    failures, events = [], []
    broker.publish("q", b"", key="k")
    settings = {"breaker": Breaker(window=4), "ordered": ordered, "on_event": events.append}
    clock.run(broker.worker("q", Listener(handler, on_error=failures.append), **settings))
    assert handler.times == [0, *range(1, 102, 10)]
    assert {(message.attempt, message.last_error) for message in handler.messages[1:]} == {(2, "ValueError: no")}
    assert len(failures) == 1
    assert [event.kind for event in events] == ["connected", "retry", *["deferred"] * 10, "handled"]


@pytest.mark.parametrize(("policy", "hours"), [(RedeliveryPolicy(), 24), (RedeliveryPolicy(max_age="3h"), 3)])
@pytest.mark.parametrize("ordered", [False, True])
def test_deferrals_end_as_expired(broker, clock, policy, hours, ordered):
    handler, failures = Recorder(clock, lambda _: Defer("1h")), []
    broker.publish("q", b"", key="k")
    clock.run(broker.worker("q", Listener(handler, on_error=failures.append), policy=policy, ordered=ordered))
    (letter,) = broker.dead_letters("q")
    assert (letter.reason, letter.attempts, clock.elapsed) == ("expired", 1, hours * 3600)
    assert [failure.action for failure in failures] == ["dead_letter"]
    broker.dead_letters("q").redrive()
    clock.run(broker.worker("q", handler, policy=policy))
    assert clock.elapsed == 2 * hours * 3600


@pytest.mark.parametrize(("pause", "second_at"), [(False, 0), (True, 5)])
def test_a_pause_holds_the_other_messages(broker, clock, pause, second_at):
    handler = Recorder(clock, lambda m: m.body == b"1" and clock.elapsed < 5 and Defer(5, pause=pause))
    broker.publish_many("q", [b"1", b"2"])
    worker = broker.worker("q", handler)
    clock.run(worker, seconds=1)
    assert worker.health().paused is pause
    clock.run(worker)
    assert sorted(zip(handler.calls, handler.times, strict=True)) == [
        ((b"1", 1), 0),
        ((b"1", 1), 5),
        ((b"2", 1), second_at),
    ]


@pytest.mark.parametrize("kind", [Retry, Defer])
@pytest.mark.parametrize(
    "after", [lambda when: when, format_datetime, lambda when: format_datetime(when, usegmt=True), lambda _: " 120 "]
)
def test_after_may_be_a_date_or_a_retry_after_header(broker, clock, kind, after):
    when = datetime.fromtimestamp(clock.time(), UTC) + timedelta(seconds=120)
    handler = Recorder(clock, lambda _: not clock.elapsed and pickle.loads(pickle.dumps(kind(after(when)))))
    broker.publish("q", b"")
    clock.run(broker.worker("q", handler))
    assert handler.times == [0, 120]


@pytest.mark.parametrize("after", [None, "soon", "25:99", -1, True])
def test_a_senseless_wait_is_refused(after):
    with pytest.raises(ConfigurationError, match="after"):
        Defer(after)


def test_a_date_in_the_past_is_no_hot_loop(broker, clock):
    handler = Recorder(clock, lambda _: Defer("Wed, 21 Oct 2015 07:28:00 GMT"))
    broker.publish("q", b"")
    clock.run(broker.worker("q", handler), seconds=1.05)
    assert len(handler.calls) == 11


@pytest.mark.parametrize(("rate", "gap"), [(4, 0.25), ("600/m", 0.1), ("1 / 2s", 2), ("0.5", 2), ("3600/hour", 1)])
def test_a_rate_spaces_all_starts(broker, clock, rate, gap):
    handler = Recorder(clock, lambda message: message.attempt == 1 and ValueError())
    clock.advance(100)  # Idle time earns no burst.
    broker.publish_many("q", [b""] * 5)
    clock.run(broker.worker("q", handler, rate=rate, concurrency=8, policy=RedeliveryPolicy(delays=[0])))
    assert [round(b - a, 3) for a, b in itertools.pairwise(handler.times)] == [gap] * 9


@pytest.mark.parametrize("rate", [0, -1, True, "fast", "10/0s", "10/x", "0/s", float("nan"), float("inf"), "/s"])
def test_a_senseless_rate_is_refused(broker, rate):
    with pytest.raises(ConfigurationError, match="rate"):
        broker.worker("q", print, rate=rate)


def test_a_deferred_batch_is_not_halved(broker, clock):
    sizes = []

    def handler(messages):
        sizes.append((len(messages), clock.elapsed))
        if not clock.elapsed:
            raise Defer(5)

    broker.publish_many("q", [Message(b"")] * 8)
    clock.run(broker.worker("q", handler, batch=Batch(size=8)))
    assert sizes == [(8, 0), (8, 5)]


@pytest.mark.parametrize("settings", [{}, {"rate": "10/s", "concurrency": 8}], ids=["pause", "pause and rate"])
def test_an_api_that_allows_ten_calls_a_second(live, settings):
    calls = collections.Counter()

    class Limited(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            calls[second := int(time.monotonic())] += 1
            self.send_response(200 if calls[second] <= 10 else 429)
            self.send_header("Retry-After", "1")
            self.end_headers()

        def log_message(self, *_): ...

    def handler(_):
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).close()
        except urllib.error.HTTPError as refusal:
            raise Defer(refusal.headers["Retry-After"], pause=True) from None

    with http.server.HTTPServer(("127.0.0.1", 0), Limited) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        live.publish_many("q", [b""] * 100)
        with live.worker("q", handler, **settings) as worker:
            until(lambda: worker.health().handled == 100)
        server.shutdown()
    assert (worker.health().retried, worker.health().dead_lettered) == (0, 0)
    assert calls.total() <= 130


def test_messages_that_a_pause_held_keep_their_places(broker, clock):
    handler = Recorder(clock, lambda _: not clock.elapsed and Defer(5, pause=True))
    broker.publish_many("q", [b"%d" % number for number in range(10)])
    clock.run(broker.worker("q", handler))
    assert [int(body) for body, _ in handler.calls] == [*range(10), 0]
