"""Messages whose ids say how they behave, so that a failure's report reads by itself."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping

from redeliver import Message, RedeliveryPolicy
from redeliver.adapter import Header, Outgoing


class HandlerFailed(Exception):
    pass


def as_named(message: Message) -> None:
    """A "poison" message always fails, a "flaky" one on its first attempt, and any other never."""
    name = str(message.id)
    if name.startswith("poison") or (name.startswith("flaky") and message.attempt == 1):
        raise HandlerFailed(f"{name} failed on purpose")


def fail(message: Message) -> None:
    raise HandlerFailed(f"{message.id} failed on purpose")


def succeed(message: Message) -> None:
    pass


def numbered(kind: str, count: int) -> list[str]:
    return [f"{kind}-{number:04}" for number in range(count)]


def mixed(count: int) -> list[str]:
    kinds = ("healthy", "flaky", "poison")
    return [f"{kinds[number % 3]}-{number:04}" for number in range(count)]


def waits(*delays: float) -> RedeliveryPolicy:
    """The policy with these waits; with none, it dead-letters at the first failure."""
    return RedeliveryPolicy(delays=delays) if delays else RedeliveryPolicy(max_attempts=1)


def outgoing(id: str, body: bytes = b"body", headers: Mapping[str, str] | None = None, delay: float = 0.0) -> Outgoing:
    """A message for the adapter itself, past the checks of `publish`."""
    own = {Header.ID: id}
    if delay:
        own |= {Header.DUE: str(math.ceil((time.time() + delay) * 1000)), Header.DELAY: str(math.ceil(delay * 1000))}
    return Outgoing(body, {**(headers or {}), **own}, id, delay=delay)
