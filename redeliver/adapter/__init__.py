"""The interface between the engine and a broker. Built-in adapters use nothing else.

Register an `Adapter` subclass under its URL scheme in the entry-point group `redeliver.adapters`, or call `register`.
"""

from redeliver._registry import find_adapter, register
from redeliver._urls import hide_password
from redeliver.adapter._headers import Header
from redeliver.adapter._interface import Adapter, Browser, Consumer
from redeliver.adapter._values import Capabilities, Delivery, Finding, Outgoing, Route, Stats

__all__ = [
    "Adapter",
    "Browser",
    "Capabilities",
    "Consumer",
    "Delivery",
    "Finding",
    "Header",
    "Outgoing",
    "Route",
    "Stats",
    "find_adapter",
    "hide_password",
    "register",
]
