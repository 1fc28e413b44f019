"""A socket that never blocks without a deadline.

It stands in for stomp.py's transport, whose `send` waits for ever on a broker that has stopped reading, and whose
reader cuts frames at the wrong NUL. tests/activemq/test_own_pieces.py shows both.
"""

from __future__ import annotations

import contextlib
import socket
import ssl
import threading
import time
from collections.abc import Callable

from redeliver.adapter import Waker, drop_after_fork

_CHUNK = 2**18
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Stream:
    """One thread at a time reads and writes; any may call `wake` and `beat`. Every failure is an `OSError`."""

    def __init__(
        self, host: str, port: int, tls: ssl.SSLContext | None, timeout: float, on_data: Callable[[bytes], None]
    ) -> None:
        with contextlib.ExitStack() as cleanup:
            self._socket = cleanup.enter_context(drop_after_fork(socket.create_connection((host, port), timeout)))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls:
                secured = tls.wrap_socket(self._socket, server_hostname=host)
                self._socket = cleanup.enter_context(drop_after_fork(secured))
            self._socket.setblocking(False)
            self._waker = cleanup.enter_context(contextlib.closing(Waker()))
            self._cleanup = cleanup.pop_all()
        self._on_data = on_data
        self._lock = threading.RLock()  # Keeps the heartbeats' thread out of a frame, and out of OpenSSL.
        self._unsent_beat = False
        self.woken = False
        self.heard_at = time.monotonic()

    def read(self, timeout: float) -> bool:
        """Pass on one piece of input. Return False if none came before the timeout or a `wake`."""
        if self._read_ready():
            return True
        return timeout > 0 and self._waker.wait(timeout, self._socket) and self._read_ready()

    def write(self, data: bytes, timeout: float) -> None:
        """Send everything, unless the broker takes nothing for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        with self._lock:
            # OpenSSL takes the next write for a repeat of the one that it could not finish.
            rest = memoryview(b"\n" + data if self._unsent_beat else data)
            self._unsent_beat = False
            while rest:
                try:
                    rest = rest[self._socket.send(rest[:_CHUNK]) :]
                    deadline = time.monotonic() + timeout
                except _WOULD_BLOCK:
                    if (remaining := deadline - time.monotonic()) < 0:
                        raise TimeoutError(f"it took no data for {timeout:g} s") from None
                    # The broker may not read on until its own output is read.
                    if not self._read_ready():
                        self._waker.wait(remaining, self._socket, writing=True)

    def beat(self) -> None:
        """Send a heartbeat, without a wait."""
        # If the lock is held or the socket is full, data is on its way. If the socket is broken, the owner finds out.
        if self._lock.acquire(timeout=0.01):
            try:
                with contextlib.suppress(OSError):
                    self._unsent_beat = True
                    self._socket.send(b"\n")
                    self._unsent_beat = False
            finally:
                self._lock.release()

    def wake(self) -> None:
        if not self.woken:
            self.woken = True
            self._waker.wake()

    def close(self) -> None:
        with self._lock:
            self._cleanup.close()

    def _read_ready(self) -> bool:
        try:
            with self._lock:
                data = self._socket.recv(_CHUNK)
        except _WOULD_BLOCK:
            return False
        if not data:
            raise ConnectionResetError("it closed the connection")
        self.heard_at = time.monotonic()
        self._on_data(data)
        return True


class Heartbeats:
    """One thread beats for all of an adapter's streams, so that beats go on while their owners do something else."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._intervals: dict[Stream, float] = {}
        self._running = False

    def add(self, stream: Stream, interval: float) -> None:
        with self._changed:
            self._intervals[stream] = interval
            self._changed.notify()
            if not self._running:
                threading.Thread(target=self._run, name="redeliver-stomp-heartbeat", daemon=True).start()
                self._running = True

    def discard(self, stream: Stream) -> None:
        with self._changed:
            if self._intervals.pop(stream, None):
                self._changed.notify()

    def _run(self) -> None:
        last = time.monotonic()
        while streams := self._await_turn(last):
            last = time.monotonic()
            for stream in streams:
                stream.beat()

    def _await_turn(self, last: float) -> list[Stream]:
        with self._changed:
            while self._intervals and (wait := last + min(self._intervals.values()) - time.monotonic()) > 0:
                self._changed.wait(wait)
            self._running = bool(self._intervals)
            return list(self._intervals)
