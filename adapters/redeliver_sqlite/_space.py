"""Room on the disk. Claiming and acking are writes too, so a full disk would stop the workers that could empty it."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
from pathlib import Path

from redeliver_sqlite._errors import NoRoom

LONGEST_LOG = 4 * 2**20
_STEP = 2**18


class Space:
    """Publishers keep a reserve in a file beside the database. Whoever else runs out of room deletes it."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._log = f"{database}-wal"
        self._reserve = f"{database}-reserve"

    def free(self) -> float:
        try:
            total, _, free = shutil.disk_usage(self._database)
        except OSError:
            return math.inf
        return free if total else math.inf

    def needs_checkpoint(self) -> bool:
        # A checkpoint needs as much room as the log takes, so on a nearly full disk the log is kept short.
        return _size(self._log) > LONGEST_LOG or self.free() < 2 * LONGEST_LOG

    def admit(self, size: int) -> None:
        """Top up the reserve. Refuse new messages that would leave no room for their own checkpoint."""
        wanted = (min(_size(self._log), LONGEST_LOG) // _STEP + 2) * _STEP
        missing = max(wanted - _size(self._reserve), 0)
        if self.free() < missing + 2 * size + _STEP:
            raise NoRoom(f"the disk that holds {self._database} is full; free some space")
        if missing:
            with contextlib.suppress(OSError), open(self._reserve, "ab") as reserve:
                reserve.write(os.urandom(missing))  # A file system that compresses would not store zeros.

    def release(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._reserve)


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0
