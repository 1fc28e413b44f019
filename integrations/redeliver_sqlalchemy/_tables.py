"""The two tables."""

from __future__ import annotations

from typing import Any

from sqlalchemy import (
    DDL,
    BigInteger,
    Column,
    Connection,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    String,
    Table,
    Text,
    event,
    text,
)

from _redeliver_effects.database import CREATE_TRIGGER, DROP_TRIGGER, POSTGRESQL, SQLITE

metadata = MetaData()

inbox = Table(
    "redeliver_inbox",
    metadata,
    Column("digest", String(64), primary_key=True),
    Column("format", SmallInteger, nullable=False),
    Column("source", Text),
    Column("subscription", Text),
    Column("key", Text, nullable=False),
    Column("expires_at", BigInteger, nullable=False),
    Index("redeliver_inbox_expiry", "expires_at"),
)

_WAITING = text("retry_at IS NOT NULL")

outbox = Table(
    "redeliver_outbox",
    metadata,
    Column("seq", BigInteger().with_variant(Integer, SQLITE), primary_key=True),
    Column("format", SmallInteger, nullable=False),
    Column("destination", Text, nullable=False),
    Column("message_id", Text, nullable=False),
    Column("key", Text),
    Column("body", LargeBinary, nullable=False),
    Column("fields", Text, nullable=False),
    Column("created_at", BigInteger, nullable=False),
    Column("refusals", Integer, nullable=False),
    Column("retry_at", BigInteger),
    Column("set_aside_at", BigInteger),
    Column("error", Text),
    Index("redeliver_outbox_waiting", "key", postgresql_where=_WAITING, sqlite_where=_WAITING),
    sqlite_autoincrement=True,
)


# These listen to every table, because an Alembic migration makes a `Table` of its own from the columns above.
@event.listens_for(Table, "after_create")
def _create_trigger(table: Table, connection: Connection, **_: Any) -> None:
    _on_the_outbox(table, connection, *CREATE_TRIGGER)


@event.listens_for(Table, "after_drop")
def _drop_trigger(table: Table, connection: Connection, **_: Any) -> None:
    _on_the_outbox(table, connection, DROP_TRIGGER)


def _on_the_outbox(table: Table, connection: Connection, *statements: str) -> None:
    if table.name == outbox.name and table.schema is None and connection.dialect.name == POSTGRESQL:
        for statement in statements:
            connection.execute(DDL(statement))  # type: ignore[no-untyped-call]
