"""What a release stored stays readable. Never edit a sample: add one for a new format."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from _redeliver_effects import functions
from redeliver import ConfigurationError
from tests.effects.support import charge, payment
from tests.effects.test_inbox_identity import effect
from tests.waiting import until

RELEASE = "a4dfc40"
UNSENT = [b"\0\xff", b"behind it", b"delayed", b"plain", b"refused"]


def test_the_tables_of_format_1_still_work(shop, broker):
    for table in ("redeliver_inbox", "redeliver_outbox"):
        shop.sql(f"DROP TABLE {table}")
    shop.load("format-1")

    shop.call(shop.once(charge), payment("seen", subscription="billing"))
    shop.call(shop.once(charge, key=lambda message: ("é", 7)), payment("seen by its key"))
    shop.call(shop.once(charge), payment("new"))
    assert shop.charges() == ["new"]

    got = []
    shop.publish("new", key="k")
    with shop.relay(broker) as relay, broker.worker("events", got.append):
        until(lambda: len(got) == 3)
    assert sorted(message.body for message in got) == [b"\x00\xff", b"new", b"plain"]
    (old,) = (message for message in got if message.id == "full")
    assert (old.key, old.content_type, old.headers["h"], old.headers["traceparent"][:2]) == ("k", "a/b", "é", "00")
    assert dict(old.properties) == {"priority": 3, "timestamp": datetime(2026, 1, 1, tzinfo=UTC)}
    assert relay.health().set_aside == 1


@pytest.mark.parametrize(
    ("release", "tables"),
    [
        (RELEASE, "as they are"),
        (RELEASE, "migrated"),
        ("0.2.0", "as they are"),
        pytest.param("0.2.0", "migrated", marks=pytest.mark.everywhere),
    ],
)
def test_a_releases_tables_work(shop, broker, release, tables, monkeypatch):
    monkeypatch.setattr(functions, "_listeners", {})  # As in a new process.
    shop.restore(release)
    stored = [sorted(shop.sql(f"SELECT * FROM redeliver_{table}")) for table in ("inbox", "outbox")]
    if tables == "migrated":
        shop.migrate()
        # The release may still run. It finds its columns and rows as they were, and no row of a named outbox.
        shop.publish("named", outbox="billing")
        assert [sorted(shop.sql(f"SELECT * FROM redeliver_{table}")) for table in ("inbox", "outbox")] == stored

    shop.call(shop.once(charge), payment("seen", subscription="billing"))
    shop.call(shop.once(charge), payment("new"))
    assert shop.charges() == ["new", "seen", "seen by its key"]

    got = []
    shop.publish("new", key="k")
    with shop.relay(broker) as relay, broker.worker("events", got.append):
        until(lambda: len(got) == 6)
    assert sorted(message.body for message in got) == sorted([*UNSENT, b"new"])
    assert [message.body for message in got if message.key == "k"] == [b"refused", b"behind it", b"new"]
    assert [(message.key, message.headers["h"]) for message in got if message.id == "full"] == [("é", "é")]
    assert (relay.health().set_aside, shop.sql("SELECT body FROM redeliver_outbox")) == (1, [(b"set aside",)])


def test_a_releases_named_outbox_and_records_of_several_functions(shop, any_library, gate, monkeypatch):
    monkeypatch.setattr(functions, "_listeners", {})
    shop.restore("0.2.0")
    shipped = payment("shipped")
    for name in ("ship", "pack", "bill"):  # The release has run "pack", and then "ship".
        shop.call(effect(shop, name), shipped)
    assert shop.charges() == ["bill shipped", "seen", "seen by its key"]

    shop.publish("third", key="k", outbox="audit")
    with shop.relay(gate.broker, outbox="audit"):
        until(lambda: shop.count("redeliver_named_outbox") == 0)
    assert gate.bodies == ["first", "second", "third"]


def test_a_named_outbox_is_refused_until_the_tables_are_migrated(shop, gate):
    shop.restore(RELEASE)
    cure = "manage.py migrate" if shop.library == "django" else "create_all"
    with pytest.raises(ConfigurationError, match=cure), shop.transaction() as till:
        till.charge("with no message")
        till.publish("events", "too early", outbox="billing")
    with pytest.raises(ConfigurationError, match=cure), shop.relay(gate.broker, outbox="billing"):
        pass
    assert shop.charges() == ["seen", "seen by its key"]
    shop.migrate()
    shop.publish("in time", outbox="billing")
    with shop.relay(gate.broker, outbox="billing"):
        pass
    assert gate.bodies == ["in time"]


def test_one_process_refuses_a_second_broker_before_the_migration_too(shop, any_library, gate, other_gate):
    shop.restore(RELEASE)
    with shop.relay(gate.broker), pytest.raises(ConfigurationError, match="already has a relay"):
        shop.relay(other_gate.broker).__enter__()


def test_the_migration_loses_nothing_while_messages_flow(shop, gate):
    shop.restore(RELEASE)
    published, done = [], threading.Event()

    def keep_publishing():
        for number in itertools.takewhile(lambda _: not done.wait(0.005), itertools.count()):
            published.extend(shop.publish(str(number), key="live"))

    with shop.relay(gate.broker) as relay, ThreadPoolExecutor(1) as thread:
        publishing = thread.submit(keep_publishing)
        try:
            until(lambda: relay.health().handled > 10)
            shop.migrate()
            so_far = len(published)
            until(lambda: len(published) > so_far + 3 or publishing.done())
        finally:
            done.set()
        publishing.result()
        until(lambda: shop.count("redeliver_outbox") == 1)
    assert [message.id for message in gate.accepted if message.key == "live"] == published


def test_a_migration_that_waits_for_a_long_transaction_lets_other_writers_pass(shop, gate, postgres_only):
    shop.restore(RELEASE)
    with ThreadPoolExecutor(1) as thread:
        with shop.elsewhere("began before it", key="live"):
            migration = thread.submit(shop.migrate)
            until(lambda: shop.sql("SELECT 1 FROM pg_locks WHERE NOT granted") or migration.done())
            with shop.transaction() as till:
                till.sql("SET LOCAL lock_timeout = '20s'")
                till.publish("events", "passed", key="live")
            assert not migration.done()
        migration.result()
    with shop.relay(gate.broker):
        until(lambda: shop.count("redeliver_outbox") == 1)
    assert [message.body for message in gate.accepted if message.key == "live"] == [b"passed", b"began before it"]


@pytest.mark.parametrize("tables", ["new", "migrated"])
def test_a_serializable_publish_reads_nothing_that_could_conflict(shop, postgres_only, tables):
    if tables == "migrated":
        shop.restore(RELEASE)
        shop.migrate()
    assert shop.read_locks_of_a_publish() == []
    assert shop.read_locks_of_a_publish(outbox="billing") == []


def test_a_row_of_a_newer_format_is_left_for_a_newer_relay(shop, any_library, gate):
    shop.publish("a")
    shop.sql("UPDATE redeliver_outbox SET format = format + 1")
    with pytest.raises(ConfigurationError, match="upgrade the relay"):
        shop.relay(gate.broker).run()
    assert (gate.bodies, shop.sql("SELECT set_aside_at FROM redeliver_outbox")) == ([], [(None,)])
