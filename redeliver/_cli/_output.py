"""Everything that commands print goes through here, so that no text can drive the terminal or give a password away."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from redeliver._letters.json_form import readable
from redeliver._letters.text import conceal, explain_safely, plain


class ClosedPipe(BaseException):
    """Nobody reads the output any more. Not an `Exception`, so nothing on the way takes it for a broker's failure."""


def console(*, stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    # In a file or a pipe, a wrapped line would only get in the way of grep.
    width = None if terminal else 10_000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def write(text: str | bytes, *, flush: bool = False) -> None:
    """Write to standard output as it is. For rows by the thousand, and for text that is safe already."""
    try:
        if isinstance(text, bytes):
            sys.stdout.buffer.write(text)
        else:
            sys.stdout.write(text)
        if flush:
            sys.stdout.flush()
    except BrokenPipeError:
        raise ClosedPipe from None


def say(text: str = "", style: str = "") -> None:
    write(_rendered(Text(plain(conceal(text)), style), soft_wrap=True), flush=True)


def warn(text: str, label: str = "warning", style: str = "yellow") -> None:
    line = Text.assemble((f"{label}: ", style), plain(conceal(text)))
    try:
        print(_rendered(line, soft_wrap=True, stderr=True), end="", file=sys.stderr, flush=True)
    except BrokenPipeError:
        raise ClosedPipe from None


def _rendered(content: Text | Table, *, soft_wrap: bool = False, stderr: bool = False) -> str:
    """Rich only lays text out. Its releases differ in what they do about a closed pipe."""
    buffer = io.StringIO()
    screen = console(stderr=stderr)
    screen = Console(file=buffer, force_terminal=screen.is_terminal, width=screen.width, height=screen.height)
    screen.print(content, soft_wrap=soft_wrap)
    return buffer.getvalue()


def table(rows: Iterable[Iterable[str | Text]], *headings: str) -> None:
    """Print aligned columns. A heading that starts with ">" is aligned right. `Text` cells must be safe already."""
    grid = Table(box=None, pad_edge=False, show_header=bool(headings), header_style="bold")
    for heading in headings:
        grid.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left")
    for row in rows:
        grid.add_row(*(cell if isinstance(cell, Text) else Text(plain(cell)) for cell in row))
    for column in grid.columns:
        column.overflow = "fold"
    write(re.sub(r"(?m) +$", "", _rendered(grid)), flush=True)


def moment(time: datetime | None) -> str:
    return "unknown" if time is None else f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z"


def print_json(document: Mapping[str, Any]) -> None:
    write(json.dumps(readable(document), indent=2) + "\n")


@contextlib.contextmanager
def streamed_json(key: str) -> Iterator[JsonStream]:
    """Print `{key: [...], **trailer}` item by item. After a failure the document is still whole, and has `error`."""
    stream = JsonStream(key)
    try:
        yield stream
    except (Exception, KeyboardInterrupt) as error:
        if stream.count:
            stream.trailer["error"] = explain_safely(error)
            stream.finish()
        raise
    stream.finish()


class JsonStream:
    def __init__(self, key: str) -> None:
        self._opening = f"{{{json.dumps(key)}: ["
        self.count = 0
        self.trailer: dict[str, Any] = {}

    def add(self, item: Mapping[str, Any]) -> None:
        write(f"{',' if self.count else self._opening}\n{json.dumps(readable(item))}")
        self.count += 1

    def finish(self) -> None:
        rest = json.dumps(readable({"count": self.count, **self.trailer}))
        write(f"{'' if self.count else self._opening}], {rest[1:]}\n")


@contextlib.contextmanager
def progress(doing: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal. The function that it gives advances the bar."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    columns = (doing, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task(doing, total=total))
