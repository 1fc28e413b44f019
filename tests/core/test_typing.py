"""What strict mypy says to a user."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import json
from collections.abc import Sequence
from dataclasses import dataclass

from redeliver import App, Batch, Broker, Listener, Message


@dataclass
class Order:
    total: int


def read_order(body: bytes) -> Order:
    return Order(int(body))


app = App()


@app.listen("a", decode=read_order, timeout="30s", rate="10/s")
def typed(message: Message[Order]) -> int:
    return message.value.total


@app.listen("b", decode=read_order)
async def misspelt(message: Message[Order]) -> None:
    print(message.value.totl)  # wrong


@app.listen("c", decode=int)  # wrong
def other_type(message: Message[Order]) -> None: ...


@app.listen("d", decode=read_order, batch=Batch(size=5))
def many(messages: Sequence[Message[Order]]) -> None: ...


@app.listen("e", decode=int, batch=Batch(size=5))  # wrong
def many_of_another_type(messages: Sequence[Message[Order]]) -> None: ...


@app.listen("f", batch=Batch(size=5))  # wrong
def one_for_many(message: Message) -> None: ...


@app.listen("g", decode=json.loads)
def bare(message: Message) -> None:
    print(message.value["anything"])


def wire(broker: Broker) -> int:
    broker.workers(app).run()
    broker.worker("q", Listener(typed, decode=read_order))
    broker.worker("q", Listener(bare, decode=json.loads))
    broker.worker("q", Listener(many, decode=read_order), batch=Batch())
    broker.worker("q", Listener(lambda message: message.body))
    broker.worker("q", lambda message: message.body)
    Listener(typed, decode=int)  # wrong
    app.listen("q", concurency=2)  # wrong
    return typed(Message(b"", value=Order(1)))
"""


@pytest.mark.slow
def test_a_wrong_field_or_decoder_is_an_error_and_nothing_else_is(tmp_path):
    (tmp_path / "shop.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "--config-file=", "shop.py"]
    root = str(Path(__file__).parents[2])
    output = subprocess.run(command, cwd=tmp_path, env={"MYPYPATH": root}, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"shop.py:(\d+): error", output))) == wrong, output
