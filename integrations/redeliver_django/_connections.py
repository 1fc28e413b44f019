"""Closes stale connections around each attempt, as Django does around a request.

Without this, a thread keeps a dead connection for ever, and every later message fails on it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import Error, connections

from redeliver.adapter import Route


def around_attempts(call: Callable[[Any], Any], route: Route, is_async: bool) -> Callable[[Any], Any]:
    """The entry point, for every worker in a program that has imported `django.db`."""

    def attempt(given: Any) -> Any:
        _close_stale()
        try:
            return call(given)
        finally:
            _close_stale()

    async def awaited_attempt(given: Any) -> Any:
        await _aclose_stale()
        try:
            result = await call(given)
        except Exception:  # A cancelled attempt must not wait for the thread that its query still occupies.
            await _aclose_stale()
            raise
        await _aclose_stale()
        return result

    return awaited_attempt if is_async else attempt


def _close_stale() -> None:
    if not settings.configured:
        return
    for connection in connections.all(initialized_only=True):
        if connection.in_atomic_block:  # A test case's, when the handler runs on the test's own thread.
            continue
        connection.queries_log.clear()
        with contextlib.suppress(Error):
            connection.close_if_unusable_or_obsolete()


async def _aclose_stale() -> None:
    """The async ORM runs its queries on one shared thread, which therefore has the connections."""
    if settings.configured:
        await sync_to_async(_close_stale)()
