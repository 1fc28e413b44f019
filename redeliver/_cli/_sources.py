"""Which sources a command is about: those that are named, those of an `App`, or all that the broker has."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

import redeliver
from redeliver._cli import _options as shared
from redeliver._letters import overview
from redeliver._letters.text import source_name
from redeliver._policy.policy_file import PolicyFile
from redeliver._shared.urls import scheme_of
from redeliver._supervisor.frameworks import set_up_frameworks
from redeliver._supervisor.loading import load
from redeliver.adapter import find_adapter

AppOption = Annotated[
    str | None,
    typer.Option("--app", metavar="MODULE:APP", help="Take sources, subscriptions, policies and options from an App."),
]
SourcesArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[SOURCE]...", help="Default: all of the app's, or else the broker's.")
]


@attrs.frozen
class Source:
    """A source as one subscription sees it. It has the fields of an entry in `App.sources`."""

    source: str
    subscription: str | None = None
    policy: redeliver.RedeliveryPolicy | None = None
    options: Any = None

    def __str__(self) -> str:
        return source_name(self.source, self.subscription)

    @property
    def keywords(self) -> dict[str, Any]:
        return {"subscription": self.subscription, "policy": self.policy, "options": self.options}


@attrs.frozen(kw_only=True)
class Scope:
    """What the flags say about sources. A policy or options that are given win over the app's."""

    app: Sequence[Source] | None
    subscription: str | None
    file: PolicyFile | None
    options: Any

    @classmethod
    def read(
        cls,
        url: str,
        app: str | None,
        subscription: str | None,
        policy: Path | None,
        policy_name: str | None,
        option: Sequence[str] | None,
    ) -> Scope:
        return cls(
            app=None if app is None else sources_of(app),
            subscription=subscription,
            file=shared.load_policy_file(policy, policy_name),
            options=shared.build_options(url, option),
        )

    def on(self, url: str, option: Sequence[str] | None) -> Scope:
        """The same for another broker. The policy file is not read again, since it may be a pipe."""
        return attrs.evolve(self, options=shared.build_options(url, option))

    def policy_for(self, name: str | None) -> redeliver.RedeliveryPolicy | None:
        """With `None`, that of the sources that the file does not name."""
        return None if self.file is None else self.file.policy_for(name)

    def one(self, name: str) -> Source:
        if self.app is None:
            return self._source(name, self.subscription)
        first, *others = found = self.of_app([name])
        if others:
            names = ", ".join(source.subscription or "(none)" for source in found)
            if plain := [source for source in found if source.subscription is None]:
                return plain[0]  # No flag could name it.
            raise redeliver.ConfigurationError(f"the app reads {name} as {names}; pick one with --subscription")
        return first

    def many(self, broker: redeliver.Broker, names: Sequence[str]) -> list[Source]:
        """A name stands for all the subscriptions of that source, unless --subscription picks one."""
        if self.app is not None:
            return self.of_app(names)
        if not names:
            pairs = [pair for pair in broker.sources() if self.subscription in (None, pair[1])]
        elif self.subscription is not None:
            pairs = [(name, self.subscription) for name in names]
        else:
            known = overview.listed(broker) if broker.capabilities.subscriptions else []
            pairs = [pair for name in names for pair in [pair for pair in known if pair[0] == name] or [(name, None)]]
        return [self._source(*pair) for pair in dict.fromkeys(pairs)]

    def of_app(self, names: Sequence[str] = ()) -> list[Source]:
        everything = self.app or ()
        chosen = [source for source in everything if self.subscription in (None, source.subscription)]
        for name in names:
            if not any(source.source == name for source in chosen):
                raise redeliver.ConfigurationError(
                    f"the app does not read {self._source(name, self.subscription)}; "
                    f"it reads {', '.join(map(str, everything))}"
                )
        if not chosen:
            raise redeliver.ConfigurationError(f"the app has no subscription {self.subscription}")
        return [
            attrs.evolve(
                source, policy=self.policy_for(source.source) or source.policy, options=self.options or source.options
            )
            for source in chosen
            if not names or source.source in names
        ]

    def _source(self, name: str, subscription: str | None) -> Source:
        return Source(name, subscription, self.policy_for(name), self.options)


def sources_of(target: str) -> list[Source]:
    sys.path.insert(0, os.getcwd())
    with contextlib.redirect_stdout(sys.stderr):  # What the module prints must not get into a JSON document.
        set_up_frameworks()
        app = load(target, wanted="an App", example="app")
    if not isinstance(app, redeliver.App):
        raise redeliver.ConfigurationError(f"{target} is a {type(app).__name__}; --app takes a redeliver.App")
    if not app.sources:
        raise redeliver.ConfigurationError(f"{target} has no listeners; import the modules that call its listen()")
    found = {(entry.source, entry.subscription): entry for entry in app.sources}
    return [Source(*pair, entry.policy, entry.options) for pair, entry in found.items()]


def connect_to_existing(url: str) -> redeliver.Broker:
    """Otherwise a mistyped path would look like an empty broker, and be left behind."""
    return redeliver.connect(url, **getattr(find_adapter(scheme_of(url)), "read_only_settings", {}))


def connect_to_explain(url: str) -> redeliver.Broker:
    """A policy may be explained before its broker's file exists, and that must not make the file."""
    return redeliver.connect(url, **getattr(find_adapter(scheme_of(url)), "_explain_settings", {}))


def is_unknown(broker: redeliver.Broker, source: Source) -> bool:
    return broker.dead_letters(source.source, **source.keywords).exists() is False


def check_subscription(broker: redeliver.Broker, source: Source) -> None:
    """A forgotten --subscription would make one that nobody reads, and that keeps a copy of every message."""
    if source.subscription is None and broker.capabilities.subscriptions:
        others = [subscription for name, subscription in overview.listed(broker) if name == source.source]
        if others and None not in others and is_unknown(broker, source):
            raise redeliver.ConfigurationError(explain_unknown(broker, source))


def explain_unknown(broker: redeliver.Broker, source: Source) -> str:
    return overview.explain_unknown(broker, source.source, source.subscription)
