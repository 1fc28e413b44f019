"""Redrives that overlap. The SQLite, Redis and SQS tests run these on their own broker."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import redeliver
from redeliver.adapter import Header
from tests.sqlite.support import PATIENCE, batches, bodies, letters, numbered, outgoing, put, take


def check_two_redrives_deliver_each_letter_once(adapter, url, route, count):
    """Both redrives have read their first batch before either sends a letter."""
    adapter.declare(route)
    put(adapter, route.dead_letter, numbered(count), headers={Header.SOURCE: route.source, Header.REASON: "rejected"})
    both_have_read = threading.Barrier(2)

    def redrive(_):
        waited = []

        def once_both_have_read(letter):
            if not waited:
                waited.append(both_have_read.wait(PATIENCE))
            return True

        with redeliver.connect(url, timeout=30) as broker:
            policy = redeliver.RedeliveryPolicy(dead_letter=route.dead_letter)
            return broker.dead_letters(route.source, policy=policy).redrive(where=once_both_have_read)

    with ThreadPoolExecutor(2) as pool:
        counts = list(pool.map(redrive, range(2)))
    assert adapter.stats(route).ready == count
    with contextlib.closing(adapter.consume(route, count)) as consumer:
        assert sorted(bodies(take(consumer, count))) == sorted(numbered(count))
    assert not letters(adapter, route)
    assert sum(counts) == count


def check_overlapping_passes(adapter, route):
    """For a broker whose passes see the same letters."""
    put(adapter, route.dead_letter, [b"purged", b"copied", b"edited", b"untouched"])
    with contextlib.closing(adapter.browse(route)) as slow:
        read = slow.read(10)
        for interrupted, batch in batches(adapter, route):
            assert interrupted.remove(batch[:1]) == 1
            assert adapter.send_retries(route, [outgoing(old.body, original=old) for old in batch[1:3]]) == [None] * 2
        copies = [outgoing(old.body.replace(b"edited", b"new"), original=old) for old in read]
        assert adapter.send_retries(route, copies) == [None] * 4
        assert slow.remove(read) == 3
    with contextlib.closing(adapter.consume(route, 10)) as consumer:
        assert bodies(consumer.receive(10, 0)) == [b"copied", b"edited", b"new", b"untouched"]
    assert not letters(adapter, route)
