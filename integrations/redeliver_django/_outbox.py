"""The outbox: a message is a row of the transaction that publishes it."""

from __future__ import annotations

from typing import Unpack

from _redeliver_effects import rows
from _redeliver_effects.relay import Relay
from redeliver import Broker
from redeliver_django._database import RelayDatabase, choose, model
from redeliver_django._inbox import handlers_database


def publish(destination: str, body: bytes | str, *, using: str | None = None, **keywords: Unpack[rows.Keywords]) -> str:
    """Check a message, write it in the current transaction, and return its id. The keywords are `Broker.publish`'s.

    Under `once`, the database is that handler's unless `using` names another.
    """
    alias = choose(handlers_database.get() if using is None else using, "OutboxMessage")
    columns = rows.pack(destination, body, keywords)
    model("OutboxMessage")(**columns).save(using=alias, force_insert=True)
    return str(columns["message_id"])


def relay(broker: Broker, *, using: str | None = None) -> Relay:
    """A relay from one database's outbox to the broker, which has not started yet."""
    return Relay(RelayDatabase(choose(using, "OutboxMessage")), broker)
