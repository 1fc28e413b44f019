"""What the client needs of its process: forks, threads and descriptors."""

import subprocess
import sys

import pytest

from tests.pulsar.support import PATIENCE

pytestmark = pytest.mark.broker("pulsar")


def run(program, *arguments):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", f"if True:{program}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_forked_children_connect_again_and_leave_the_parent_alone(broker_url, topic):
    program = """
        import os, queue, sys, redeliver

        broker, topic = redeliver.connect(sys.argv[1], operation_timeout_seconds=30), sys.argv[2]
        seen, events = queue.Queue(), []
        worker = broker.worker(topic, seen.put, on_event=events.append).__enter__()
        broker.publish(topic, b"parent")
        seen.get(timeout=60)
        for child in range(3):
            if os.fork() == 0:
                if child:
                    broker.publish_many(topic, [bytes(200_000)] * 12)
                    list(broker.dead_letters(topic))
                sys.exit()
        assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
        broker.publish(topic, b"parent")
        print(len({seen.get(timeout=60).id for _ in range(25)}), sum(event.kind == "disconnected" for event in events))
        worker.__exit__(None, None, None)
    """
    assert run(program, broker_url, topic) == "25 0\n"


def test_a_client_of_the_users_is_refused_in_a_child(broker_url, topic):
    program = """
        import os, sys, pulsar, redeliver

        client = pulsar.Client(sys.argv[1], logger=pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull))
        broker = redeliver.connect(sys.argv[1], client=client)
        if os.fork() == 0:
            try:
                broker.publish(sys.argv[2], b"order")
            except redeliver.ConfigurationError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        broker.publish(sys.argv[2], b"order")
        client.close()
    """
    assert "call connect() after the fork" in run(program, broker_url, topic)


def test_idle_workers_share_one_client(broker_url, topic):
    program = """
        import contextlib, sys, threading, psutil, redeliver
        from tests.waiting import until

        with redeliver.connect(sys.argv[1], operation_timeout_seconds=30) as broker, contextlib.ExitStack() as stack:
            workers = [stack.enter_context(broker.worker(sys.argv[2], print)) for _ in range(50)]
            until(lambda: all(worker.health().connected for worker in workers))
            print(psutil.Process().num_threads() - threading.active_count(), psutil.Process().num_fds())
    """
    clients_threads, descriptors = map(int, run(program, broker_url, topic).split())
    assert clients_threads <= 10
    assert descriptors <= 300
