"""pulsar-client acks the chunks of a message that stays incomplete, and a full receiver queue keeps it incomplete."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pulsar
import pytest

import redeliver
from redeliver import RedeliveryPolicy
from redeliver_pulsar import _binding, _feed
from tests.pulsar.support import full, succeeding, work
from tests.waiting import until

pytestmark = pytest.mark.broker("pulsar")

LARGE = random.Random(0).randbytes(6 * 2**20)
PREFETCH = 4
on_linux = pytest.mark.skipif(not _binding.TUNABLE, reason="this build of pulsar-client hides the setting")


def bodies(place):
    return [*(b"%d" % number for number in range(place)), LARGE, b"last"]


def hold_a_worker(broker, topic, place, pause, **keywords):
    """The first handler takes `pause` seconds. Returns what was handled."""
    seen, first = [], threading.Lock()

    def handler(message):
        if first.acquire(blocking=False):
            time.sleep(pause)
        seen.append(message.body)

    broker.publish_many(topic, bodies(place), key="account")
    with broker.worker(topic, handler, prefetch=PREFETCH, **keywords):
        until(lambda: b"last" in seen, patience=pause + 60)
    return seen


def hold_an_ordered_worker(broker, topic, place, pause):
    return hold_a_worker(broker, topic, place, pause, ordered=True)


def pause_a_worker(broker, topic, place, pause):
    seen, began = [], time.monotonic()

    def handler(message):
        if time.monotonic() < began + pause:
            raise ConnectionError("the bank is down")
        seen.append(message.body)

    broker.publish_many(topic, bodies(place))
    policy = RedeliveryPolicy(delays=[0.1] * 20)
    breaker = redeliver.Breaker(window=2, cooldown=pause)
    with broker.worker(topic, handler, prefetch=PREFETCH, policy=policy, breaker=breaker):
        until(lambda: {b"0", b"last"} <= set(seen), patience=pause + 60)
    return seen


def hold_a_listing(broker, client, topic, pause):
    """The listing takes one batch and stops. Each large letter has its chunks on both sides of a likely halt."""
    broker.declare(topic)
    producer = client.create_producer(f"{topic}-redeliver-DLQ", chunking_enabled=True, block_if_queue_full=True)
    sent = [b"%d" % number for number in range(800)]
    sent[499] = LARGE
    for body in sent:
        producer.send_async(body, lambda *_: None, properties={"REAL_TOPIC": full(topic)})
    producer.flush()
    letters = iter(broker.dead_letters(topic))
    listed = [next(letters)]
    time.sleep(pause)
    listed += letters
    return sent, [letter.message.body for letter in listed], [each.message.body for each in broker.dead_letters(topic)]


def leave_everything_unread(broker, client, topic, pause, places):
    with ThreadPoolExecutor(50) as pool:
        listing = pool.submit(hold_a_listing, broker, client, topic, pause)
        workers = {
            (way.__name__, place): pool.submit(way, broker, f"{topic}-{way.__name__}-{place}", place, pause)
            for way in (hold_a_worker, hold_an_ordered_worker, pause_a_worker)
            for place in places
        }
    lost = [case for case, seen in workers.items() if not set(bodies(case[1])) <= set(seen.result())]
    sent, listed, listed_again = listing.result()
    assert (lost, listed == sent, listed_again == sent) == ([], True, True)
    assert not [case for case, seen in workers.items() if len(seen.result()) != len(bodies(case[1]))], "duplicates"


@on_linux
def test_the_client_alone_loses_the_message(broker, client, admin, topic, monkeypatch):
    monkeypatch.setattr(_binding, "CHUNK_LIFETIME", 0.5)
    broker.declare(topic)
    broker.publish_many(topic, bodies(9))
    configuration = _binding.consumer_configuration(pulsar.ConsumerType.Shared, 10)
    unread = _binding.subscribe(client, topic, "redeliver", configuration)
    until(lambda: admin.subscription(topic)["msgBacklog"] == 11, what="the first of 12 entries to be acked")
    unread.close()


@on_linux
def test_nothing_is_lost_or_repeated_while_nothing_is_read(broker, client, topic, monkeypatch):
    monkeypatch.setattr(_binding, "CHUNK_LIFETIME", 5)
    monkeypatch.setattr(_feed, "SAFE_SHARE", 0.5)
    leave_everything_unread(broker, client, topic, pause=7, places=[2 * PREFETCH - 1])


@pytest.mark.everywhere
@pytest.mark.parametrize("tunable", {_binding.TUNABLE, False})
def test_the_same_with_the_clients_own_minute(broker, client, topic, monkeypatch, tunable):
    monkeypatch.setattr(_binding, "TUNABLE", tunable)
    leave_everything_unread(broker, client, topic, pause=130, places=range(2 * PREFETCH - 1, 2 * PREFETCH + 2))


def test_an_idle_worker_keeps_its_consumer(broker, admin, topic, monkeypatch):
    monkeypatch.setattr(_feed, "SAFE_SHARE", 3 / _binding.chunk_lifetime())
    with broker.worker(topic, lambda message: None) as worker:
        until(lambda: worker.health().connected)
        (before,) = admin.subscription(topic)["consumers"]
        time.sleep(4)
        (after,) = admin.subscription(topic)["consumers"]
    assert after["connectedSince"] == before["connectedSince"]


def test_a_worker_takes_over_from_one_that_left_between_two_chunks(broker, client, admin, topic):
    broker.declare(topic)
    broker.publish_many(topic, bodies(9))
    leaving = client.subscribe(topic, "redeliver", pulsar.ConsumerType.Shared, receiver_queue_size=10)
    until(lambda: admin.subscription(topic)["unackedMessages"] == 10)
    leaving.close()
    handler = succeeding()
    work(broker, topic, handler, handled=11)
    assert {message.body for message in handler.seen} == set(bodies(9))
