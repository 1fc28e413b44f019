"""`redeliver console`."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated

import typer

import redeliver
from redeliver._cli import _options as shared
from redeliver._cli._output import warn, write
from redeliver._cli._sources import AppOption, Scope, Source, SourcesArgument, connect_to_existing
from redeliver._letters.text import SafeFormatter
from redeliver._policy.policy_file import PolicyFile
from redeliver._shared import hints
from redeliver._shared.urls import hide_password


def console(
    sources: SourcesArgument = None,
    broker: shared.BrokersOption = None,
    app: AppOption = None,
    subscription: shared.SubscriptionOption = None,
    policy: shared.PolicyOption = None,
    policy_name: shared.PolicyNameOption = None,
    option: shared.AdapterOptions = None,
    http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to listen. Default: 127.0.0.1:8470, or a free port.")
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no redrive, edit or purge.")] = False,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A name by which browsers reach it. Repeatable.")
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Use no broker, and show a sample shop.")] = False,
) -> None:
    """Look at sources and repair dead letters in a browser.

    The first line that it prints is its address, with the token that it needs. REDELIVER_CONSOLE_TOKEN sets that token.
    """
    try:
        (entry,) = entry_points(group="redeliver.console", name="_serve")
        serve = entry.load()
    except ImportError as error:
        cure = hints.install("console")
        raise redeliver.ConfigurationError(f"the console needs a package that is missing ({error}); {cure}") from error
    if demo and any((sources, app, subscription, policy, policy_name, option)):
        raise redeliver.ConfigurationError("--demo brings its own sources; leave out those, or leave out --demo")
    address = None if http is None else shared.address(http)
    urls = [] if demo else list(shared.require_brokers(broker).values())
    brokers = []
    scope = None
    for url in urls:
        scope = scope.on(url, option) if scope else Scope.read(url, app, subscription, policy, policy_name, option)
        connect = functools.partial(_connect, url, scope, sources or ())
        # A pipe can be read only once.
        policy_now = functools.partial(_policy_now, scope, policy, policy_name) if policy and policy.is_file() else None
        brokers.append((hide_password(url), connect, scope.policy_for, scope.options, policy_now))
    settings = {
        "read_only": read_only,
        "token": os.environ.get("REDELIVER_CONSOLE_TOKEN") or None,
        "hosts": [*(allow_host or ()), *(address or ())[:1]],
    }
    _log_actions(urls)
    with serve(brokers, address, demo=demo, **settings) as server:
        write(f"{server.url}\n", flush=True)
        if not server.is_local:
            warn("other machines can reach the console, and plain HTTP shows its token to them; put it behind TLS")
        server.run()


def _connect(url: str, scope: Scope, names: Sequence[str]) -> tuple[redeliver.Broker, list[Source]]:
    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(connect_to_existing(url))
        shown = []  # The console then lists the broker's sources again and again, and finds new ones.
        if names or scope.app or scope.subscription:
            shown = scope.many(broker, names)
            if not shown:
                raise redeliver.ConfigurationError(f"no source of {broker.url} has a subscription {scope.subscription}")
        stack.pop_all()
    return broker, shown


def _policy_now(
    scope: Scope, path: Path, name: str | None, source: str, subscription: str | None
) -> redeliver.RedeliveryPolicy | None:
    own = (each.policy for each in scope.app or () if (each.source, each.subscription) == (source, subscription))
    return PolicyFile.load(path, name).policy_for(source) or next(own, None)


def _log_actions(urls: Sequence[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(SafeFormatter("%(asctime)s %(levelname)s %(message)s", *urls, tracebacks=True))
    for name, level in (("redeliver.console", logging.INFO), ("uvicorn.error", logging.WARNING)):
        logger = logging.getLogger(name)
        logger.setLevel(level)
        logger.addHandler(handler)
        logger.propagate = False
