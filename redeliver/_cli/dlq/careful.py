"""`dlq redrive --careful`: what it says while it watches, and how it ends."""

from __future__ import annotations

import math
import time

from redeliver import RedeliverError
from redeliver._cli._output import warn
from redeliver._cli.dlq.changing import Change
from redeliver._cli.dlq.printing import print_rows
from redeliver._cli.dlq.selection import Selection
from redeliver._letters.careful import Report
from redeliver._letters.json_form import to_record
from redeliver._letters.view import redrive_carefully

_SAY_EVERY = 10.0


def check_not_paused(selection: Selection) -> None:
    file = selection.scope.file
    if file is not None and file.table_of(selection.source.source).paused:
        raise RedeliverError(
            f"the policy file has paused {selection.source.source}, so no worker would take a sample; resume it first"
        )


def redrive_with_care(selection: Selection, change: Change, rate: float | None, foreign: bool) -> None:
    latest, said_at = Report(), -math.inf
    where = selection.chooser(foreign=foreign)

    def on_report(report: Report) -> None:
        nonlocal latest, said_at, where
        if report.state == "sending" and latest.state != "sending":
            where, said_at = selection.chooser(foreign=foreign), -math.inf  # It counts what one pass leaves out.
        if report.state == "watching" and time.monotonic() - said_at >= _SAY_EVERY:
            warn(f"{report.sent:,} sent, {report.stayed_away:,} stayed away. {report.text}", "progress", "dim")
            said_at = time.monotonic()
        latest = report
        change.unwatched, change.is_watching = report.unknown, report.state == "watching"

    with change.running():
        end = redrive_carefully(
            selection.view,
            where=lambda letter: change.note_choice(where(letter)),
            limit=selection.limit,
            include_foreign=True,
            rate=rate,
            on_progress=change.advance,
            on_report=on_report,
        )
    examples = [to_record(letter, traceback=False) for letter in end.examples]
    record = {"outcome": end.state, "stayed_away": end.stayed_away, "came_back": end.came_back, "examples": examples}
    change.report(f" {end.text}" if end.state == "done" and end.text else "", careful=record | {"notes": end.notes})
    if end.state != "done":
        if not selection.as_json:
            print_rows(end.examples)
        raise RedeliverError(end.text)
    change.check()
