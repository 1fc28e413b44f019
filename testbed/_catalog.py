"""Collects the names that the product modules declare. See "Adding a broker" in docs/development.md."""

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ._launch import Launch, Layout


class Recipe(Protocol):
    def fetch(self) -> str: ...

    @property
    def configure(self) -> Callable[..., Launch | Layout]:
        """Takes the broker's directory and its own settings, and writes its configuration there."""


@dataclass(frozen=True)
class Entry:
    recipe: Recipe
    table: str
    chaos_settings: Mapping[str, Any] | None

    @property
    def on_jvm(self) -> bool:
        return "full_jit" in inspect.signature(self.recipe.configure).parameters


@functools.cache
def entries() -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    for each in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if each.name == "__main__":
            continue
        module = importlib.import_module(f"{__package__}.{each.name}")
        for table in ("SERVERS", "EXTRA_SERVERS", "CLUSTERS"):
            for name, recipe in getattr(module, table, {}).items():
                if name in found:
                    raise ValueError(f"{module.__name__} declares {name!r} again. Give each broker its own name.")
                found[name] = Entry(recipe, table, getattr(module, "CHAOS_SETTINGS", None))
    return found


def entry(name: str) -> Entry:
    if name not in entries():
        raise ValueError(f"There is no broker called {name!r}. Choose from {', '.join(entries())}.")
    return entries()[name]
