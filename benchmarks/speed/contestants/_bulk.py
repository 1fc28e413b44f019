"""The bulk insert that the contestants with batches share."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Sequence

from benchmarks.speed.trial import Meter

SIZE, WAIT = 500, 0.05
PREFETCH = 2 * SIZE


class Table:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        path = os.path.join(os.environ["REDELIVER_STATE_DIR"], "rows.db")
        self._database = sqlite3.connect(path, check_same_thread=False)
        self._database.execute("PRAGMA journal_mode = WAL")
        self._database.execute("CREATE TABLE rows (body BLOB)")

    def insert(self, bodies: Sequence[bytes]) -> None:
        with self._database:
            self._database.executemany("INSERT INTO rows VALUES (?)", zip(bodies))
        for _ in bodies:
            self._meter.tick()
