"""The inbox's records: which messages of a call are new, and what must hold before their transaction commits."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from _redeliver_effects import retention
from _redeliver_effects.database import FORMAT, POSTGRESQL, Execute, brief, now, storable
from redeliver import ConfigurationError, Message, Reject

log = logging.getLogger("redeliver")

Given: TypeAlias = Message | Sequence[Message]
Key: TypeAlias = Callable[[Message], object]

_PER_INSERT = 500
_PER_PRUNE = 1000
_PRUNE_EVERY = 60.0
_FAILED_TRANSACTION = 3  # libpq's PQTRANS_INERROR.


class NoKey(Reject, ConfigurationError):
    """The inbox can't tell this message from its repeats. No retry changes that, so it is dead-lettered at once."""


class Records:
    """One handler's records. Any thread may use it."""

    def __init__(self, key: Key | None, keep: float) -> None:
        if key is not None and (not callable(key) or is_async(key)):
            raise ConfigurationError('key must be a plain function, such as lambda message: message.value["order"]')
        self._key = key
        self._keep = keep
        self._prune_at = 0.0

    def identify(self, given: Given) -> dict[str, tuple[Message, str]]:
        """The messages and their keys, by digest. Of those with the same key, the first stands for all."""
        found: dict[str, tuple[Message, str]] = {}
        for message in [given] if isinstance(given, Message) else given:
            key = _id_of(message) if self._key is None else _as_text(self._key(message))
            identity = json.dumps([message.source, message.subscription, key])
            found.setdefault(hashlib.sha256(identity.encode()).hexdigest(), (message, key))
        return found

    def claim(self, execute: Execute, identified: Mapping[str, tuple[Message, str]]) -> list[Message]:
        """Record the messages, and return the new ones. This waits for another transaction that has one of them."""
        expires_at = now() + round(retention.at_least(self._keep) * 1000)
        digests = sorted(identified)  # So that two batches can't each wait for the other.
        new: set[str] = set()
        for start in range(0, len(digests), _PER_INSERT):
            chunk = digests[start : start + _PER_INSERT]
            values: dict[str, Any] = {"expires_at": expires_at}
            for index, digest in enumerate(chunk):
                message, key = identified[digest]
                values[f"digest{index}"] = digest
                values[f"source{index}"] = message.source
                values[f"subscription{index}"] = message.subscription
                values[f"key{index}"] = storable(key)
            new.update(row[0] for row in execute(_insert(len(chunk)), values))
        return [message for digest, (message, _) in identified.items() if digest in new]

    def should_prune(self) -> bool:
        if time.monotonic() < self._prune_at:
            return False
        self._prune_at = time.monotonic() + min(_PRUNE_EVERY, self._keep)
        return True

    def prune(self, execute: Execute, dialect: str) -> None:
        """Delete some expired records, few enough that the message which waits for this is not held up."""
        skip_locked = " FOR UPDATE SKIP LOCKED" if dialect == POSTGRESQL else ""
        expired = f"SELECT digest FROM redeliver_inbox WHERE expires_at < :now LIMIT {_PER_PRUNE}{skip_locked}"
        deleted = execute(f"DELETE FROM redeliver_inbox WHERE digest IN ({expired}) RETURNING digest", {"now": now()})
        if len(deleted) == _PER_PRUNE:
            self._prune_at = 0.0


def report_unpruned(error: Exception) -> None:
    log.warning("the inbox could not delete its old records, and will try again later (%s)", brief(error))


@functools.lru_cache(maxsize=_PER_INSERT)
def _insert(count: int) -> str:
    rows = (f"(:digest{i}, :source{i}, :subscription{i}, :key{i}, :expires_at, {FORMAT})" for i in range(count))
    return (
        "INSERT INTO redeliver_inbox (digest, source, subscription, key, expires_at, format)"
        f" VALUES {', '.join(rows)} ON CONFLICT (digest) DO NOTHING RETURNING digest"
    )


def _id_of(message: Message) -> str:
    if not (message.id and message.id_is_stable):
        raise NoKey(
            "the message came with no id, so the inbox can't recognise a repeat of it; have the producer set one, "
            'or name a field of its own, as in once(key=lambda message: message.value["order"])'
        )
    return message.id


def _as_text(key: object) -> str:
    if isinstance(key, tuple) and key:
        return json.dumps([_as_text(part) for part in key])
    if isinstance(key, str | int | uuid.UUID) and not isinstance(key, bool) and key != "":
        return str(key)
    wrong = "an empty key" if key in (None, "", ()) else f"a {type(key).__name__}"
    raise NoKey(f"the inbox's key= gave {wrong}; it must give text, a whole number, a UUID or a tuple of those")


def is_async(function: object) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def check_handler(handler: object) -> None:
    if not callable(handler):
        raise ConfigurationError("once takes a handler; give its settings by name, as in once(key=...)")


def check_finished(result: object) -> None:
    """A record of work that nobody ran would make every retry look like a repeat."""
    if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError("the handler returned work that nobody ran; do all of it before returning, without `yield`")


def has_failed(driver_connection: object) -> bool | None:
    """PostgreSQL answers the COMMIT of a failed transaction with a silent ROLLBACK. `None` if the driver can't say."""
    status = getattr(getattr(driver_connection, "info", None), "transaction_status", None)
    return None if status is None else bool(status == _FAILED_TRANSACTION)


def rolled_back(savepoint: str) -> ConfigurationError:
    return ConfigurationError(
        "the handler returned, but its transaction had failed or was rolled back, so nothing was stored; "
        f"let the error leave the handler, or put what may fail inside `with {savepoint}:`"
    )
