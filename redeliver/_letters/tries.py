"""Repeats a pass that missed letters. Another reader often holds them only for a moment."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence

from redeliver._letters.view import DeadLetters

_PATIENCE = 5.0
"""Seconds after which no further try begins. Some adapters wait for the other reader by themselves."""


def tries(letters: DeadLetters, pauses: Sequence[float], wait: Callable[[float], object]) -> Iterator[None]:
    """Yields once, and again after each pause for as long as the pass that was made meanwhile missed letters."""
    deadline = time.monotonic() + _PATIENCE
    yield
    for pause in pauses:
        if not letters.truncated or time.monotonic() > deadline:
            return
        wait(pause)
        yield
