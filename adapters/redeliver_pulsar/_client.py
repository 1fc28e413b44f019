"""Opens, shares and closes pulsar-client's clients."""

from __future__ import annotations

import atexit
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import pulsar

from redeliver import BrokerUnavailable, ConfigurationError
from redeliver.adapter import drop_after_fork
from redeliver_pulsar import _binding, _client_log
from redeliver_pulsar._errors import Busy, translated
from redeliver_pulsar._hosts import knock
from redeliver_pulsar._settings import Settings

# Another process's `declare` holds a subscription for some milliseconds, and its listing for some seconds.
BUSY_PATIENCE = 10.0


class Connection:
    """A client, and the consumers and producers made on it. A client of the user's is left open."""

    def __init__(self, settings: Settings, **keywords: Any) -> None:
        self.settings = settings
        self.silent = False
        """The broker has failed to answer, so the client may have a dead socket or be in a long backoff."""

        self.pid = os.getpid()
        self._handles: set[Any] = set()
        self._lock, self._closing = threading.Lock(), threading.Lock()
        refuse_at_exit()
        try:
            self.client = settings.client or pulsar.Client(
                settings.url_of(knock(settings)), **{**settings.client_keywords, **keywords}
            )
        except ValueError as error:
            raise ConfigurationError(f"pulsar-client refuses a setting: {error}") from None
        drop_after_fork(self, ports=[host.port for host in settings.hosts])
        _open.add(self)

    def subscribe(self, topic: str, subscription: str, configuration: Any) -> Any:
        with translated(self.settings, f"subscribe to {topic} as {subscription!r}"):
            return self.adopt(_binding.subscribe(self.client, topic, subscription, configuration))

    def subscribe_patiently(self, topic: str, subscription: str, configuration: Any) -> Any:
        deadline = time.monotonic() + BUSY_PATIENCE
        while time.monotonic() < deadline:
            with suppress(Busy):
                return self.subscribe(topic, subscription, configuration)
            time.sleep(0.1)
        return self.subscribe(topic, subscription, configuration)

    def adopt(self, handle: Any) -> Any:
        with self._lock:
            self._handles.add(handle)
        return handle

    def drop(self, *handles: Any, patience: float | None = None) -> bool:
        """Close consumers or producers. Returns whether the broker agreed, by which time it has their acks."""
        with self._lock:
            closing = self._handles.intersection(handles)
            self._handles -= closing
        results: queue.SimpleQueue[pulsar.Result] = queue.SimpleQueue()
        for handle in closing:
            _binding.close_async(handle, results.put)
        return all_succeed(results, len(closing), self.settings.timeout if patience is None else patience)

    def close(self) -> None:
        with self._closing:
            agreed = self.drop(*self._handles, patience=1 if self.silent else None)
            if self in _open and self.settings.client is None:
                if self.silent or not agreed:
                    # A client that is closed in the middle of its own reconnect leaks a thread and six descriptors.
                    time.sleep(0.15)
                with suppress(pulsar.PulsarException):
                    self.client.close()
            _open.discard(self)
        _client_log.relay()


def all_succeed(results: queue.SimpleQueue[pulsar.Result], count: int, patience: float) -> bool:
    deadline = time.monotonic() + patience
    try:
        return {results.get(timeout=max(0, deadline - time.monotonic())) for _ in range(count)} <= {pulsar.Result.Ok}
    except queue.Empty:
        return False


_Lent = TypeVar("_Lent", bound=Connection)


class Pool(Generic[_Lent]):
    """Lends out one connection, and replaces it when it goes silent.

    The last user closes the old one, because a call in progress on a closed client never returns.
    """

    def __init__(self, connect: Callable[[], _Lent]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._current: _Lent | None = None
        self._users: dict[_Lent, int] = {}
        self._closed = False

    def take(self) -> _Lent:
        refuse_at_exit()
        with self._lock:
            if self._closed:
                raise ConfigurationError("this broker is closed; call connect() again")
            if self._current is None or self._current.silent:
                self._current = self._connect()
            self._users[self._current] = self._users.get(self._current, 0) + 1
            return self._current

    def give_back(self, connection: _Lent) -> None:
        with self._lock:
            self._users[connection] -= 1
            if self._users[connection] or not (connection.silent or self._closed):
                return
            del self._users[connection]
            if connection is self._current:
                self._current = None
        connection.close()

    @contextmanager
    def lease(self) -> Iterator[_Lent]:
        connection = self.take()
        try:
            yield connection
        except BrokerUnavailable as error:
            connection.silent |= not isinstance(error, Busy)
            raise
        finally:
            self.give_back(connection)
            _client_log.relay()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if connection := self._current:
                self._users[connection] += 1
        if connection:
            self.give_back(connection)


_open: set[Connection] = set()
_exiting = threading.Event()


@atexit.register
def _close_all() -> None:
    """Python aborts if it shuts down with a callback pending, or with a worker's thread inside the client."""
    _exiting.set()
    own = [connection for connection in _open.copy() if connection.pid == os.getpid()]
    for inherited in _open.difference(own):
        _binding.never_free(inherited)
    if own:
        time.sleep(0.2)  # for calls in progress to return
    for connection in own:
        connection.silent = True
        connection.close()


def refuse_at_exit() -> None:
    if _exiting.is_set():
        raise BrokerUnavailable("the program is exiting; stop its workers and close the broker before that")
