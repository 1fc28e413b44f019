"""Reading dead letters in place."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from redeliver.adapter import Browser, Delivery
from redeliver_sqlite._database import Database
from redeliver_sqlite._rows import CONTENT, Letter, take_letter, to_delivery

_BATCH_BYTES = 4 * 2**20


class SQLiteBrowser(Browser):
    """Pages by id through the letters that were there at the start, and holds nothing between pages."""

    def __init__(self, database: Database, destination: str) -> None:
        self._database = database
        self._destination = destination
        self._position = 0
        with database.reading() as connection:
            (self._end,) = connection.execute("SELECT max(id) FROM messages").fetchone()

    def read(self, limit: int) -> Sequence[Delivery]:
        letters = []
        size = 0
        query = f"SELECT id, {CONTENT} FROM messages WHERE destination = ? AND id > ? AND id <= ? ORDER BY id LIMIT ?"
        with (
            self._database.reading() as connection,
            contextlib.closing(
                connection.execute(query, (self._destination, self._position, self._end, limit))
            ) as rows,
        ):
            for message, headers, body in rows:
                self._position = message
                letters.append(to_delivery(headers, body, Letter(message)))
                size += len(headers) + len(letters[-1].body)
                if size > _BATCH_BYTES:
                    break
        return letters

    def remove(self, letters: Sequence[Delivery]) -> int:
        left = [letter.receipt for letter in letters if not letter.receipt.redriven]
        if not left:
            return len(letters)
        taken = self._database.write(lambda connection: sum(take_letter(connection, letter) for letter in left))
        return len(letters) - len(left) + taken

    def close(self) -> None:
        """Nothing is held."""
