"""Sends each command to the server that has its queue."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from redeliver import BrokerUnavailable
from redeliver_kombu.redis._errors import WrongNode
from redeliver_kombu.redis._layout import Keys, Layout, slot_of
from redeliver_kombu.redis._node import Link
from redeliver_kombu.redis._scripts import Script
from redeliver_kombu.redis._settings import Settings
from redeliver_kombu.redis._topology import Cluster, Nodes, discover

_Result = TypeVar("_Result")


class Client:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        nodes = Nodes(settings)
        try:
            self.topology = discover(settings, nodes)
        except BaseException:
            nodes.close()
            raise
        self.layout = Layout(settings, clustered=isinstance(self.topology, Cluster))
        self.keys = functools.lru_cache(1024)(self.layout.keys)

    def run(self, command: str, key: str, *arguments: Any) -> Any:
        return self.use(slot_of(key), lambda link: link.run(command, key, *arguments))

    def script(self, script: Script, keys: Keys, *arguments: Any) -> Any:
        return self.use(keys.slot, lambda link: link.script(script, keys, *arguments))

    def use(self, slot: int, action: Callable[[Link], _Result]) -> _Result:
        """Run `action` on the slot's primary. It runs again only if it did nothing and the primary has changed."""
        node = self.topology.primary(slot)
        try:
            return node.use(action)
        except BrokerUnavailable as error:
            self.topology.suspect(node)
            if not isinstance(error, WrongNode) or (successor := self.topology.primary(slot)) is node:
                raise
        return successor.use(action)

    def close(self) -> None:
        self.topology.close()
