"""The file: its schema, its transactions and its checkpoints."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from redeliver import ConfigurationError
from redeliver_sqlite._clock import Clock
from redeliver_sqlite._errors import NoRoom, error_code, translate
from redeliver_sqlite._space import LONGEST_LOG, Space

_Result = TypeVar("_Result")

APPLICATION_ID = int.from_bytes(b"rdlv")
VERSION = 1

# A message is stored once and has an entry in each queue that has yet to ack it, so a claim never rewrites a body.
# A retry has no destination, which hides it from later subscriptions. `due` is Unix time, or 0 for no delay.
# AUTOINCREMENT keeps a stale receipt from naming a later row.
_SCHEMA = f"""
CREATE TABLE messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    destination TEXT,
    due REAL NOT NULL DEFAULT 0,
    key TEXT,
    headers TEXT NOT NULL DEFAULT '{{}}',
    body BLOB NOT NULL
);
CREATE INDEX messages_by_destination ON messages (destination) WHERE destination IS NOT NULL;
CREATE TABLE queues (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    destination TEXT NOT NULL,
    subscription TEXT NOT NULL,
    UNIQUE (destination, subscription)
);
CREATE TABLE entries (
    message INTEGER NOT NULL,
    queue INTEGER NOT NULL,
    due REAL NOT NULL,
    key TEXT,
    consumer INTEGER NOT NULL DEFAULT 0,
    deliveries INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (message, queue)
) WITHOUT ROWID;
CREATE INDEX entries_in_order ON entries (queue, consumer, due, message);
CREATE TABLE consumers (id INTEGER PRIMARY KEY AUTOINCREMENT, queue INTEGER NOT NULL);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {VERSION}
"""


class Database:
    """One connection that threads take turns on: SQLite has one writer anyway, and its own waiting is by sleeps."""

    def __init__(self, path: Path, timeout: float) -> None:
        self.path = path
        self.lock = threading.RLock()
        self.clock = Clock()
        self.space = Space(path)
        self._timeout = timeout
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        with _registry_lock:
            _databases.add(self)

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self.lock:
            try:
                if self._connection is None:
                    self._connection = self._with_reserve(self._open)
                    self._inode = self._inode_now()
                elif self._inode != self._inode_now():  # SQLite would go on writing where nobody can read.
                    raise ConfigurationError(f"{self.path} was deleted or replaced while in use; connect again")
                yield self._connection
            except sqlite3.Error as error:
                raise translate(error, self.path, self._timeout) from error

    def write(
        self, change: Callable[[sqlite3.Connection], _Result], *, sync: bool = False, use_reserve: bool = True
    ) -> _Result:
        """Run `change` in a transaction, and once more if the disk was full.

        Without `sync` a power cut may undo it, which for a claim or an ack means a redelivery.
        """

        def transaction() -> _Result:
            with self.reading() as connection:
                connection.execute("PRAGMA synchronous = FULL" if sync else "PRAGMA synchronous = NORMAL")
                with connection:
                    self._when_free(connection, "BEGIN IMMEDIATE")
                    result = change(connection)
                if self.space.needs_checkpoint():
                    self._checkpoint(connection, wait=0)
                return result

        with self.lock:
            return self._with_reserve(transaction) if use_reserve else transaction()

    def is_closed(self) -> bool:
        return self._connection is None

    def close(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def _with_reserve(self, action: Callable[[], _Result]) -> _Result:
        with contextlib.suppress(NoRoom):
            return action()
        self.space.release()
        if self._connection is not None:
            with self.reading() as connection:
                # Some builds overwrite what is deleted, and so an ack needs as much room as its message.
                connection.execute("PRAGMA secure_delete = OFF")
                self._checkpoint(connection, wait=self._timeout)
        return action()

    def _checkpoint(self, connection: sqlite3.Connection, *, wait: float) -> None:
        """Copy the log into the file, so that the next write can start the log again. If this fails, nothing changes.

        Before 3.51.3, a write during a checkpoint can make SQLite drop commits. No mode of checkpoint rules that out,
        so another connection holds the write lock meanwhile.
        """
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(sqlite3.connect(f"{self.path.as_uri()}?mode=rw", timeout=wait, uri=True)) as guard,
        ):
            guard.execute("BEGIN IMMEDIATE")
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def _inode_now(self) -> int | None:
        try:
            return os.stat(self.path).st_ino
        except OSError:
            return None

    def _open(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.path, timeout=self._timeout, isolation_level=None, check_same_thread=False)
        try:
            # Checked before the switch to WAL, which would change somebody else's file.
            empty = self._check(connection)
            self._when_free(connection, "PRAGMA journal_mode = WAL")
            connection.execute(f"PRAGMA journal_size_limit = {LONGEST_LOG}")
            connection.execute("PRAGMA wal_autocheckpoint = 0")
            connection.execute("PRAGMA fullfsync = ON")  # On macOS a plain fsync stops at the drive's cache.
            if empty:
                with connection:
                    self._when_free(connection, "BEGIN IMMEDIATE")
                    if self._check(connection):
                        for statement in _SCHEMA.split(";"):
                            connection.execute(statement)
        except BaseException as error:
            connection.close()
            if isinstance(error, sqlite3.Error):
                raise translate(error, self.path, self._timeout) from error
            raise
        return connection

    def _check(self, connection: sqlite3.Connection) -> bool:
        """Whether the database is still empty. Raise if it holds anything but this schema."""
        application, version, objects = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not (application or version or objects):
            return True
        if application != APPLICATION_ID:
            raise ConfigurationError(f"{self.path} is another program's database; give redeliver a file of its own")
        if version != VERSION:
            raise ConfigurationError(
                f"{self.path} has schema version {version}, and this release reads version {VERSION}; upgrade redeliver"
            )
        return False

    def _when_free(self, connection: sqlite3.Connection, statement: str) -> None:
        # SQLite's own wait slows to one try in 100 ms, so a busy writer starves the others; and the switch to WAL
        # does not wait at all.
        deadline = time.monotonic() + self._timeout
        connection.execute("PRAGMA busy_timeout = 0")
        try:
            while True:
                try:
                    connection.execute(statement)
                    return
                except sqlite3.OperationalError as error:
                    if error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                time.sleep(0.001)
        finally:
            connection.execute(f"PRAGMA busy_timeout = {self._timeout * 1000:.0f}")


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_registry_lock = threading.Lock()
_forking: list[Database] = []


def _before_fork() -> None:
    # A child that inherits an open database believes that it holds the parent's file locks, and can corrupt the file.
    _registry_lock.acquire()
    for database in list(_databases):
        database.lock.acquire()
        _forking.append(database)
        database.close()


def _after_fork() -> None:
    while _forking:
        _forking.pop().lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
