"""A wait on sockets that another thread can end, for `Consumer.wake`."""

from __future__ import annotations

import contextlib
import selectors
import socket

from redeliver.adapter._fork import drop_after_fork

# `poll` needs no descriptor of its own, and unlike `select` it takes descriptors over 1023.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Waker:
    """One thread waits, and any may call `wake`."""

    def __init__(self) -> None:
        self._reader, self._writer = map(drop_after_fork, socket.socketpair())
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def wait(self, timeout: float, sock: socket.socket | None = None, *, writing: bool = False) -> bool:
        """Sleep until a `wake` or the timeout, or return True once `sock` can be read (or written, with `writing`).

        Bytes that TLS or a client has already taken from the socket do not count, so look for those first.
        """
        with _Selector() as selector:
            selector.register(self._reader, selectors.EVENT_READ)
            if sock is not None:
                selector.register(sock, selectors.EVENT_READ | (selectors.EVENT_WRITE if writing else 0))
            ready = [key.fileobj for key, _ in selector.select(timeout)]
        if self._reader in ready:
            self._reader.recv(4096)
        return sock in ready

    def wake(self) -> None:
        """End the current `wait`, or else the next. It never blocks or raises."""
        with contextlib.suppress(OSError):
            self._writer.send(b"!")

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
