"""Lets an integration wrap every attempt, as Django's does to close stale connections.

An entry point in the group `redeliver.attempts` is named after a module, and is loaded only in a program that has
imported that module. It is a `function(call, route, is_async)` that returns a call of the same kind.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from redeliver._callables import awaiting
from redeliver.adapter import Route


@functools.cache
def _entries() -> tuple[EntryPoint, ...]:
    return tuple(entry_points(group="redeliver.attempts"))


def with_plugins(call: Callable[[Any], Any], route: Route, is_async: bool) -> Callable[[Any], Any]:
    for entry in _entries():
        if entry.name in sys.modules:
            call = entry.load()(awaiting(call) if is_async else call, route, is_async)
    return call
