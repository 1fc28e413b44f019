"""The careful redrive beside a real worker, on the virtual clock."""

import itertools
import pickle
import threading

import attrs
import pytest

from redeliver import (
    Breaker,
    BrokerUnavailable,
    ConfigurationError,
    Defer,
    Message,
    RedeliveryPolicy,
    RedriveStopped,
    Rule,
)
from redeliver._letters.view import _CarefulPasses, redrive_carefully
from redeliver._letters.watch import Watch
from redeliver._memory import MemoryAdapter
from redeliver.adapter import Stats
from tests.core.helpers import connect_with, raising

ONCE = RedeliveryPolicy(max_attempts=1)
SLOW = RedeliveryPolicy(delays=["20s", "40s"])


class OnlyReady(MemoryAdapter):
    """As RabbitMQ without its HTTP API."""

    def stats(self, route):
        return attrs.evolve(super().stats(route), in_flight=None, waiting=None)


class Blind(MemoryAdapter):
    def stats(self, route):
        return Stats()


class Scene:
    def __init__(self, broker, clock):
        self.broker, self.clock, self.handled, self.reports = broker, clock, [], []

    def bury(self, count, error=None, *, policy=ONCE, prefix="m", key=None, **route):
        worker = self.broker.worker("a", raising(error or TimeoutError("no answer")), policy=policy, **route)
        self.broker.publish_many("a", [Message(b"", id=f"{prefix}{number}", key=key) for number in range(count)])
        self.clock.run(worker)
        worker.stop()

    def worker(self, fails=lambda message: None, **settings):
        def handle(message):
            if error := fails(message):
                raise error
            self.handled.append(message.id)

        return self.broker.worker("a", handle, **settings)

    def redrive(self, *workers, policy=None, subscription=None, meanwhile=lambda: None, **arguments):
        def on_report(report):
            self.reports.append(report)
            meanwhile()
            self.clock.run(*workers, seconds=0.5) if workers else self.clock.advance(0.5)

        self.letters = self.broker.dead_letters("a", policy=policy, subscription=subscription)
        return redrive_carefully(self.letters, on_report=on_report, **arguments)


def down(message):
    return TimeoutError("still no answer")


@pytest.fixture
def scene(request, clock, monkeypatch):
    monkeypatch.setattr(type(clock), "_real_wait", lambda self, seconds: 0)
    with connect_with(getattr(request, "param", MemoryAdapter), clock) as broker:
        yield Scene(broker, clock)


with_any_counts = pytest.mark.parametrize("scene", [MemoryAdapter, OnlyReady], indirect=True)


@with_any_counts
@pytest.mark.parametrize("ordered", [False, True])
def test_it_stops_after_the_sample_while_the_cause_is_there(scene, ordered):
    scene.bury(100, key="k")
    report = scene.redrive(scene.worker(down, policy=SLOW, ordered=ordered), policy=SLOW)
    assert (report.state, report.sent, report.stayed_away) == ("came_back", 10, 0)
    assert "with TimeoutError (e.g. m0: still no answer)" in report.text == scene.letters.truncated
    assert {letter.redrives for letter in report.examples} == {1}


@with_any_counts
def test_it_sends_all_in_growing_waves_once_the_cause_is_mended(scene):
    scene.bury(1000)
    report = scene.redrive(scene.worker(policy=SLOW), policy=SLOW)
    assert (report.state, report.sent, report.stayed_away, scene.letters.truncated) == ("done", 1000, 1000, None)
    assert sorted({each.sent for each in scene.reports if each.state == "watching"}) == [
        10,
        50,
        210,
        410,
        615,
        922,
        1000,
    ]
    assert scene.handled == [f"m{number}" for number in range(1000)]
    if type(scene.broker._adapter) is OnlyReady:
        assert "does not count" in report.notes[0]
    else:  # The counts prove it, so it need not wait for the policy.
        assert (report.notes, scene.clock.elapsed < 60) == ((), True)


@pytest.mark.parametrize("scene", [OnlyReady], indirect=True)
def test_with_no_policy_given_it_goes_by_the_letters_past(scene):
    patient = RedeliveryPolicy(delays=["5m"])
    scene.bury(100, policy=patient)
    report = scene.redrive(scene.worker(down, policy=patient))
    assert (report.state, report.sent) == ("came_back", 10)


@pytest.mark.parametrize("scene", [OnlyReady], indirect=True)
@pytest.mark.parametrize(("on", "applies"), [("OSError", True), ("KeyError", False)])
def test_it_waits_for_the_rule_that_applies_and_no_other(scene, on, applies):
    policy = RedeliveryPolicy(max_attempts=1, rules=[Rule(on=on, delays=["5m"])])
    scene.bury(100)
    report = scene.redrive(scene.worker(down if applies else lambda message: None, policy=policy), policy=policy)
    assert (report.sent, scene.clock.elapsed > 300) == (10 if applies else 100, applies)


@with_any_counts
def test_a_letter_that_no_worker_has_taken_is_no_success(scene):
    scene.bury(100)
    report = scene.redrive(policy=ONCE)
    assert (report.state, report.sent, report.stayed_away) == ("unsure", 10, 0)
    assert "still has 10 that no worker has taken" in report.text


@pytest.mark.parametrize(
    ("error", "settings"),
    [
        (TimeoutError(), {"policy": RedeliveryPolicy(delays=["6h"])}),
        (Defer("1h"), {}),
        (TimeoutError(), {"breaker": Breaker(), "policy": RedeliveryPolicy(max_age="6h")}),
    ],
    ids=["a longer policy than it was told", "deferred", "a breaker"],
)
def test_a_letter_that_is_still_being_retried_is_no_success(scene, error, settings):
    scene.bury(100)
    report = scene.redrive(scene.worker(lambda message: error, **settings), policy=ONCE)
    assert (report.state, report.sent) == ("unsure", 10)


@pytest.mark.parametrize("scene", [Blind], indirect=True)
@pytest.mark.parametrize(("fails", "state"), [(down, "came_back"), (lambda message: None, "unsure")])
def test_with_no_counts_it_does_not_go_on(scene, fails, state):
    scene.bury(100)
    report = scene.redrive(scene.worker(fails, policy=ONCE), policy=ONCE)
    assert (report.state, report.sent) == (state, 10)


def test_a_zero_is_not_believed_while_the_counts_may_lag(scene, monkeypatch):
    scene.bury(100)
    adapter, true_stats = scene.broker._adapter, scene.broker._adapter.stats
    empty, until = true_stats(scene.broker._route("a", None, None, None)), scene.clock.elapsed + 50
    monkeypatch.setattr(adapter, "counts_lag", 60)
    monkeypatch.setattr(adapter, "stats", lambda route: empty if scene.clock.elapsed < until else true_stats(route))
    report = scene.redrive(policy=ONCE)
    assert (report.state, report.sent) == ("unsure", 10)


@pytest.mark.parametrize("mended", [False, True])
def test_a_source_with_a_standing_backlog_and_other_failures(scene, mended):
    def fails(message):
        return KeyError() if message.body == b"bad" else None if mended or message.body else TimeoutError()

    scene.bury(60)
    policy = RedeliveryPolicy(delays=["5s"], rules=[Rule(on=KeyError, max_attempts=1)])
    scene.broker.publish_many("a", [b"other"] * 100)
    scene.broker.publish("a", b"later", delay="1d")
    worker = scene.worker(fails, policy=policy, rate="10/s", prefetch=2)
    report = scene.redrive(
        worker, policy=policy, limit=60, meanwhile=lambda: scene.broker.publish_many("a", [b"other"] * 3 + [b"bad"])
    )
    assert (report.state, report.sent) == (("done", 60) if mended else ("came_back", 10))
    assert any("other traffic" in note for note in report.notes) == mended


def test_a_cause_that_returns_half_way_stops_it(scene):
    scene.bury(1000)
    report = scene.redrive(scene.worker(lambda message: len(scene.handled) >= 300 and down(message), policy=ONCE))
    assert (report.state, report.sent, report.stayed_away, report.came_back) == ("came_back", 410, 210, 110)
    assert len(list(scene.letters)) == 700


@pytest.mark.parametrize("bad", [{3}, {999}, set(range(7, 1000, 100))], ids=["the sample", "the last", "one in 100"])
def test_a_few_letters_with_a_fault_of_their_own_do_not_hold_up_the_rest(scene, bad):
    scene.bury(1000)
    report = scene.redrive(scene.worker(lambda message: int(message.id[1:]) in bad and KeyError("sku"), policy=ONCE))
    assert (report.state, report.sent, report.came_back) == ("came_back", 1000, len(bad))
    assert report.stayed_away == len(scene.handled) == 1000 - len(bad)
    assert f"{len(bad)} of the 1,000 came back: {len(bad)} with KeyError" in report.text


@pytest.mark.parametrize(
    ("scene", "bad", "sent"),
    [(MemoryAdapter, range(5, 1000, 10), 20), (MemoryAdapter, range(15, 1000, 10), 50), (OnlyReady, [3], 10)],
    ids=["one in 10", "one in 10 after the sample", "others may be unseen"],
    indirect=["scene"],
)
def test_more_than_a_few_stop_it(scene, bad, sent):
    scene.bury(1000)
    report = scene.redrive(scene.worker(lambda message: int(message.id[1:]) in bad and down(message), policy=ONCE))
    assert (report.state, report.sent) == ("came_back", sent)


def test_a_late_cause_is_not_excused_by_all_that_stayed_away_before(scene):
    scene.bury(1000)
    worker = scene.worker(lambda message: 700 <= int(message.id[1:]) < 712 and down(message), policy=ONCE)
    report = scene.redrive(worker)
    assert (report.state, report.sent) == ("came_back", 922)


def test_the_few_that_came_back_are_told_when_it_ends_for_another_reason(scene):
    def fails(message):
        return KeyError() if message.id == "m0" else len(scene.handled) >= 9 and Defer("1h")

    scene.bury(100)
    report = scene.redrive(scene.worker(fails, policy=ONCE), policy=ONCE)
    assert (report.state, report.sent, report.stayed_away, report.unknown) == ("unsure", 20, 9, 10)
    assert "Before that, 1 came back: 1 with KeyError" in report.text


@pytest.mark.parametrize("scene", [OnlyReady], indirect=True)
def test_a_sample_that_no_count_shows_gets_more_time(scene):
    scene.bury(100)
    assert scene.redrive(scene.worker(down, policy=RedeliveryPolicy(delays=["8s"])), policy=ONCE).sent == 10


def test_a_busy_source_must_look_as_usual_twice_and_for_as_long_as_its_counts_lag():
    usual, higher = (Stats(ready=0, in_flight=0, waiting=count) for count in (5, 15))
    watch = Watch([usual], needs=10, lag=60, now=0)
    counts = {0: usual, 69: usual, 70: higher, 71: usual, 72: usual}
    assert [watch.see(stats, now) for now, stats in counts.items()] == ["open"] * 4 + ["timed"]


def test_it_is_not_done_while_the_broker_may_hide_letters(scene, monkeypatch):
    def browse(route):
        browser = whole(route)
        browser.truncated = "another reader has some"
        return browser

    scene.bury(5)
    whole = scene.broker._adapter.browse
    monkeypatch.setattr(scene.broker._adapter, "browse", browse)
    report = scene.redrive(scene.worker())
    assert (report.state, report.sent, "another reader has some" in report.text) == ("unsure", 5, True)


def test_a_wave_that_may_have_been_sent_is_not_sent_again(scene, monkeypatch):
    def send_and_fail(route, copies):
        sent.extend(copies)
        raise BrokerUnavailable("no answer")

    scene.bury(5)
    sent = []
    monkeypatch.setattr(scene.broker._adapter, "send_retries", send_and_fail)
    with pytest.raises(BrokerUnavailable):
        scene.redrive()
    assert len(sent) == 5


@pytest.mark.parametrize(("count", "removable", "sent"), [(100, 0, 10), (100, 9, 10), (3, 0, 3)])
def test_letters_that_the_broker_does_not_remove_are_not_sent_again(scene, monkeypatch, count, removable, sent):
    def browse(route):
        def remove_some(letters):
            remove(letters[:removable])
            browser.truncated = "deleting is refused"
            return min(len(letters), removable)

        browser = whole(route)
        remove, browser.remove = browser.remove, remove_some
        return browser

    def only_copy(route, copies):
        """As SQS does. memory:// would move the letters."""
        return move(route, [attrs.evolve(copy, original=None) for copy in copies])

    def each_once():
        assert len(scene.handled) == len(set(scene.handled))

    scene.bury(count)
    adapter, worker = scene.broker._adapter, scene.worker()
    whole, move = adapter.browse, adapter.send_retries
    monkeypatch.setattr(adapter, "browse", browse)
    monkeypatch.setattr(adapter, "send_retries", only_copy)
    report = scene.redrive(worker, meanwhile=each_once)
    scene.clock.run(worker)
    assert (report.state, len(scene.handled), len(list(scene.letters))) == ("unsure", sent, count - removable)
    assert f"have kept {sent - removable} of the letters that were sent (deleting is refused)" in report.text


def test_an_error_counts_the_letters_of_all_waves(scene, monkeypatch):
    def refuse_after_the_sample():
        if scene.handled:
            monkeypatch.setattr(scene.broker._adapter, "send_retries", lambda _, copies: [OSError()] * len(copies))

    scene.bury(100)
    with pytest.raises(OSError, match=r"\b10 dead letters were redriven before this"):
        scene.redrive(scene.worker(), meanwhile=refuse_after_the_sample)


def test_one_that_is_back_is_told_when_the_others_are_still_being_retried(scene):
    scene.bury(100)
    worker = scene.worker(lambda message: KeyError() if message.id == "m0" else Defer("1h"), policy=ONCE)
    report = scene.redrive(worker, policy=ONCE)
    assert (report.state, report.sent, report.came_back) == ("came_back", 10, 1)


def test_a_trickle_that_keeps_a_source_from_staying_empty_does_not_make_it_wait_for_ever(scene, monkeypatch):
    def trickle():
        assert scene.clock.elapsed < 600
        if len(scene.reports) % 40 == 0:
            scene.broker.publish("a", b"other")
            counts.append(true_stats(scene.broker._route("a", None, None, None)))

    scene.bury(10)
    adapter, true_stats, counts = scene.broker._adapter, scene.broker._adapter.stats, []
    monkeypatch.setattr(adapter, "counts_lag", 60)
    monkeypatch.setattr(adapter, "stats", lambda route: counts.pop() if counts else true_stats(route))
    report = scene.redrive(scene.worker(policy=ONCE), policy=ONCE, meanwhile=trickle)
    assert (report.state, report.sent, "other traffic" in report.notes[0]) == ("done", 10, True)


def test_each_cause_starts_with_a_sample(scene):
    scene.bury(210)
    scene.bury(300, KeyError("sku"), prefix="bad")
    report = scene.redrive(scene.worker(lambda message: message.id.startswith("bad") and KeyError(), policy=ONCE))
    assert (report.state, report.sent, report.came_back) == ("came_back", 220, 10)


@pytest.mark.parametrize(
    ("rule", "sent"),
    [
        (Rule(on=OSError, discard=True), 0),
        (Rule(on=OSError, where={"errno": 2}, discard=True), 30),
        (Rule(on=KeyError, discard=True), 30),
    ],
)
def test_it_sends_nothing_that_would_be_discarded_and_warns_of_what_might(scene, rule, sent):
    scene.bury(30)
    policy = RedeliveryPolicy(rules=[rule])
    report = scene.redrive(scene.worker(policy=policy), policy=policy)
    assert (report.state, report.sent, len(list(scene.letters))) == ("done" if sent else "unsure", sent, 30 - sent)
    assert "discard" in report.notes[0]


def test_it_watches_only_its_own_subscription(scene):
    scene.broker.declare("a", subscription="idle")
    scene.bury(30, subscription="billing")
    report = scene.redrive(scene.worker(subscription="billing"), subscription="billing")
    assert (report.state, report.sent, report.notes) == ("done", 30, ())
    assert scene.broker.stats("a", subscription="idle").ready == 30


@pytest.mark.parametrize(("fails", "state"), [(down, "unsure"), (lambda message: None, "done")])
def test_a_listing_that_hides_the_newest_letters_is_checked_against_the_count(scene, monkeypatch, fails, state):
    def browse(route):
        browser = whole(route)
        batches = [browser.read(50)]
        browser.read = lambda limit: batches.pop() if batches else []
        browser.truncated = "the listing ends at 50"
        return browser

    scene.bury(200)
    whole = scene.broker._adapter.browse
    monkeypatch.setattr(scene.broker._adapter, "browse", browse)
    report = scene.redrive(scene.worker(fails, policy=ONCE), limit=50)
    assert (report.state, report.sent) == (state, 50 if state == "done" else 10)


def test_a_filter_hears_of_a_chosen_letter_once_and_a_limit_holds(scene):
    scene.bury(200)
    unseen = {f"m{number}" for number in range(0, 200, 2)}

    def where(letter):
        return int(letter.message.id[1:]) % 2 == 0 and not unseen.remove(letter.message.id)

    assert scene.redrive(scene.worker(), where=where, limit=70).sent == 70
    assert (len(unseen), len(scene.handled)) == (30, 70)


def test_a_cancel_says_what_is_open_and_loses_nothing(scene):
    scene.bury(100)
    stop = threading.Event()
    report = scene.redrive(stop=stop, meanwhile=lambda: scene.reports[-1].state == "watching" and stop.set())
    assert (report.state, report.text) == ("cancelled", "It was cancelled, and the last 10 may still come back.")
    assert (scene.broker.stats("a").ready, len(list(scene.letters))) == (10, 90)


def test_an_outage_while_it_watches_is_raised(scene, monkeypatch):
    def cut():
        if scene.reports[-1].state == "watching":
            monkeypatch.setattr(scene.broker._adapter, "stats", raising(BrokerUnavailable("gone")))

    scene.bury(100)
    with pytest.raises(BrokerUnavailable):
        scene.redrive(meanwhile=cut)
    assert len(list(scene.letters)) == 90


def test_another_reader_that_has_the_letters_for_a_moment_does_not_end_it(scene, monkeypatch):
    def browse(route):
        if next(turns):
            raise BrokerUnavailable("one reader at a time")
        return alone(route)

    scene.bury(30)
    alone, turns = scene.broker._adapter.browse, itertools.cycle([True, False])
    monkeypatch.setattr(scene.broker._adapter, "browse", browse)
    assert (scene.redrive(scene.worker()).state, len(scene.handled)) == ("done", 30)


@pytest.mark.parametrize(("mended", "end"), [(300, ("done", 300)), (100, ("came_back", 210))])
def test_a_pile_that_is_slow_to_read_is_not_read_while_its_count_stands_still(scene, monkeypatch, mended, end):
    def slowly(passes):
        times.append(scene.clock.advance(60))
        return returned(passes)

    scene.bury(300)
    returned, times = _CarefulPasses.returned, []
    monkeypatch.setattr(_CarefulPasses, "returned", slowly)
    report = scene.redrive(scene.worker(lambda message: len(scene.handled) >= mended and down(message), policy=ONCE))
    assert (report.state, report.sent, len(times)) == (*end, 2)


def test_the_public_call_gives_the_count_or_raises(scene):
    scene.bury(30)
    letters = scene.broker.dead_letters("a")
    for arguments in ({"careful": "no"}, {"careful": True, "to": "b"}):
        with pytest.raises(ConfigurationError, match="careful"):
            letters.redrive(**arguments)
    failing, working = scene.worker(down, policy=ONCE), scene.worker()
    with pytest.raises(RedriveStopped, match=r"sent 10\. It stopped, because 10 came back") as stop:
        letters.redrive(careful=True, on_progress=lambda count: scene.clock.run(failing))
    assert (stop.value.sent, [letter.redrives for letter in stop.value.came_back]) == (10, [1] * 10)
    assert pickle.loads(pickle.dumps(stop.value)).sent == 10
    failing.stop()
    assert letters.redrive(careful=True, limit=15, on_progress=lambda count: scene.clock.run(working)) == 15
    with pytest.raises(RedriveStopped, match="no worker has taken") as stop:
        letters.redrive(careful=True)
    assert (stop.value.sent, stop.value.came_back) == (10, ())


@pytest.mark.parametrize("key", [None, "customer-7"])
def test_a_redrive_warns_once_that_keys_lose_their_order(scene, caplog, key):
    scene.bury(300, key=key)
    scene.broker.dead_letters("a").redrive()
    assert caplog.text.count("behind the later messages of its key") == bool(key)


def test_a_purge_that_is_cut_short_still_says_what_can_be_read(scene, monkeypatch):
    def browse(route):
        browser = plain(route)
        browser.still_readable = "they stay on the disk"
        return browser

    scene.bury(3)
    plain, letters = scene.broker._adapter.browse, scene.broker.dead_letters("a")
    monkeypatch.setattr(scene.broker._adapter, "browse", browse)
    with pytest.raises(BrokerUnavailable):
        letters.purge(on_progress=raising(BrokerUnavailable("gone")))
    assert letters.still_readable == "they stay on the disk"
