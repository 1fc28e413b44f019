"""pulsar-client reconnects by itself, and says nothing of the acks that went into the old connection."""

import contextlib
import itertools

import pytest

import redeliver
import testbed
from redeliver import BrokerUnavailable
from redeliver._letters.view import redrive_carefully
from redeliver_pulsar import _binding
from redeliver_pulsar._feed import Feed
from tests.pulsar.support import succeeding
from tests.pulsar.tampering import Tamperer
from tests.pulsar.test_dead_letters import write_letters
from tests.waiting import until

pytestmark = pytest.mark.broker("pulsar")
needs_receipts = pytest.mark.skipif(not _binding.TUNABLE, reason="only the Linux wheel can ask for ack receipts")

BATCH = 3


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setitem(redeliver.DeadLetters._take.__kwdefaults__, "size", BATCH)


@pytest.fixture
def tamperer(broker_url):
    with contextlib.closing(Tamperer(broker_url)) as tamperer:
        yield tamperer


def purge_and_lose_acks(tamperer, consumers, topic, *, of_batch):
    """Purge two batches. After the fault, it goes on only when the client is being sent the letters again."""
    numbers, counts, before = itertools.count(1), [], []

    def choose(letter):
        if next(numbers) == of_batch * BATCH:
            before.extend(each["address"] for each in consumers())
            tamperer.breaks_at_an_ack = True
        return True

    def has_reconnected():
        new = [each for each in consumers() if each["address"] not in before]
        return len(new) == len(before) and any(each["msgOutCounter"] for each in new)

    def wait_for_the_client(count):
        counts.append(count)
        if len(counts) == of_batch:
            until(has_reconnected)

    with redeliver.connect(tamperer.url, operation_timeout_seconds=30) as broker:
        letters = broker.dead_letters(topic)
        with pytest.raises(BrokerUnavailable, match="run it again"):
            letters.purge(where=choose, limit=2 * BATCH, on_progress=wait_for_the_client)
    return sum(counts)


@pytest.mark.parametrize("receipts", [pytest.param(True, marks=needs_receipts), False])
@pytest.mark.parametrize(
    ("of_batch", "spare", "partitions"), [(1, 0, 0), (2, 0, 0), (2, 2, 0), (1, 0, 2), (2, 0, 2), (2, 2, 2)]
)
def test_a_pass_whose_acks_were_lost_fails_though_the_client_has_reconnected(
    broker, client, admin, tamperer, topic, monkeypatch, receipts, of_batch, spare, partitions
):
    def consumers():
        ends = [f"-partition-{number}" for number in range(partitions)] or [""]
        return [each for end in ends for each in admin.subscription(f"{topic}-redeliver-DLQ{end}")["consumers"]]

    monkeypatch.setattr(_binding, "TUNABLE", receipts)
    if partitions:
        admin.topic("PUT", f"{topic}-redeliver-DLQ", "partitions", partitions)
    broker.declare(topic)
    write_letters(client, topic, 2 * BATCH + spare)
    counted = purge_and_lose_acks(tamperer, consumers, topic, of_batch=of_batch)
    if receipts:
        assert counted == (of_batch - 1) * BATCH
        assert len(list(broker.dead_letters(topic))) == 2 * BATCH + spare - counted


@needs_receipts
def test_a_connection_that_breaks_as_the_pass_closes_brings_no_letter_back(
    broker, broker_url, client, topic, monkeypatch
):
    """Without a connection, the client drops its last acks, and reports that the consumer has closed well."""
    broker.declare(topic)
    write_letters(client, topic, BATCH + 1)
    retire = Feed.retire

    def retire_and_cut(feed):
        was_connected = retire(feed)
        proxy.cut()
        until(lambda: not feed.consumer.is_connected())
        return was_connected

    with testbed.Proxy(broker_url) as proxy, redeliver.connect(proxy.url, operation_timeout_seconds=30) as proxied:
        letters = proxied.dead_letters(topic)
        with monkeypatch.context() as patch:
            patch.setattr(Feed, "retire", retire_and_cut)
            assert letters.purge(limit=BATCH, on_progress=lambda _: proxy.black_hole()) == BATCH
    assert [letter.message.headers["number"] for letter in broker.dead_letters(topic)] == [str(BATCH + 1)]


@pytest.mark.broker("pulsar-4.0")
def test_a_broker_that_keeps_no_acks_for_part_of_a_batch_still_confirms_them(broker, client, topic):
    broker.declare(topic)
    write_one_batch(client, topic, 2 * BATCH)
    letters = broker.dead_letters(topic)
    assert (letters.purge(), letters.truncated, list(letters)) == (2 * BATCH, None, [])


def is_odd(letter):
    return int(letter.message.headers["number"]) % 2


def write_one_batch(client, topic, count):
    write_letters(client, topic, count, batching_enabled=True, batching_max_publish_delay_ms=60_000)


@pytest.mark.parametrize(
    "keeps", [pytest.param(True, marks=pytest.mark.broker("pulsar-4.0")), False], ids=["4.0", "batch-index acks"]
)
@pytest.mark.parametrize("part", [{"where": is_odd}, {"limit": BATCH}], ids=["filter", "limit"])
def test_a_pass_tells_of_letters_that_stay_with_the_rest_of_their_batch(broker, client, topic, keeps, part):
    broker.declare(topic)
    write_one_batch(client, topic, 2 * BATCH)
    letters = broker.dead_letters(topic)
    letters.purge(**part)
    assert f"kept {BATCH} of" in letters.truncated if keeps else letters.truncated is None
    assert len(list(letters)) == (2 * BATCH if keeps else BATCH)


@pytest.mark.broker("pulsar-4.0")
def test_so_does_one_that_subscribed_again_in_the_middle_of_a_batch(broker, client, topic, monkeypatch):
    feeds, subscribe = set(), Feed._subscribe
    monkeypatch.setattr(Feed, "_subscribe", lambda feed: feeds.add(feed) or subscribe(feed))
    broker.declare(topic)
    write_one_batch(client, topic, 2 * BATCH)
    letters = broker.dead_letters(topic)
    letters.purge(on_progress=lambda _: [feed.renew() for feed in feeds])
    assert f"kept {2 * BATCH} of" in letters.truncated


@pytest.mark.broker("pulsar-4.0")
def test_a_careful_redrive_does_not_send_such_letters_again(broker, client, topic):
    broker.declare(topic)
    write_one_batch(client, topic, 20)
    with broker.worker(topic, succeeding()):
        report = redrive_carefully(broker.dead_letters(topic))
    assert (report.state, report.sent) == ("unsure", 10)
