"""`redeliver status`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import attrs
import typer

import redeliver
from redeliver._cli import _options as shared
from redeliver._cli._counting import Count, Row
from redeliver._cli._output import print_json, say, table, warn
from redeliver._cli._sources import AppOption, Scope, SourcesArgument
from redeliver._letters.overview import trouble
from redeliver._letters.text import conceal, counted, explain_safely
from redeliver._shared.urls import scheme_of
from redeliver.adapter import Stats, find_adapter

_HEADINGS = ("SOURCE", "SUBSCRIPTION", ">READY", ">IN FLIGHT", ">WAITING", ">DEAD")
_LATE, _SILENT = 5.0, 20.0
"""Seconds after which the other brokers are shown without one, and seconds of silence after which it counts as down."""


def status(
    sources: SourcesArgument = None,
    broker: shared.BrokersOption = None,
    app: AppOption = None,
    subscription: shared.SubscriptionOption = None,
    policy: shared.PolicyOption = None,
    policy_name: shared.PolicyNameOption = None,
    option: shared.AdapterOptions = None,
    max_dead: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Fail if a source has more dead letters, or can't say.")
    ] = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Count each source's ready, in-flight, waiting and dead messages.

    The source in most trouble comes first. It takes no message and disturbs no worker.
    """
    urls = shared.require_brokers(broker)
    scope = Scope.read(next(iter(urls.values())), app, subscription, policy, policy_name, option)
    scopes = {name: scope.on(url, option) for name, url in urls.items()}
    for url in urls.values():  # Threads that import one client at once can deadlock. Each reports its own failure.
        with contextlib.suppress(redeliver.ConfigurationError):
            find_adapter(scheme_of(url))
    counts = [Count(name, url, scopes[name], sources or (), insist=max_dead is not None) for name, url in urls.items()]
    rows, failures = _of_one(counts[0], as_json) if len(counts) == 1 else _of_several(counts, as_json)

    def place(row: Row) -> str:
        return f"{row.broker}: " * (len(counts) > 1)

    problems = [f"{name}: {failure}" for name, failure in failures.items()]
    known = {(row.source.source, row.source.subscription) for row in rows if not row.unknown}
    if app is None:  # A name alone stands for any of its subscriptions.
        known |= {(name, None) for name, _ in known}
    for row in rows:
        if row.error:
            problems.append(place(row) + row.error)
        elif row.unknown and len(counts) > 1 and (row.source.source, row.source.subscription) in known:
            continue  # It lives on another of the brokers.
        elif row.unknown and app is None:
            problems.append(row.unknown)
        elif row.unknown:  # The name is right, since the app has it.
            warn(f"the source {row.source} is unknown to {row.broker}; its worker has not run there yet")
        elif row.doubt:
            warn(place(row) + row.doubt)
        if max_dead is not None:
            problems += (place(row) + text for text in _too_many(row, max_dead))
    if max_dead is not None:  # A monitor that looks at the wrong broker must not stay green.
        empty = urls.keys() - failures.keys() - {row.broker for row in rows}
        problems += (f"{name} has no sources, so --max-dead has nothing to check" for name in sorted(empty))
    if problems:
        raise redeliver.RedeliverError("; ".join(problems))


def _of_one(count: Count, as_json: bool) -> tuple[list[Row], dict[str, str]]:
    rows, failure = count.result(None)
    if failure is not None:
        raise failure
    if as_json:  # Programs may count on the order of the arguments.
        print_json({"sources": [_record(row) for row in rows]})
    elif rows:
        table(map(_cells, _worst_first(rows)), *_HEADINGS)
    else:
        say(f"{count.name} has no sources.")
    return rows, {}


def _of_several(counts: Sequence[Count], as_json: bool) -> tuple[list[Row], dict[str, str]]:
    """Returns all rows, and the error of each broker that could not be counted to the end."""
    if as_json:
        rows, failures = _gather(counts)
        records = [{"broker": row.broker, **_record(row)} for row in _worst_first(rows) if not row.unknown]
        brokers = [{"broker": count.name, "error": failures.get(count.name)} for count in counts]
        print_json({"sources": records, "brokers": brokers})
        return rows, failures
    deadline = time.monotonic() + _LATE
    late = [count for count in counts if not count.ends_by(deadline)]
    prompt = [count for count in counts if count not in late]
    rows, failures = _print_together(prompt)
    if late:
        warn(f"waiting for {' and '.join(count.name for count in late)}", "note", "dim")
    late_rows, late_failures = _print_together(late)
    return rows + late_rows, failures | late_failures


def _gather(counts: Sequence[Count]) -> tuple[list[Row], dict[str, str]]:
    results = {count.name: count.result(_SILENT) for count in counts}
    failures = {name: explain_safely(failure) for name, (_, failure) in results.items() if failure}
    return [row for rows, _ in results.values() for row in rows], failures


def _print_together(counts: Sequence[Count]) -> tuple[list[Row], dict[str, str]]:
    rows, failures = _gather(counts)
    lines = [[name, "?", "?", *_numbers(Stats())] for name in failures]
    lines += ([row.broker, *_cells(row)] for row in _worst_first(rows) if not row.unknown)
    if lines:
        table(lines, "BROKER", *_HEADINGS)
    for count in counts:
        if count.name not in failures and all(row.broker != count.name for row in rows):
            say(f"{count.name} has no sources.")
    return rows, failures


def _too_many(row: Row, most: int) -> Iterator[str]:
    if row.stats.dead is None:
        yield f"the number of dead letters of {row.source} is unknown, so --max-dead can't pass"
    elif row.stats.dead > most:
        yield f"{row.source} has {counted(row.stats.dead, 'dead letter')}, and --max-dead is {most:,}"


def _worst_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: trouble(None if row.error else row.stats))


def _record(row: Row) -> dict[str, Any]:
    doubt = {"doubt": conceal(row.doubt)} if row.doubt else {}
    return {"source": row.source.source, "subscription": row.source.subscription, **attrs.asdict(row.stats), **doubt}


def _cells(row: Row) -> list[str]:
    *counts, dead = _numbers(row.stats)
    return [row.source.source, row.source.subscription or "-", *counts, "0?" if row.doubt and dead == "0" else dead]


def _numbers(stats: Stats) -> list[str]:
    return ["unknown" if count is None else f"{count:,}" for count in attrs.astuple(stats)]
