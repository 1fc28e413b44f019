"""A different schedule for some exceptions."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta

import attrs
from attrs.converters import optional

from redeliver._errors import PolicyError
from redeliver._policy import converters
from redeliver._policy.where import Where, describe_where, holds, read_where
from redeliver._shared.durations import show
from redeliver._shared.exceptions import causes_of, dotted_name
from redeliver._shared.pickles import reads_older_pickles

SCHEDULE_FIELDS = ("initial_delay", "multiplier", "max_attempts", "max_delay", "jitter", "delays", "max_age")
"""What a rule and a policy have in common."""


def _name(value: object) -> str:
    if isinstance(value, type) and issubclass(value, BaseException):
        return dotted_name(value)
    if isinstance(value, str) and all(part.isidentifier() or part == "<locals>" for part in value.split(".")):
        return value.removeprefix("builtins.")
    raise PolicyError(f'on must be an exception class or its name, such as "httpx.TimeoutException", not {show(value)}')


def _names(value: type[BaseException] | str | Iterable[type[BaseException] | str]) -> tuple[str, ...]:
    return tuple(map(_name, value)) if isinstance(value, list | tuple) and value else (_name(value),)


def loaded_as(name: str) -> object:
    """It imports nothing. A loaded module resolves re-exports and aliases, such as json.JSONDecodeError and IOError."""
    module, _, attribute = name.rpartition(".")
    return getattr(sys.modules.get(module) if module else builtins, "__dict__", {}).get(attribute)


def is_named(name: str, classes: tuple[type, ...]) -> bool:
    known = loaded_as(name)
    if isinstance(known, type) and any(kind is known for kind in classes):
        return True
    if "." not in name and known is None:
        return any(kind.__name__ == name for kind in classes)
    return any(dotted_name(kind) == name for kind in classes)


def _check_switch(_: object, field: attrs.Attribute[bool], value: object) -> None:
    if not isinstance(value, bool):
        raise PolicyError(f"{field.name} must be true or false, without quotes, not {show(value)}")


@reads_older_pickles
@attrs.frozen(kw_only=True)
class Rule:
    """The schedule for the exceptions in `on` and their subclasses. Fields left out come from the policy.

    A dotted name is the class's own, or one that a loaded module exports it under. A bare name means the builtin if
    there is one, and otherwise any class of that name. Under a policy with `delays`, a rule's `max_attempts` uses the
    first few of them, and its `initial_delay` or `multiplier` switches to the formula.
    """

    on: tuple[str, ...] = attrs.field(converter=_names)
    where: Where = attrs.field(default=(), converter=read_where)
    """Attribute paths of the error, each with a value or a list of values. All must match.

    A path can go through a dictionary, as in `response.Error.Code`. Names that start with `_` are refused. The values
    are text, numbers, booleans or `None`, and an enum counts as its value.
    """

    causes: bool = attrs.field(default=False, validator=_check_switch)
    """Also match the errors that this one was raised `from`. `on` and `where` must fit the same error."""

    discard: bool = attrs.field(default=False, validator=_check_switch)
    """When the attempts are used up, ack the message and make no dead letter."""

    initial_delay: timedelta | None = attrs.field(default=None, converter=optional(converters.initial_delay))
    multiplier: float | None = attrs.field(default=None, converter=optional(converters.multiplier))
    max_attempts: int | None = attrs.field(default=None, converter=converters.max_attempts)
    max_delay: timedelta | None = attrs.field(default=None, converter=converters.max_delay)
    jitter: float | None = attrs.field(default=None, converter=optional(converters.jitter))
    delays: tuple[timedelta, ...] | None = attrs.field(default=None, converter=converters.delays)
    max_age: timedelta | None = attrs.field(default=None, converter=converters.max_age)

    def __attrs_post_init__(self) -> None:
        check_budget(self.max_attempts, self.delays)


def matches(rule: Rule, error: BaseException, counts: Callable[[type], bool] | None = None) -> bool:
    """`counts` says which of the error's classes the rule may name. By default it may name any."""
    for each in causes_of(error) if rule.causes else (error,):
        classes = tuple(filter(counts, type(each).__mro__))
        if any(is_named(name, classes) for name in rule.on) and holds(rule.where, each):
            return True
    return False


def describe_match(rule: Rule) -> str:
    text = " or ".join(rule.on) + (f" where {describe_where(rule.where)}" if rule.where else "")
    return f"{text}, also as a cause" if rule.causes else text


def check_budget(max_attempts: int | None, delays: tuple[timedelta, ...] | None) -> None:
    if delays is not None and max_attempts not in (None, len(delays) + 1):
        raise PolicyError(
            f"max_attempts is {show(max_attempts)}, but {len(delays)} delays make {len(delays) + 1} attempts; "
            "leave max_attempts out, or change delays"
        )
