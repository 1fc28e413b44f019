"""The time by which delayed messages become due. A step of the wall clock does not move it.

Due times are Unix times, because only those outlast a reboot. While the machine runs, "now" is its uptime plus an
offset that the file keeps. When the wall clock has stepped, the offset and all due times are moved together.
"""

from __future__ import annotations

import contextlib
import sqlite3
import time
from pathlib import Path

from redeliver_sqlite._errors import error_code

_SMALLEST_STEP = 1.0


class Clock:
    """Where the system does not tell one boot from the next, this is the wall clock."""

    def __init__(self) -> None:
        self._boot = ""
        with contextlib.suppress(OSError):
            self._boot = Path("/proc/sys/kernel/random/boot_id").read_text()
            self._boot += Path("/proc/self/timens_offsets").read_text()  # A container may have its own uptime.

    def now(self, connection: sqlite3.Connection) -> float:
        offset = self._stored_offset(connection)
        return time.time() if offset is None else _uptime() + offset

    def is_set(self, connection: sqlite3.Connection) -> bool:
        if not self._boot:
            return True
        stored = self._stored_offset(connection)
        return stored is not None and abs(_offset() - stored) < _SMALLEST_STEP

    def set(self, connection: sqlite3.Connection) -> None:
        """Bring the file into line with the wall clock, inside the caller's transaction."""
        if self.is_set(connection):
            return
        offset, stored = _offset(), self._stored_offset(connection)
        if stored is not None:
            for table in ("messages", "entries"):
                connection.execute(f"UPDATE {table} SET due = max(due + ?, 1) WHERE due > 0", (offset - stored,))
        connection.execute("CREATE TABLE IF NOT EXISTS clock (boot TEXT NOT NULL, booted_at REAL NOT NULL)")
        connection.execute("DELETE FROM clock")
        connection.execute("INSERT INTO clock VALUES (?, ?)", (self._boot, offset))

    def _stored_offset(self, connection: sqlite3.Connection) -> float | None:
        try:
            row = connection.execute("SELECT booted_at FROM clock WHERE boot = ?", (self._boot,)).fetchone()
        except sqlite3.OperationalError as error:
            if error_code(error) != sqlite3.SQLITE_ERROR:
                raise
            return None  # The table is made at its first use.
        return float(row[0]) if row else None


def _uptime() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _offset() -> float:
    # A pause between the two readings can only lower the result.
    return max(time.time() - _uptime() for _ in range(2))
