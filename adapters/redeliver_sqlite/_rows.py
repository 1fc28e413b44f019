"""What the sender, the consumer and the browser share about a message's rows."""

from __future__ import annotations

import json
import sqlite3
from typing import NamedTuple

from redeliver.adapter import Delivery, Route

# As bytes, so that a row that was edited by hand can't fail the whole query.
CONTENT = "CAST(headers AS BLOB), CAST(body AS BLOB)"


class Entry(NamedTuple):
    """The receipt of a claimed message."""

    message: int
    queue: int
    consumer: int


def find_queue(connection: sqlite3.Connection, route: Route) -> int | None:
    query = "SELECT id FROM queues WHERE destination = ? AND subscription = ?"
    row = connection.execute(query, (route.source, route.subscription or "")).fetchone()
    return int(row[0]) if row else None


def to_delivery(headers: bytes, body: bytes | None, receipt: object, redeliveries: int = 0) -> Delivery:
    try:
        parsed = json.loads(headers.decode())
    except (ValueError, RecursionError):
        parsed = None
    if type(parsed) is dict:
        return Delivery(body or b"", parsed, receipt, redeliveries=redeliveries)
    return Delivery(body or b"", {}, receipt, unreadable=f"its headers are not a JSON object: {headers[:200]!r}")


def settle(connection: sqlite3.Connection, entries: list[Entry]) -> None:
    connection.executemany("DELETE FROM entries WHERE message = ? AND queue = ? AND consumer = ?", entries)
    connection.executemany(
        "DELETE FROM messages WHERE id = ? AND NOT EXISTS (SELECT 1 FROM entries WHERE message = messages.id)",
        [(entry.message,) for entry in entries],
    )
