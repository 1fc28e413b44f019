"""The relay's statements on the outbox table."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from _redeliver_effects.database import FORMAT, POSTGRESQL, Database, Execute, now
from redeliver import ConfigurationError

_MOST_ROWS, _MOST_BYTES = 1000, 16 * 2**20
_LOCK_CLASS = 0x7265646C

# The time limit frees the lock of a relay that is frozen or cut off. The planner's figures are often stale for a table
# that fills and empties, and it would then sort the whole backlog for each turn.
_TAKE_TURN = (
    f"SELECT pg_try_advisory_xact_lock({_LOCK_CLASS}, CAST(CAST(to_regclass('redeliver_outbox') AS oid) AS integer)),"
    " set_config('idle_in_transaction_session_timeout', '120s', true),"
    " set_config('enable_sort', 'off', true), set_config('jit', 'off', true)"
)
# There is no cursor that a late commit could fall behind: a row stays until it is sent.
_DUE = f"""
SELECT format, seq, destination, message_id, key, body, fields, refusals FROM (
    SELECT *, sum(length(body)) OVER (ORDER BY seq) - length(body) AS bytes_before FROM (
        SELECT * FROM redeliver_outbox AS this
        WHERE set_aside_at IS NULL AND (retry_at IS NULL OR retry_at <= :now) AND NOT EXISTS (
            SELECT 1 FROM redeliver_outbox AS waiting WHERE waiting.key = this.key AND waiting.retry_at > :now
        )
        ORDER BY seq LIMIT {_MOST_ROWS}
    ) AS first_rows
) AS sized WHERE bytes_before < {_MOST_BYTES} ORDER BY seq
"""
_COUNT = (
    "SELECT count(*) - count(set_aside_at), min(CASE WHEN set_aside_at IS NULL THEN created_at END),"
    " count(retry_at), count(set_aside_at) FROM redeliver_outbox"
)
_FIND_ON_POSTGRESQL = (
    "SELECT to_regclass('redeliver_outbox') IS NOT NULL, EXISTS (SELECT 1 FROM pg_trigger"
    " WHERE tgrelid = to_regclass('redeliver_outbox') AND tgname = 'redeliver_outbox_commit' AND tgenabled <> 'D')"
)


class Census(NamedTuple):
    backlog: int
    oldest_written_at: int | None
    waiting: int
    """Rows that the broker did not confirm, and that will be tried again."""

    set_aside: int


class Turn:
    """What the one relay whose turn it is can do."""

    def __init__(self, execute: Execute, dialect: str) -> None:
        self._execute = execute
        self._dialect = dialect

    def due(self, *, untried: bool = False) -> list[Sequence[Any]]:
        """The next rows, as `rows.unpack` takes them. A key whose row waits for a retry has none among them."""
        found = self._execute(_DUE, {"now": 0 if untried else now()})
        if newer := [row[0] for row in found if row[0] > FORMAT]:
            raise ConfigurationError(
                f"the outbox has rows of format {newer[0]}, and this release reads up to {FORMAT}; upgrade the relay"
            )
        return [row[1:] for row in found]

    def delete(self, numbers: Sequence[int]) -> None:
        self._change("DELETE FROM redeliver_outbox", numbers, {})

    def postpone(self, numbers: Sequence[int], seconds: float, refusals: int, error: str) -> None:
        self._mark(numbers, retry_at=now() + round(seconds * 1000), refusals=refusals, error=error)

    def set_aside(self, numbers: Sequence[int], error: str) -> None:
        self._mark(numbers, set_aside_at=now(), retry_at=None, refusals=0, error=error)

    def _mark(self, numbers: Sequence[int], **columns: Any) -> None:
        changes = ", ".join(f"{name} = :{name}" for name in columns)
        self._change(f"UPDATE redeliver_outbox SET {changes}", numbers, columns)

    def _change(self, statement: str, numbers: Sequence[int], values: Mapping[str, Any]) -> None:
        if not numbers:
            return
        if self._dialect == POSTGRESQL:
            self._execute(f"{statement} WHERE seq = ANY(CAST(:seqs AS bigint[]))", {**values, "seqs": list(numbers)})
        else:
            where = "WHERE seq IN (SELECT value FROM json_each(:seqs))"
            self._execute(f"{statement} {where}", {**values, "seqs": json.dumps(numbers)})


class OutboxTable:
    """It belongs to the relay's thread."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._lock_file = ""

    def check(self) -> None:
        name, cure = self._database.name, self._database.how_to_migrate
        if self._database.dialect == POSTGRESQL:
            ((table, trigger),) = self._alone(_FIND_ON_POSTGRESQL, {})
        else:
            table, trigger = self._alone("SELECT 1 FROM sqlite_master WHERE name = 'redeliver_outbox'", {}), True
            ((path,),) = self._alone("SELECT file FROM pragma_database_list WHERE name = 'main'", {})
            self._lock_file = path and f"{path}-relay"
        if not table:
            raise ConfigurationError(f"the database {name!r} has no table redeliver_outbox; {cure}")
        if not trigger:
            raise ConfigurationError(
                f"redeliver_outbox in the database {name!r} lacks its trigger, so messages would not be in the order "
                "of their commits; create it with the SQL in redeliver's docs/effects.md"
            )

    def count(self) -> Census:
        return Census(*self._alone(_COUNT, {})[0])

    @contextlib.contextmanager
    def turn(self) -> Iterator[Turn | None]:
        """`None` while it is another relay's turn. Both kinds of lock end with their process."""
        dialect = self._database.dialect
        if dialect == POSTGRESQL:
            with self._database.transaction() as execute:
                yield Turn(execute, dialect) if execute(_TAKE_TURN, {})[0][0] else None
        else:
            # A lock on the database itself would stop every writer for as long as the broker takes to answer.
            with contextlib.closing(sqlite3.connect(self._lock_file or ":memory:", timeout=0)) as lock:
                yield Turn(self._alone, dialect) if _take(lock) else None

    def _alone(self, sql: str, parameters: Mapping[str, Any]) -> Sequence[Sequence[Any]]:
        with self._database.transaction() as execute:
            return execute(sql, parameters)


def _take(lock: sqlite3.Connection) -> bool:
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True
