"""Describes the public interface, one fact a line. `python -m tests.compat.surface` adds new facts to surface.txt.

A fact is something that programs may rely on, so it must stay true. A line with " needs " is the opposite: a demand on
programs, such as a required argument. A demand may be dropped, but a listed name may not gain one.
"""

import importlib
import inspect
import sys
from pathlib import Path

import attrs
import typer

import redeliver
from _redeliver_effects.relay import Relay, RelayHealth
from redeliver._cli._app import app
from redeliver._message.records import PastFailure
from redeliver_console import Console
from redeliver_console._query import Query
from tests.compat import packages

LIST = Path(__file__).with_name("surface.txt")
NEEDS = " needs "
# Programs are given these, and never construct them.
UNEXPORTED = {"relay()": Relay, "relay().health()": RelayHealth, "letter.history[0]": PastFailure}
MADE_BY_US = {"redeliver.Broker", "redeliver.DeadLetters", "redeliver.Guard", "redeliver.Worker", *UNEXPORTED}
# These tie our own packages together, and can't be marked with _ because each is named after a module.
OUR_OWN_GROUPS = {"redeliver.hooks", "redeliver.lifespans", "redeliver.tests"}
PROTOCOLS = {"__call__", "__iter__", "__enter__", "__exit__", "__aenter__", "__aexit__"}


def of_function(name, function, *, bound=False):
    if inspect.iscoroutinefunction(function):
        yield f"{name} is async"
    parameters = list(inspect.signature(function).parameters.values())[bound:]
    for place, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name}({'*' if parameter.kind is parameter.VAR_POSITIONAL else '**'})"
        elif not parameter.name.startswith("_"):
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                yield f"{name}({parameter.name}=)"
            if parameter.kind is not parameter.KEYWORD_ONLY:
                yield f"{name}({parameter.name} at {place})"
            if parameter.default is parameter.empty:
                yield f"{name}{NEEDS}{parameter.name}"


def _is_ours(kind):
    return kind.__module__.startswith(("redeliver", "_redeliver"))


def of_class(name, kind):
    if name not in MADE_BY_US and inspect.isfunction(kind.__init__):
        yield from of_function(name, kind.__init__, bound=True)
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1] if not base.__name__.startswith("_"))
    yield from (f"{name}{NEEDS}an override of {method}" for method in getattr(kind, "__abstractmethods__", ()))
    members = {
        each for base in filter(_is_ours, kind.__mro__) for each in (*vars(base), *inspect.get_annotations(base))
    }
    for member in members:
        if member in PROTOCOLS or not member.startswith(("_", "test_")):
            yield f"{name}.{member}"
            value = inspect.getattr_static(kind, member, None)
            # pytest supplies a fixture's arguments. Before 8.4, a fixture was a function with this attribute.
            if member in PROTOCOLS - {"__call__"} or hasattr(value, "_pytestfixturefunction"):
                continue
            if isinstance(value, classmethod | staticmethod):
                yield from of_function(f"{name}.{member}", getattr(kind, member))
            elif inspect.isfunction(value):
                yield from of_function(f"{name}.{member}", value, bound=True)
            elif isinstance(value, str) and member.isupper():
                yield f"{name}.{member} = {value!r}"


def of_module(module):
    for member in module.__all__:
        name, value = f"{module.__name__}.{member}", getattr(module, member)
        yield name
        if inspect.isclass(value):
            yield from of_class(name, value)
        elif inspect.isfunction(value):
            yield from of_function(name, value)


def of_command(name, command):
    yield name
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            spellings = [f"ARGUMENT{arguments.index(parameter) + 1}"]
        else:
            spellings = [
                each + ("" if parameter.is_flag else "=") for each in parameter.opts + parameter.secondary_opts
            ]
        yield from (f"{name} {spelling}" for spelling in spellings)
        variables = [parameter.envvar] if isinstance(parameter.envvar, str) else parameter.envvar or ()
        yield from (f"{name} reads {variable}" for variable in variables)
        if parameter.required:
            yield f"{name}{NEEDS}{spellings[0]}"
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from of_command(f"{name} {word}", subcommand)


def of_console():
    """People keep and share the addresses of pages. Forms are made and read by the same release."""
    with redeliver.connect("memory://") as broker, Console(broker) as console:
        pages = [route for route in console._app.routes if "GET" in getattr(route, "methods", ())]
    yield from (f"console GET {page.path}" for page in pages if page.path != "/counts" and "{" not in page.path)
    yield from (f"console ?{name}=" for name in attrs.fields_dict(Query))


def current():
    facts = set(of_command("$ redeliver", typer.main.get_command(app)))
    facts.update(of_console())
    for name, kind in UNEXPORTED.items():
        facts.update([name, *of_class(name, kind)])
    project = packages.PYPROJECT["project"]
    facts |= {f"extra {extra}" for extra in project["optional-dependencies"]}
    groups = project["entry-points"]
    entry_points = [(group, name) for group in groups.keys() - OUR_OWN_GROUPS for name in groups[group]]
    facts |= {f"entry point {group} {name}" for group, name in entry_points if not name.startswith("_")}
    for name, file in packages.modules().items():
        if packages.is_public(name) and "__all__" in file.read_text("utf-8"):
            facts.update(of_module(importlib.import_module(name)))
    return facts


def recorded():
    return set(LIST.read_text("utf-8").splitlines())


def breaks(old, new):
    """What a program that was written against `old` would trip over."""
    gone = [f"gone: {fact}" for fact in old - new if NEEDS not in fact]
    demanded = [f"new demand: {fact}" for fact in new - old if NEEDS in fact and fact.partition(NEEDS)[0] in old]
    return sorted(gone + demanded)


def main():
    old, new = recorded(), current()
    if broken := breaks(old, new):
        sys.exit("\n".join(["Nothing was added, because these would break programs. Undo them first.", *broken]))
    LIST.write_text("".join(f"{fact}\n" for fact in sorted(new)), "utf-8")
    print(*sorted(new - old), f"{len(new - old)} lines were added to {LIST.name}.", sep="\n")


if __name__ == "__main__":
    main()
