"""A broker that was connected before a fork, as under gunicorn's --preload."""

import subprocess
import sys

import pytest

BOTH = [pytest.param(name, marks=pytest.mark.broker(name)) for name in ("activemq", "artemis")]

PROGRAM = r"""
import os, sys, redeliver

url, queue = sys.argv[1:]
with redeliver.connect(url, timeout=20) as broker:
    def publish(name):
        broker.publish(queue, name.encode().ljust(200_000, b"."))
        os.write(1, f"{name}\n".encode())

    publish("before")
    children = []
    for child in range(3):
        if (pid := os.fork()) == 0:
            for number in range(12):
                publish(f"{child}-{number}")
            sys.exit()  # Leaves the `with` block, which must not hang up on the parent.
        children.append(pid)
    statuses = [os.waitpid(pid, 0)[1] for pid in children]
    publish("after")
sys.exit(any(statuses))
"""


@pytest.mark.parametrize("product", BOTH)
def test_what_forked_children_publish_arrives_whole(product, broker, broker_url, name, wait_for):
    done = subprocess.run([sys.executable, "-c", PROGRAM, broker_url, name], capture_output=True, text=True)
    broker.publish(name, b"end")
    bodies = []
    with broker.worker(name, lambda message: bodies.append(message.body)):
        wait_for(lambda: b"end" in bodies)
    confirmed = done.stdout.split()
    assert sorted(body.rstrip(b".").decode() for body in bodies[:-1]) == sorted(confirmed)
    assert {len(body) for body in bodies[:-1]} == {200_000}
    assert (len(confirmed), done.returncode) == (38, 0), done.stderr
