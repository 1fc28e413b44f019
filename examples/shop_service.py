"""A whole service: two sources, typed bodies, a timeout, back-pressure, a batch and a lifespan.

From this directory, with the extra `prometheus` and pydantic installed:

    export REDELIVER_BROKER=sqlite:///queue.db
    redeliver run shop_service:app --http 127.0.0.1:9000

Then, in another terminal:

    redeliver send payments '{"id": "o1", "card": "valid", "cents": 2500}'
    redeliver send clicks '{"page": "/checkout"}'
    curl http://127.0.0.1:9000/metrics

The other cards are "expired", "busy" and "slow". The results are in shop.db.
"""

import asyncio
import contextlib
import sqlite3
from collections.abc import AsyncIterator, Sequence

from pydantic import BaseModel

import redeliver
from redeliver import Batch, Message


class Order(BaseModel):
    id: str
    card: str
    cents: int


class Click(BaseModel):
    page: str


class Bank:
    """Stands in for an HTTP API. A busy or slow card has its trouble only once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    async def charge(self, order: Order) -> tuple[int, dict[str, str]]:
        first = order.id not in self._seen
        self._seen.add(order.id)
        if first and order.card == "slow":
            await asyncio.sleep(3600)
        if first and order.card == "busy":
            return 429, {"Retry-After": "1"}
        return (402 if order.card == "expired" else 200), {}


def insert(statement: str, rows: Sequence[tuple[object, ...]]) -> None:
    with contextlib.closing(sqlite3.connect("shop.db", timeout=30)) as database, database:
        database.executemany(statement, rows)


@contextlib.asynccontextmanager
async def lifespan() -> AsyncIterator[None]:
    """Each process enters this once. Open pools and HTTP clients here, and close them after the `yield`."""
    with contextlib.closing(sqlite3.connect("shop.db", timeout=30)) as database:
        database.execute("CREATE TABLE IF NOT EXISTS charges (id TEXT PRIMARY KEY, cents INTEGER)")
        database.execute("CREATE TABLE IF NOT EXISTS clicks (id TEXT PRIMARY KEY, page TEXT)")
    app.broker.declare("charged")
    print("the shop is open")
    yield
    print("the shop is closed")


bank = Bank()
app = redeliver.App(policy=redeliver.RedeliveryPolicy(delays=["1s", "10s", "1m"]), lifespan=lifespan)


@app.listen("payments", decode=Order.model_validate_json, timeout="2s", rate="10/s", concurrency=8)
async def charge(message: Message[Order]) -> None:
    order = message.value
    status, headers = await bank.charge(order)
    if status == 429:
        raise redeliver.Defer(headers["Retry-After"], pause=True)
    if status == 402:
        raise redeliver.Reject("the card has expired")
    # A message can come twice, so the order's id is the key of both effects.
    await asyncio.to_thread(insert, "INSERT OR IGNORE INTO charges VALUES (?, ?)", [(order.id, order.cents)])
    await app.broker.apublish("charged", message.body, id=order.id)


@app.listen("clicks", decode=Click.model_validate_json, batch=Batch(size=500, wait="1s"))
def record(messages: Sequence[Message[Click]]) -> None:
    insert("INSERT OR IGNORE INTO clicks VALUES (?, ?)", [(message.id, message.value.page) for message in messages])
