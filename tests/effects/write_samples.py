"""Has a release make and fill the shop's database, and dumps it.

`python -P -m tests.effects.write_samples FOLDER URL` empties the database at that URL. With the variables of
`support.django_environment`, Django makes the tables. For PostgreSQL, `pg_dump` must be on `PATH`.
"""

import contextlib
import os
import sqlite3
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import redeliver
from redeliver.adapter import register
from tests.effects import shops
from tests.effects.support import Gatekeeper, charge, payment
from tests.effects.test_inbox_identity import effect
from tests.waiting import until


def fill(shop):
    shop.call(shop.once(charge, keep="36500d"), payment("seen", subscription="billing"))
    shop.call(shop.once(charge, keep="36500d", key=lambda message: ("é", 7)), payment("seen by its key"))
    shipped = payment("shipped")
    for name in ("pack", "ship"):
        shop.call(effect(shop, name, keep="36500d"), shipped)
    shop.sql("DELETE FROM shop_charge WHERE name IN ('pack shipped', 'ship shipped')")
    shop.publish("first", "second", key="k", outbox="audit")
    shop.publish("sent", "set aside")
    shop.publish("refused", "behind it", key="k")
    register("gatekeeper", Gatekeeper)
    errors = {b"set aside": redeliver.MessageTooLarge("too large"), b"refused": redeliver.PublishError("full")}
    with redeliver.connect("gatekeeper://") as broker:
        Gatekeeper.latest.judge = lambda destination, message: errors.get(message.body)
        with shop.relay(broker) as relay:
            until(lambda: relay.health().retried and relay.health().dead_lettered)
    shop.publish("plain")
    shop.publish("delayed", delay="50ms")
    properties = {"priority": 3, "timestamp": datetime(2026, 1, 1, tzinfo=UTC)}
    shop.publish(b"\0\xff", id="full", key="é", content_type="a/b", headers={"h": "é"}, properties=properties)


def dump(url):
    if url.startswith("sqlite"):
        with contextlib.closing(sqlite3.connect(url.partition(":///")[2])) as database:
            return [line for line in database.iterdump() if line not in ("BEGIN TRANSACTION;", "COMMIT;")]
    command = ["pg_dump", "--column-inserts", "--no-owner", "--no-privileges", url]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return [
        line for line in lines if line and not line.startswith(("--", "\\", "SET ", "SELECT pg_catalog.set_config"))
    ]


def main(folder, url):
    library = "django" if "DJANGO_SETTINGS_MODULE" in os.environ else "sqlalchemy"
    dialect = url.partition(":")[0]
    driver = "sqlite" if dialect == "sqlite" else "postgresql+psycopg"
    with contextlib.closing(shops.DjangoShop(url) if library == "django" else shops.AlchemyShop(url, driver)) as shop:
        fill(shop)
    Path(folder, f"{library}-{dialect}.sql").write_text("".join(f"{line}\n" for line in dump(url)), "utf-8")
    print("written by", Path(redeliver.__file__).parent)


if __name__ == "__main__":
    main(*sys.argv[1:])
