"""Driving an adapter without the engine."""

import contextlib
import subprocess
import sys
import time
import uuid

import pytest

from redeliver.adapter import Outgoing, Route

PATIENCE = 60


@pytest.fixture
def consume(adapter):
    with contextlib.ExitStack() as stack:
        yield lambda route, prefetch=100: stack.enter_context(contextlib.closing(adapter.consume(route, prefetch)))


def new_route(**fields):
    name = f"t{uuid.uuid4().hex[:12]}"
    return Route(**{"source": name, "dead_letter": f"{name}-dead"} | fields)


def outgoing(body, **fields):
    return Outgoing(**{"body": body, "headers": {}, "id": uuid.uuid4().hex} | fields)


def put(adapter, destination, bodies, **fields):
    messages = [outgoing(body, **fields) for body in bodies]
    assert list(adapter.send(destination, messages)) == [None] * len(messages)


def take(consumer, count):
    deadline = time.monotonic() + PATIENCE
    found = []
    while len(found) < count:
        assert time.monotonic() < deadline, f"{len(found)} of {count} messages came"
        consumer.keep_alive(found)
        found += consumer.receive(count - len(found), 0.2)
    return found


def bodies(deliveries):
    return [delivery.body for delivery in deliveries]


def numbered(count):
    return [b"%d" % number for number in range(count)]


def batches(adapter, route, size=100):
    """Each batch of one pass over the dead letters, with its browser."""
    with contextlib.closing(adapter.browse(route)) as browser:
        while batch := browser.read(size):
            yield browser, batch


def letters(adapter, route):
    return [letter for _, batch in batches(adapter, route) for letter in batch]


@contextlib.contextmanager
def holder(adapter_type, url, route, count, *, fork=False):
    """Another process, which holds `count` messages and then stalls. Its child, if any, lasts as long as the block."""
    program = f"""
import os, sys
from {adapter_type.__module__} import {adapter_type.__name__} as Adapter
from redeliver.adapter import Route
consumer = Adapter({url!r}).consume(Route(source={route.source!r}, dead_letter="d", ordered={route.ordered}), {count})
held = []
while len(held) < {count}:
    held += consumer.receive({count} - len(held), 1)
if not {fork} or os.fork() == 0:
    print("holding", flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"holding\n"
            yield process
        finally:
            process.kill()
