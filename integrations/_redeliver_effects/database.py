"""What the inbox and the outbox need from a database, and the parts of their format that are not plain tables."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from redeliver import ConfigurationError

FORMAT = 1
"""Every row says which version of the format it has. docs/effects.md describes it."""

POSTGRESQL, SQLITE = "postgresql", "sqlite"
CHANNEL = "redeliver_outbox"

# A row is numbered when it is written, but a transaction that wrote first may commit last. So a deferred trigger
# numbers it again during the commit. That needs no lock, and writers never wait for each other. SQLite needs no
# trigger, because it has one writer at a time. Django's first migration runs these, so they must not change.
CREATE_TRIGGER = (
    "CREATE OR REPLACE FUNCTION redeliver_outbox_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN"
    " EXECUTE 'UPDATE ' || CAST(TG_RELID AS regclass) || ' SET seq = DEFAULT WHERE seq = $1' USING NEW.seq;"
    f" PERFORM pg_notify('{CHANNEL}', '');"
    " RETURN NULL; END $$",
    "CREATE CONSTRAINT TRIGGER redeliver_outbox_commit AFTER INSERT ON redeliver_outbox"
    " DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION redeliver_outbox_commit()",
)
DROP_TRIGGER = "DROP FUNCTION IF EXISTS redeliver_outbox_commit() CASCADE"


class Execute(Protocol):
    """Runs one statement, whose parameters are written `:name`, and returns its rows."""

    def __call__(self, sql: str, parameters: Mapping[str, Any], /) -> Sequence[Sequence[Any]]: ...


class Subscription(Protocol):
    """A connection that listens to `CHANNEL`."""

    def wait(self, seconds: float) -> bool:
        """Whether a notification came. It raises if the connection is lost."""

    def close(self) -> None: ...


class Database(Protocol):
    """The relay's connections. Only the relay's thread calls the methods."""

    name: str
    dialect: str
    how_to_migrate: str

    def transaction(self) -> AbstractContextManager[Execute]:
        """At the isolation level READ COMMITTED."""

    def listen(self) -> Subscription | None:
        """`None` if the driver can't."""

    def close(self) -> None:
        """Drop the connections. Another call opens new ones."""


def check_dialect(dialect: str) -> None:
    if dialect not in (POSTGRESQL, SQLITE):
        raise ConfigurationError(f"the inbox and the outbox can't work on {dialect}; use PostgreSQL or SQLite")


def now() -> int:
    """The tables hold times as milliseconds since 1970."""
    return round(time.time() * 1000)


def brief(error: BaseException) -> str:
    """Only the first line, because a database library adds the statement and its parameters below it."""
    first_line = str(error).strip().partition("\n")[0]
    return storable(f"{type(error).__name__}: {first_line}")


def storable(text: str) -> str:
    """For people to read. PostgreSQL takes no NUL, and no driver takes half of a surrogate pair."""
    return text[:1000].replace("\0", "\\x00").encode(errors="backslashreplace").decode()
