"""`redeliver dlq`."""

from __future__ import annotations

import functools
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import attrs
import typer

import redeliver
from redeliver import ConfigurationError, DeadLetter, Message, RedeliverError
from redeliver._cli import _options as shared
from redeliver._cli._output import print_json, progress, say, streamed_json, warn, write
from redeliver._cli._sources import AppOption, Scope, check_subscription
from redeliver._cli.dlq.careful import check_not_paused, redrive_with_care
from redeliver._cli.dlq.changing import Change, confirm, count_chosen, mention_foreign
from redeliver._cli.dlq.editing import edited_body, read_body
from redeliver._cli.dlq.printing import is_foreign, print_letter, print_raw, print_rows
from redeliver._cli.dlq.selection import Selection, SourceArgument, with_selection
from redeliver._cli.dlq.stopping import stoppable
from redeliver._cli.dlq.summary import Summary
from redeliver._cli.dlq.target import check_target
from redeliver._letters.careful import refuse_careful_to
from redeliver._letters.identity import mark_of
from redeliver._letters.json_form import to_record
from redeliver._letters.redrive import batch_size
from redeliver._letters.saved_file import check_is_new
from redeliver._letters.text import counted, explain_safely

app = typer.Typer(help="Look at dead letters, repair them, send them back or delete them.", rich_markup_mode=None)

_DryRun = Annotated[bool, typer.Option("--dry-run", help="List what would be taken, and change nothing.")]
_IncludeForeign = Annotated[
    bool, typer.Option("--include-foreign", help="Also take letters that name no source, which may be anyone's.")
]
_WHERE_ELSE = "if you expected some, use the workers' --broker, --subscription and --policy"


def _check_rate(rate: float | None) -> float | None:
    if rate is not None and not 0.001 <= rate < math.inf:
        raise ConfigurationError("--rate must be a number of messages a second, 0.001 or more")
    return rate


@app.command("summary")
@with_selection
def summary(selection: Selection) -> None:
    """Count dead letters by error type and call site."""
    groups = Summary()
    with selection.letters() as letters, progress("Reading", None) as advance:
        for letter in letters:
            groups.add(letter)
            if groups.count % 100 == 0:
                advance(100)
    if selection.as_json:
        print_json({**groups.as_record(), "truncated": selection.view.truncated, **selection.misses_as_record()})
    elif groups.count:
        groups.print(selection.place)
    elif not selection.view.truncated:
        say(f"There are {selection.nothing()}; {_WHERE_ELSE}.")


@app.command("list")
@with_selection
def list_(selection: Selection) -> None:
    """Print one line for each dead letter. They stay where they are."""
    if not _list(selection, foreign=True) and not selection.as_json and not selection.view.truncated:
        warn(f"{selection.nothing()}; {_WHERE_ELSE}", "note", "dim")


@app.command("show")
@with_selection
def show(
    selection: Selection,
    id: Annotated[str | None, typer.Argument(metavar="ID", help="Default: the first that the filters allow.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Print only the body's bytes: nothing decoded or hidden.")] = False,
) -> None:
    """Print a dead letter in full. It stays where it is.

    With an id, it prints all that have it.
    """
    if raw and selection.as_json:
        raise ConfigurationError("--raw and --json are two forms of output; choose one")
    if id is not None:
        selection.where = attrs.evolve(selection.where, ids=selection.where.ids | {id})
    if not selection.where.ids:  # With ids it reads on, since letters may share one, and a purge would take them all.
        selection.limit = selection.limit or 1
    with selection.letters() as letters:
        first = next(letters, None)
        if first is None:
            selection.check_complete()
            raise RedeliverError(f"{selection.nothing()}; {_WHERE_ELSE}")
        if selection.as_json:
            with streamed_json("letters") as stream:
                stream.add(to_record(first, traceback=True))
                for letter in letters:
                    stream.add(to_record(letter, traceback=True))
                stream.trailer["truncated"] = selection.view.truncated
        elif raw:
            if any(letter.message.body != first.message.body for letter in letters):
                raise RedeliverError("--raw prints one body, and these letters have several; add a filter or --limit 1")
            print_raw(first)
        else:
            print_letter(first)
            for letter in letters:
                write("\n")
                print_letter(letter)


@app.command("redrive")
@with_selection
def redrive(
    selection: Selection,
    include_foreign: _IncludeForeign = False,
    dry_run: _DryRun = False,
    rate: Annotated[
        float | None, typer.Option(metavar="N", callback=_check_rate, help="At most N messages a second.")
    ] = None,
    careful: Annotated[
        bool,
        typer.Option(
            "--careful",
            help="Send 10, watch the workers, and send more only while they stay away. If any comes back, or if it "
            "can't tell, the status is 1. Give it the workers' --policy or --app.",
        ),
    ] = False,
    to: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="Send them to this other source, which must have a worker.")
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Don't ask if --to has several subscriptions, or can't be checked.")
    ] = False,
) -> None:
    """Send dead letters back for a fresh set of attempts.

    They go only to the subscription that failed them, each once, behind the later messages of their keys. Stopping it
    at any moment loses nothing, but up to 200 may then be delivered twice.
    """
    if to is not None:
        refuse_careful_to(careful, to)
        check_target(selection, to, ask=not (yes or dry_run))
    selection.pin_ids()
    if dry_run:
        return _rehearse(selection, "redrive", include_foreign)
    if careful:
        check_not_paused(selection)
    total = count_chosen(selection, include_foreign)[0].total() if sys.stderr.isatty() else None
    may_repeat = min(batch_size(rate), selection.limit or sys.maxsize)
    change = Change(selection, "Redriving", "Redrove", total, may_repeat=may_repeat, sent_to=to)
    if careful:
        redrive_with_care(selection, change, rate, include_foreign)
    else:
        change.make(functools.partial(selection.view.redrive, rate=rate, to=to), include_foreign)


@app.command("purge")
@with_selection
def purge(
    selection: Selection,
    include_foreign: _IncludeForeign = False,
    dry_run: _DryRun = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")] = False,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each letter to this new file before deleting it.")
    ] = None,
) -> None:
    """Delete dead letters for good, after asking.

    It deletes those that it counted, and lists their ids if they are ten or fewer. With --yes, whatever matches.
    """
    if save is not None:
        check_is_new(save)
    selection.pin_ids()
    if dry_run:
        return _rehearse(selection, "purge", include_foreign)
    total, missed = None, None
    if not yes:
        # The answer covers the letters that were counted: not those that came since, or that another reader held.
        counts, ids = count_chosen(selection, include_foreign)
        missed, total = selection.view.truncated, counts.total()
        if missed and not total:
            selection.check_complete()
        if missed:
            warn(f"there may be more, which will stay: {missed}")
        selection.mention_misses()
        if total:
            fate = "for good" if save is None else f"after saving them to {save}"
            confirm(f"Delete {counted(total, 'dead letter')} of {selection.place} {fate}?", ids)
        selection.only, selection.limit = counts, total
    act = functools.partial(selection.view.purge, save=save)
    Change(selection, "Purging", "Purged", total, saved_to=save).make(act, include_foreign, missed=missed)


@app.command("edit")
@with_selection
def edit(
    selection: Selection,
    id: Annotated[str, typer.Argument(metavar="ID", help="The letter, as `dlq list` names it.")],
    body_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help='The new body, or "-" for standard input. Default: $EDITOR.')
    ] = None,
    include_foreign: _IncludeForeign = False,
) -> None:
    """Change a dead letter's body, and send it back.

    It keeps its id and headers, goes only to the subscription that failed it, and its handler sees `edited_at`.
    The body is sent byte for byte. If the editor fails, or leaves it empty or unchanged, nothing is sent. If sending
    fails, the error names the file that has your edit. If different messages share the id, add a filter.
    """
    body = None if body_file is None else read_body(body_file)
    selection.where = attrs.evolve(selection.where, ids=frozenset([id]))
    selection.pin_ids()
    letter, copies = _only_letter(selection, include_foreign)

    def send(new: bytes) -> None:
        selection.only, selection.limit = Counter([mark_of(letter)]), 1
        act = functools.partial(selection.view.redrive, edit=lambda old: attrs.evolve(old.message, body=new))
        Change(selection, "Redriving", "Edited and redrove", 1, may_repeat=1).make(act, include_foreign)

    if body is not None:
        send(body)
    else:
        with edited_body(letter.message) as body:  # No pass is open meanwhile, so other readers are not held up.
            send(body)
    if copies:
        warn(f"the broker still has {counted(copies, 'duplicate')} of the old letter; see `dlq purge --id`")


@app.command("import")
def import_(
    source: SourceArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `dlq purge --save` or the console wrote.")],
    broker: shared.BrokerOption = None,
    app: AppOption = None,
    subscription: shared.SubscriptionOption = None,
    policy: shared.PolicyOption = None,
    policy_name: shared.PolicyNameOption = None,
    option: shared.AdapterOptions = None,
    as_json: shared.JsonOption = False,
) -> None:
    """Put saved letters back as dead letters of SOURCE, on any broker.

    The whole file is checked first: one that is damaged, cut short or has the wrong count adds nothing. Letters keep
    their ids, headers, properties, errors and times. Importing a file twice adds them twice.

    If this broker has only text headers, other values become text, and bytes that are not UTF-8 become base64. If it
    has less room, the stack trace is shortened first. Properties that only the old broker knows are left out.

    It also reads joined files, the output of `list --json` (which has no stack traces), a file after jq (where a wrong
    count is only a warning) and JSON Lines (where a cut at the end of a line can't be seen).
    """
    url = shared.require_broker(broker)
    chosen = Scope.read(url, app, subscription, policy, policy_name, option).one(source)
    done: list[int] = []
    with stoppable(), redeliver.connect(url) as connection, progress("Importing", None) as advance:
        if app is None:
            check_subscription(connection, chosen)
        if not connection.capabilities.durable:
            warn(f"{connection.url} ends with this command, so keep the file")

        def on_progress(count: int) -> None:
            done.append(count)
            advance(count)

        try:
            connection.dead_letters(chosen.source, **chosen.keywords).restore(file, on_progress=on_progress)
        except (Exception, KeyboardInterrupt) as error:
            if done and as_json:
                print_json({"count": sum(done), "error": explain_safely(error)})
            elif done:
                say(f"Imported {counted(sum(done), 'dead letter')} before it stopped; a second run repeats those.")
            raise
    if as_json:
        print_json({"count": sum(done)})
    else:
        say(f"Imported {counted(sum(done), 'dead letter')} into {chosen}.")


def _only_letter(selection: Selection, foreign: bool) -> tuple[DeadLetter, int]:
    """The letter to edit, and how many more there are with its id and its content."""
    with selection.letters() as letters:
        first, others = next(letters, None), 0
        if first is None:
            selection.check_complete()
            raise RedeliverError(f"{selection.nothing()}; `redeliver dlq list` has their ids")
        for letter in letters:
            others += 1
            if _content(letter.message) != _content(first.message):
                raise RedeliverError(
                    "letters with different bodies, headers or properties have this id; "
                    "pick one with a filter such as --contains or --header, or in the console"
                )
    if is_foreign(first) and not foreign:
        raise RedeliverError("this letter names no source, so it may be anyone's; pass --include-foreign to take it")
    return first, others


def _content(message: Message) -> object:
    """Duplicates of a message may have been sent at different times."""
    return message.body, message.headers, message.key, message.content_type, {**message.properties, "timestamp": None}


def _list(selection: Selection, *, foreign: bool, **trailer: object) -> int:
    with selection.letters(foreign=foreign) as letters:
        if not selection.as_json:
            return print_rows(letters)
        with streamed_json("letters") as stream:
            for letter in letters:
                stream.add(to_record(letter, traceback=False))
            stream.trailer.update(trailer, truncated=selection.view.truncated, **selection.misses_as_record())
        return stream.count


def _rehearse(selection: Selection, verb: str, foreign: bool) -> None:
    count = _list(selection, foreign=foreign, dry_run=True)
    if not selection.as_json:
        say(f"Would {verb} {counted(count, 'dead letter')} of {selection.place}.")
    mention_foreign(selection)
