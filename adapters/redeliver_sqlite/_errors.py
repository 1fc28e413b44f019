"""The one place where sqlite3's exceptions become the library's."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from redeliver import BrokerUnavailable, ConfigurationError, RedeliverError

_PERMANENT = {
    sqlite3.SQLITE_NOTADB: "it is not a redeliver database; name another file",
    sqlite3.SQLITE_CORRUPT: "restore it from a backup, or salvage it with the sqlite3 shell's .recover",
    sqlite3.SQLITE_READONLY: "this user must be able to write to the file and to its directory",
}
# A quota or a limit on file size shows as a failed write, and not as a full disk.
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)


class NoRoom(BrokerUnavailable):
    """A file could not grow, and nothing was committed."""


def error_code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def translate(error: sqlite3.Error, path: Path, timeout: float) -> RedeliverError:
    code = error_code(error)
    if code in _PERMANENT:
        return ConfigurationError(f"can't use {path} ({error}): {_PERMANENT[code]}")
    if code == sqlite3.SQLITE_BUSY:
        return BrokerUnavailable(
            f"another process kept {path} locked for {timeout:g} s; end its transaction, or raise the timeout setting"
        )
    if getattr(error, "sqlite_errorcode", 0) in _NO_ROOM:
        return NoRoom(f"can't write to {path} ({error}); free some space")
    return BrokerUnavailable(f"can't use {path}: {error}")
