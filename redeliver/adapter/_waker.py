"""A wait on sockets that another thread can end, for `Consumer.wake`."""

from __future__ import annotations

import contextlib
import io
import os
import selectors
import socket
import sys

from redeliver.adapter._fork import drop_after_fork

# `poll` needs no descriptor of its own, and unlike `select` it takes descriptors over 1023.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
_ONE = (1).to_bytes(8, sys.byteorder)


class Waker:
    """One thread waits, and any may call `wake`."""

    def __init__(self) -> None:
        self._reader, self._writer = map(drop_after_fork, _open_ends())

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
            self._reader.read(4096)
        return sock in ready

    def wake(self) -> None:
        """End the current `wait`, or else the next. It never blocks or raises."""
        with contextlib.suppress(OSError, ValueError):
            self._writer.write(_ONE)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


def _open_ends() -> tuple[io.RawIOBase, io.RawIOBase]:
    """Linux needs only one descriptor, which counts in a process with many workers."""
    if hasattr(os, "eventfd"):
        counter = io.FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+")
        return counter, counter
    reader, writer = socket.socketpair()
    with reader, writer:  # Each stays open for as long as its file does.
        reader.setblocking(False)
        writer.setblocking(False)
        return reader.makefile("rb", buffering=0), writer.makefile("wb", buffering=0)
