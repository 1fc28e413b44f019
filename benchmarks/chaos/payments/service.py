"""One process of a payment service: a worker and a relay. It dies with its parent."""

import json
import logging
import os
import sys
from pathlib import Path

from sqlalchemy import Column, Engine, Integer, MetaData, Table, create_engine, make_url
from sqlalchemy.orm import Session, sessionmaker

import redeliver
from redeliver_sqlalchemy import Inbox, Outbox

PAYMENTS, CHARGED = "payments", "charged"
ACCOUNTS = 200
POLICY = redeliver.RedeliveryPolicy(initial_delay="500ms", multiplier=1, max_age="1h")

charges = Table("charges", MetaData(), Column("payment", Integer))
"""It has no unique key, so nothing but the inbox prevents a second charge."""


def engine_for(url: str) -> Engine:
    return create_engine(make_url(url).set(drivername="postgresql+psycopg"))


def main(broker_url: str, settings: str, database_url: str, folder: str, mode: str) -> None:
    logging.basicConfig(level=logging.ERROR, format="%(asctime)s %(process)d %(levelname)s %(message)s")
    sessions = sessionmaker(engine_for(database_url))
    outbox = Outbox(sessions)

    def charge(message: redeliver.Message, session: Session) -> None:
        session.execute(charges.insert(), {"payment": int(message.body)})
        outbox.publish(session, CHARGED, message.body, key=str(int(message.body) % ACCOUNTS))

    def charge_each_time(message: redeliver.Message) -> None:
        with sessions.begin() as session:
            charge(message, session)

    handler = Inbox(sessions).once(charge) if mode == "inbox" else charge_each_time
    with (
        redeliver.connect(broker_url, **json.loads(settings)) as broker,
        outbox.relay(broker),
        broker.worker(PAYMENTS, handler, policy=POLICY, concurrency=4, state_dir=Path(folder) / "state"),
    ):
        print("started", flush=True)
        sys.stdin.read()
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
