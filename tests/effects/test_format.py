"""What a release stored stays readable. Never edit a sample: add one for a new format."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from redeliver import ConfigurationError
from tests.effects.support import charge, payment
from tests.waiting import until

SAMPLES = Path(__file__).with_name("samples")


def test_the_tables_of_format_1_still_work(shop, broker):
    for table in ("redeliver_inbox", "redeliver_outbox"):
        shop.sql(f"DROP TABLE {table}")
    with shop.observer.begin() as connection:
        for statement in (SAMPLES / f"format-1-{connection.dialect.name}.sql").read_text("utf-8").split(";\n")[:-1]:
            connection.exec_driver_sql(statement)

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


def test_a_row_of_a_newer_format_is_left_for_a_newer_relay(shop, gate):
    shop.publish("a")
    shop.sql("UPDATE redeliver_outbox SET format = format + 1")
    with pytest.raises(ConfigurationError, match="upgrade the relay"):
        shop.relay(gate.broker).run()
    assert (gate.bodies, shop.sql("SELECT set_aside_at FROM redeliver_outbox")) == ([], [(None,)])
