"""The arguments that all `dlq` commands take, and the dead letters that they choose."""

from __future__ import annotations

import array
import contextlib
import inspect
import itertools
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from datetime import UTC, datetime
from typing import Annotated, Any, get_args

import attrs
import typer

import redeliver
from redeliver._cli import _options as shared
from redeliver._cli._output import warn
from redeliver._cli._sources import AppOption, Scope, Source, connect_to_existing, explain_unknown
from redeliver._cli.dlq.printing import is_foreign
from redeliver._cli.dlq.stopping import stoppable
from redeliver._letters.filters import Filter, Misses
from redeliver._letters.identity import earlier_id, mark_of
from redeliver._letters.search import WHY_UNSEARCHED
from redeliver._letters.text import counted
from redeliver._letters.tries import tries
from redeliver._policy.decision import Reason

_PAUSES = (0.25, 0.75, 2.0)
"""Seconds before each further try at a pass that missed letters."""

SourceArgument = Annotated[str, typer.Argument(metavar="SOURCE", help="The queue or topic whose messages failed.")]


@attrs.define(kw_only=True)
class Selection:
    broker: redeliver.Broker
    scope: Scope
    source: Source
    view: redeliver.DeadLetters
    where: Filter
    limit: int | None
    as_json: bool
    only: Counter[int] | None = None
    """The marks of the letters that the user was asked about. No other may be taken."""

    foreign_left: int = 0
    """How many foreign letters the latest pass left out, although the filter let them through."""

    misses: Misses = attrs.Factory(Misses)
    _mentioned: set[str] = attrs.Factory(set)

    @property
    def place(self) -> str:
        return str(self.source)

    def chooser(self, *, foreign: bool) -> Callable[[redeliver.DeadLetter], bool]:
        """The test for one pass."""
        self.foreign_left = 0
        allows, only = self.where.for_one_pass(self.misses), self.only

        def wanted(letter: redeliver.DeadLetter) -> bool:
            if not allows(letter):
                return False
            self.foreign_left += (left_out := not foreign and is_foreign(letter))
            return not left_out and (only is None or _take_one(only, mark_of(letter)))

        return wanted

    def tries(self) -> Iterator[None]:
        return tries(self.view, _PAUSES, time.sleep)

    @contextlib.contextmanager
    def letters(self, *, foreign: bool = True) -> Iterator[Iterator[redeliver.DeadLetter]]:
        """Leaving the block early gives the broker its letters back, while the connection is still open."""
        with contextlib.closing(self._each_once(foreign)) as chosen:
            yield itertools.islice(chosen, self.limit)

    def _each_once(self, foreign: bool) -> Generator[redeliver.DeadLetter, None, None]:
        given = array.array("q")  # 8 bytes a letter. They are counted up only for a second pass.
        for _ in self.tries():
            earlier = Counter(given)
            everything: Any = iter(self.view)
            with contextlib.closing(everything):
                for letter in filter(self.chooser(foreign=foreign), everything):
                    if not _take_one(earlier, mark := mark_of(letter)):
                        given.append(mark)
                        yield letter

    def pin_ids(self) -> None:
        """Before a change, put today's id in place of an earlier release's, which must mean only one."""
        meant: dict[str, set[str]] = {name: set() for name in self.where.ids}
        if not meant:
            return
        for letter in self._each_once(foreign=True):
            for name in meant.keys() & {letter.message.id, earlier_id(letter.message)}:
                meant[name].add(letter.message.id)
        ids = set(meant)
        for name, found in meant.items():
            if name not in found and len(found) > 1:
                raise redeliver.RedeliverError(
                    f"{name} may mean any of {len(found):,} letters, so nothing was changed; "
                    f"give the id of one: {', '.join(sorted(found)[:5])}"
                )
            if name not in found and not self.view.truncated:  # A letter that was missed might have that id too.
                ids |= found
        self.where = attrs.evolve(self.where, ids=frozenset(ids), earlier_ids=False)

    def check_complete(self) -> None:
        if self.view.truncated:
            raise redeliver.RedeliverError(f"incomplete, because the broker cut this short: {self.view.truncated}")

    def mention_misses(self) -> None:
        """Each is said once, so it may come before a question."""
        why = {
            f"could not be searched in full ({WHY_UNSEARCHED}), and may match too": self.misses.unsearched,
            f"would match in another case, such as {self.misses.example}": self.misses.in_other_case,
        }
        for text, marks in why.items():
            if marks and text not in self._mentioned:
                self._mentioned.add(text)
                warn(f"--contains left out {counted(len(marks), 'letter')} that {text}")

    def misses_as_record(self) -> dict[str, int]:
        counts = {"unsearched": len(self.misses.unsearched), "in_other_case": len(self.misses.in_other_case)}
        return {name: count for name, count in counts.items() if count}

    def nothing(self) -> str:
        return f"no dead letters for {self.place}{'' if self.where == Filter() else ' that match'}"


def _take_one(counts: Counter[int], mark: int) -> bool:
    if counts[mark] <= 0:
        return False
    counts[mark] -= 1
    return True


_HELP = {
    "id": "Only this id; show, redrive and purge fail if there is none. A letter with no id is named unnamed-... after "
    "its fields. An earlier release's id works too, but no change is made if it could mean several letters.",
    "group": "Only this group of `dlq summary`. Past 1,000 groups, the rest are the group `others`.",
    "error": "Only this exception. ReadTimeout and httpx.ReadTimeout both match; a base class does not.",
    "site": "Raised there, in whole words: bank.py:41 is not bank.py:410.",
    "text": "In the body, even if escaped or compressed, or in the error's message. Case matters. All must be there.",
    "header": "Has this header; with NAME alone, any value will do. All must match.",
    "older": "Last failed before then, as in 7d. A letter with no time never matches.",
    "newer": "Last failed since then, as in 2h30m. A letter with no time never matches.",
}


def _repeatable(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=f"{help} Repeatable.")


@contextlib.contextmanager
def _select(
    source: SourceArgument,
    broker: shared.BrokerOption = None,
    app: AppOption = None,
    subscription: shared.SubscriptionOption = None,
    policy: shared.PolicyOption = None,
    policy_name: shared.PolicyNameOption = None,
    option: shared.AdapterOptions = None,
    ids: Annotated[list[str] | None, _repeatable("--id", "ID", _HELP["id"])] = None,
    key: Annotated[list[str] | None, _repeatable("--key", "KEY", "Only this key, such as one customer's.")] = None,
    group: Annotated[list[str] | None, _repeatable("--group", "GROUP", _HELP["group"])] = None,
    error_type: Annotated[list[str] | None, _repeatable("--error-type", "NAME", _HELP["error"])] = None,
    reason: Annotated[list[str] | None, _repeatable("--reason", "REASON", "Only this reason, as in crashed.")] = None,
    call_site: Annotated[list[str] | None, _repeatable("--call-site", "TEXT", _HELP["site"])] = None,
    contains: Annotated[list[str] | None, _repeatable("--contains", "TEXT", _HELP["text"])] = None,
    header: Annotated[list[str] | None, _repeatable("--header", "NAME[=VALUE]", _HELP["header"])] = None,
    older_than: Annotated[str | None, typer.Option(metavar="DURATION", help=_HELP["older"])] = None,
    newer_than: Annotated[str | None, typer.Option(metavar="DURATION", help=_HELP["newer"])] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N letters.")] = None,
    as_json: shared.JsonOption = False,
) -> Iterator[Selection]:
    url = shared.require_broker(broker)
    where = Filter(
        ids=frozenset(ids or ()),
        keys=frozenset(_checked("--key", key, ".+", "a message's key")),
        groups=frozenset(_checked("--group", group, "[0-9a-f]{10}|others", "a group's name from `dlq summary`")),
        error_types=tuple(error_type or ()),
        reasons=frozenset(
            _checked("--reason", reason, "|".join(get_args(Reason)), f"one of {', '.join(get_args(Reason))}")
        ),
        call_sites=_checked("--call-site", call_site, ".+", "a part of a call site, as in bank.py:41"),
        contains=_checked("--contains", contains, ".+", "some text"),
        headers=_headers(_checked("--header", header, "[^=].*", "NAME=VALUE, or NAME alone")),
        before=_ago("--older-than", older_than),
        after=_ago("--newer-than", newer_than),
    )
    if where.before and where.after and where.before < where.after:
        raise redeliver.ConfigurationError(
            f"nothing is both older than {older_than} and newer than {newer_than}; swap the two"
        )
    scope = Scope.read(url, app, subscription, policy, policy_name, option)
    chosen = scope.one(source)
    with connect_to_existing(url) as connection:
        view = connection.dead_letters(chosen.source, **chosen.keywords)
        if view.exists() is False:
            raise redeliver.RedeliverError(explain_unknown(connection, chosen))
        most = limit and min(limit, sys.maxsize)
        selection = Selection(
            broker=connection, scope=scope, source=chosen, view=view, where=where, limit=most, as_json=as_json
        )
        try:
            yield selection
        finally:
            selection.mention_misses()
        selection.check_complete()


def _checked(flag: str, values: list[str] | None, pattern: str, wanted: str) -> tuple[str, ...]:
    """An empty value is refused too: from an unset shell variable, it would choose every letter."""
    for value in values or ():
        if not re.fullmatch(pattern, value, re.DOTALL):
            raise redeliver.ConfigurationError(f"{flag} takes {wanted}, not {value!r}")
    return tuple(values or ())


def _headers(items: tuple[str, ...]) -> dict[str, str | None]:
    wanted = {name: value if equals else None for name, equals, value in (item.partition("=") for item in items)}
    if len(wanted) < len(set(items)):
        raise redeliver.ConfigurationError("a letter must match every --header, so give each name once")
    return wanted


def _ago(flag: str, text: str | None) -> datetime | None:
    age = shared.duration(flag, text)
    try:
        return None if age is None else datetime.now(UTC) - age
    except OverflowError:
        return datetime.min.replace(tzinfo=UTC)


def with_selection(action: Callable[..., None]) -> Callable[..., None]:
    """Make a Typer command of a function whose first parameter is a `Selection`, with `_select`'s in its place."""
    common = inspect.signature(_select, eval_str=True).parameters
    own = list(inspect.signature(action, eval_str=True).parameters.values())[1:]

    def command(**arguments: Any) -> None:
        with stoppable(), _select(**{name: arguments.pop(name) for name in common}) as selection:
            action(selection, **arguments)

    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (*common.values(), *own)]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = action.__doc__
    return command
