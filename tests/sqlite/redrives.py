"""Redrives that overlap. The SQLite, Redis and SQS tests run these on their own broker."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import redeliver
from redeliver.adapter import Header
from tests.sqlite.support import PATIENCE, bodies, letters, numbered, put, take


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
