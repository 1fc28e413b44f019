"""Writes the stored samples with the code of the coming release. See "The two promises" in docs/development.md."""

import argparse
import contextlib
import json
import logging
import os
import pickle
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

HOST = "shop-1"
socket.gethostname = lambda: HOST  # Before the release imports it.

# ruff: noqa: E402
import redeliver
import testbed
from redeliver.adapter import Route, find_adapter
from testbed._postgres import Postgres
from tests.activemq.conftest import Foreign
from tests.activemq.servers import Admin
from tests.compat import scenario
from tests.compat.scenario import IN_ORDER, SOURCE
from tests.compat.stores import STORES, WAIT
from tests.kafka.support import Native
from tests.waiting import until

FILE = "sqlite:///shop.db"  # relative, because the journal's directory is named after it
CRASH = f"""
import os, redeliver
redeliver.connect({FILE!r}).worker({SOURCE!r}, lambda message: os._exit(9), state_dir="journal").run()
"""
PUBLISH_IN_NEXT_CENTURY = f"""
import time
time.time = lambda now=time.time: now() + 100 * 365 * 86400
import redeliver
with redeliver.connect({FILE!r}) as broker:
    broker.publish({SOURCE!r}, b"", id="not due", delay=30 * 86400)
"""
POLICIES = {
    "policy.toml": (None, "payments", "audit"),
    "policy.json": (None, "payments"),
    "shared/pyproject.toml": (None,),
}


def save(path, data):
    path.write_text(json.dumps(data, indent=1, ensure_ascii=True) + "\n")


def failing_worker(broker, source, **route):
    # Compiled under a made-up name, so that the traceback has no path of the machine that wrote it.
    code = "def fail(message):\n    raise (Reject if 'dead' in message.id else ValueError)('caf\\xe9 is closed')"
    handlers = {"Reject": redeliver.Reject}
    exec(compile(code, "shop.py", "exec"), handlers)

    def redact(text):
        return text.replace(str(Path(redeliver.__file__).parent.parent), "site-packages")

    policy = redeliver.RedeliveryPolicy(delays=[WAIT])
    return broker.worker(source, handlers["fail"], policy=policy, redact=redact, **route)


def fill(url, source, **route):
    """Leave the three messages in the broker, and return the dead letter as this release reads it."""
    with redeliver.connect(url) as broker:
        with failing_worker(broker, source, **route) as worker:
            scenario.publish(broker, source, "dead")
            until(lambda: worker.health().dead_lettered)
            assert broker.dead_letters(source, **route).redrive() == 1
            until(lambda: worker.health().dead_lettered == 2)
            (letter,) = broker.dead_letters(source, **route)
            assert letter.host == HOST
            scenario.publish(broker, source, "waiting")
            until(lambda: worker.health().retried)
        scenario.publish(broker, source, "ready")
    return scenario.plain_letter(letter)


def fill_in_order(url, source, **settings):
    """Leave a message that has failed once, and has stayed in its place."""
    with redeliver.connect(url) as broker, failing_worker(broker, source, ordered=True, **settings) as worker:
        scenario.publish(broker, source, "waiting")
        until(lambda: worker.health().retried)


def fill_a_fifo_queue(url, source):
    """Leave a message that has failed once in Lambda, so that a tag has its count."""
    with contextlib.closing(STORES["sqs"](url)) as store:
        queue = store.client.create_queue(QueueName=f"{source}.fifo", Attributes={"FifoQueue": "true"})["QueueUrl"]
        store.client.send_message(QueueUrl=queue, MessageBody="waiting", MessageGroupId="g", MessageDeduplicationId="d")
    policy = redeliver.RedeliveryPolicy(delays=[WAIT])
    with scenario.lambda_on(url, f"{source}.fifo", lambda message: 1 / 0, policy=policy) as call:
        assert call()["batchItemFailures"]


def fill_kafkas_logs(url, source):
    """Leave what only a log has: removal marks, acks past a gap, and copies of another producer's record."""
    native = Native(url.partition("://")[2])
    native.create(source)
    with redeliver.connect(url) as broker:
        with failing_worker(broker, source) as worker:
            for name in ("dead and deleted", "dead", "dead and purged", "dead and redriven"):
                scenario.publish(broker, source, name)
            native.write(source, {"value": b"another producer's", "key": b"\xff"})
            until(lambda: worker.health().dead_lettered == 4 and worker.health().retried)
        for name in ("acked", "unfinished", "acked past a gap", "unfinished too", "acked last"):
            scenario.publish(broker, source, name)
        with contextlib.closing(find_adapter("kafka")(url)) as adapter:
            route, held = Route(source=source, dead_letter=f"{source}-dlt"), []
            with contextlib.closing(adapter.consume(route, 10)) as consumer:
                until(lambda: held.extend(consumer.receive(10, 0.1)) or any(b"last" in each.body for each in held))
                consumer.ack([each for each in held if b"acked" in each.body])
        scenario.publish(broker, source, "delayed", delay=WAIT)
        letters = broker.dead_letters(source)
        assert letters.purge(where=lambda letter: letter.message.id.endswith(("deleted", "purged"))) == 2
        assert letters.redrive(where=lambda letter: letter.message.id.endswith("redriven")) == 1
        (letter,) = letters
    return scenario.plain_letter(letter)


def fill_a_database(url):
    with redeliver.connect(url) as broker:
        broker.declare(SOURCE, subscription="audit")
    fill_in_order(url, IN_ORDER)
    return {"letter": fill(url, SOURCE, subscription="billing"), "noted": IN_ORDER}


def write_headers(folder):
    letter = fill(FILE, SOURCE)
    stored = []
    with contextlib.closing(find_adapter("sqlite")(FILE)) as adapter:
        for name, count in ((SOURCE, 2), (f"{SOURCE}.dead", 1)):
            consumer, deliveries = adapter.consume(Route(source=name, dead_letter="unused"), 10), []
            while len(deliveries) < count:
                deliveries += consumer.receive(10, 1)
            consumer.close()
            stored += [
                {"to": name, "body": each.body.decode("latin-1"), "headers": each.headers} for each in deliveries
            ]
    save(folder / "headers.json", {"letter": letter, "stored": stored})


def write_saved_letters(folder):
    save(folder / "saved-letters-mean.json", {"letter": fill(FILE, SOURCE)})
    with redeliver.connect(FILE) as broker:
        broker.dead_letters(SOURCE).save("saved.json")
    shutil.copyfile("saved.json", folder / "saved-letters.json")


def as_after_a_reboot():
    """Within one boot, due times follow a step of the clock."""
    with contextlib.closing(sqlite3.connect("shop.db", isolation_level=None)) as database:
        database.execute("UPDATE clock SET boot = 'an earlier boot'")
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")


def write_sqlite(folder):
    # Ten years ago, so that the retry is due whatever the reader's clock says.
    with mock.patch("time.time", lambda now=time.time: now() - 10 * 365 * 86400):
        sample = fill_a_database(FILE)
    as_after_a_reboot()
    subprocess.run([sys.executable, "-c", PUBLISH_IN_NEXT_CENTURY], check=True)
    as_after_a_reboot()
    shutil.copy("shop.db", folder)
    save(folder / "sqlite.json", sample)


def write_postgres(folder):
    with testbed.start("postgres") as server:
        sample = fill_a_database(server.url)
        dump = [f"{Postgres().fetch()}/bin/pg_dump", "--schema=redeliver", "--inserts", "--no-owner", server.url]
        lines = subprocess.run(dump, check=True, capture_output=True, text=True).stdout.splitlines()
    sql = [line for line in lines if line and not line.startswith(("--", "\\"))]
    save(folder / "postgres.json", sample | {"sql": sql})


def write_journal(folder):
    with redeliver.connect(FILE) as broker:
        scenario.publish(broker, SOURCE, "killer")
    for _ in range(3):  # Two crashes end up in a .suspect file, and the last is still in a .running file.
        assert subprocess.run([sys.executable, "-c", CRASH]).returncode == 9
    shutil.copytree("journal", folder / "journal")


def write_state(folder):
    """A note, and an open breaker."""
    fill_in_order(FILE, IN_ORDER, state_dir="state")
    with (
        redeliver.connect(FILE) as broker,
        failing_worker(broker, SOURCE, breaker=scenario.BREAKER, state_dir="state") as worker,
    ):
        for number in range(scenario.BREAKER.window):
            scenario.publish(broker, SOURCE, str(number))
        until(lambda: worker.health().paused)
    shutil.copytree("state", folder / "state")


def write_pickles(folder):
    (folder / "named-values.pickle.hex").write_text(pickle.dumps(scenario.values()).hex() + "\n")


def write_policies(folder):
    """The files are what people write. This records what the release makes of them."""
    read = [
        {"file": file, "name": name, "means": scenario.plain_policy(folder / file, name)}
        for file, names in POLICIES.items()
        for name in names
    ]
    save(folder / "policies.json", read)


@contextlib.contextmanager
def artemis_without_management():
    """So that retries go through a queue of their own."""
    with testbed.start("artemis", users={"ann": "secret"}) as server:
        Admin(lambda: Foreign(server.url)).ask("broker", "addSecuritySettings", "redeliver.replies", *["nobody"] * 7)
        yield server.url


def write_broker(folder, sample_name):
    name, _, kind = sample_name.partition("-")
    fill_it = {"": fill, "logs": fill_kafkas_logs, "notes": fill_in_order, "fifo": fill_a_fifo_queue}[kind]
    source = f"sample-{os.urandom(4).hex()}"
    with contextlib.ExitStack() as stack:
        if name == "artemis":
            url = stack.enter_context(artemis_without_management())
        else:
            url = os.environ.get(testbed.variable(name)) or stack.enter_context(testbed.start(name)).url
        store = stack.enter_context(contextlib.closing(STORES[name](url)))
        sample = {"letter": fill_it(url, source), "stored": store.read(source)}
    save(folder / f"{sample_name}.json", json.loads(json.dumps(sample).replace(source, SOURCE)))


def main():
    local = {
        "headers": write_headers,
        "saved-letters": write_saved_letters,
        "sqlite": write_sqlite,
        "postgres": write_postgres,
        "journal": write_journal,
        "state": write_state,
        "pickles": write_pickles,
        "policies": write_policies,
    }
    names = [*local, *STORES, "kafka-logs", "kafka-notes", "redis-notes", "sqs-fifo"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("samples", nargs="*", help=f"of {', '.join(names)} (default: all)")
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)
    for name in arguments.samples or names:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            os.environ.update(REDELIVER_STATE_DIR=scratch, AWS_EC2_METADATA_DISABLED="true")
            if name in local:
                local[name](arguments.folder)
            else:
                write_broker(arguments.folder, name)
        print(f"{name}: written by {Path(redeliver.__file__).parent}")


if __name__ == "__main__":
    main()
