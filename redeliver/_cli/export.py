"""`redeliver export`: a policy as the settings of a broker or a Java client."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Annotated, Any, Protocol

import typer
import typer.core

from redeliver._cli._options import JsonOption, PolicyNameOption, PolicyOption, SubscriptionOption, load_policy_file
from redeliver._cli._output import print_json, warn, write
from redeliver._errors import ConfigurationError
from redeliver._policy.policy import RedeliveryPolicy

_GROUP = "redeliver.exports"


class _Target(Protocol):
    """What an entry point in the group `redeliver.exports` names. It returns the settings, and notes for the user."""

    def __call__(
        self, policy: RedeliveryPolicy, *, source: str | None, subscription: str | None, retry_in: str | None
    ) -> tuple[str, Sequence[str]]: ...


class RetryIn(enum.StrEnum):
    BROKER = "broker"
    CLIENT = "client"


class Command(typer.core.TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Finding the targets reads every installed package, which the other commands must not pay for."""
        target: Any = self.params[0]
        target.help = f"One of {_names()}."
        super().format_help(ctx, formatter)


def export(
    target: Annotated[str, typer.Argument(metavar="TARGET")],
    policy: PolicyOption = None,
    source: Annotated[
        str | None, typer.Option(metavar="NAME", help="The queue or topic, if the target needs one.")
    ] = None,
    subscription: SubscriptionOption = None,
    policy_name: PolicyNameOption = None,
    retry_in: Annotated[
        RetryIn | None,
        typer.Option(help="Who retries, where both can. Give a broker's targets the same, for one budget."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print a policy as the settings of a broker or a Java client.

    A field that the target can't express is refused. Notes go to standard error.
    """
    file = load_policy_file(policy, policy_name)
    if (chosen := RedeliveryPolicy() if file is None else file.policy_for(source)) is None:
        raise ConfigurationError(f"{policy} has no policy for {source or 'all sources'}; pick one with --policy-name")
    text, notes = _find_target(target)(
        chosen,
        source=source,
        subscription=subscription,
        retry_in=None if retry_in is None else retry_in.value,
    )
    if as_json:
        print_json({"target": target, "text": text, "notes": list(notes)})
        return
    write(text.rstrip("\n") + "\n", flush=True)
    for note in notes:
        warn(note, "note", "cyan")


def _names() -> str:
    return ", ".join(sorted(entry_points(group=_GROUP).names))


def _find_target(name: str) -> _Target:
    if not (found := entry_points(group=_GROUP, name=name)):
        raise ConfigurationError(f"there is no target {name!r}; use one of {_names()}")
    try:
        target: _Target = found[name].load()
    except ImportError as error:
        raise ConfigurationError(f"the target {name} needs a package that is missing ({error}); install it") from error
    return target
