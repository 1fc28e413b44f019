"""Which consumers are alive. Each locks an empty file, and the system frees the lock when the process dies.

Unlike a lease this needs no clock: a death shows at once, and a stalled process keeps its messages. The lock is
SQLite's own, which is portable and also works between two consumers in one process.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import weakref
from pathlib import Path

from redeliver_sqlite._errors import error_code


class Presence:
    def __init__(self, database: Path, consumer: int) -> None:
        self._path = _lock_file(database, consumer)
        self._lock = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        try:
            self._lock.execute("PRAGMA journal_mode = OFF")
            self._lock.execute("BEGIN EXCLUSIVE")
        except BaseException:
            self._lock.close()
            raise
        _held.add(self)

    def end(self) -> None:
        self._lock.close()
        _remove(self._path)


def has_died(database: Path, consumer: int) -> bool:
    path = _lock_file(database, consumer)
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
            probe.execute("PRAGMA user_version")
    except sqlite3.Error as error:
        return error_code(error) == sqlite3.SQLITE_CANTOPEN and not os.path.exists(path)
    return True


def clear_away(database: Path, consumer: int) -> None:
    """Delete the lock file of a consumer that has died."""
    _remove(_lock_file(database, consumer))


def _lock_file(database: Path, consumer: int) -> Path:
    return database.with_name(f"{database.name}-consumer-{consumer}")


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


_held: weakref.WeakSet[Presence] = weakref.WeakSet()


def _forget_the_parents_locks() -> None:
    # The child holds none of them, but SQLite's own record would go on telling it that those consumers live.
    for presence in list(_held):
        presence._lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_locks)
