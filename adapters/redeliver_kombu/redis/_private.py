"""All use of redis-py's private names: one method, which gives a connection's socket.

A consumer must sleep on the socket, a forked child must let go of it, and TLS is set up from an `SSLContext`.
"""

from __future__ import annotations

import socket
import ssl
from typing import Any

import redis

from redeliver.adapter import drop_after_fork


class TCPConnection(redis.Connection):
    def __init__(self, *, context: ssl.SSLContext | None, **settings: Any) -> None:
        self._tls_context = context
        super().__init__(**settings)  # type: ignore[no-untyped-call,unused-ignore]

    def _connect(self) -> socket.socket:
        sock: socket.socket = super()._connect()  # type: ignore[no-untyped-call,unused-ignore]
        if self._tls_context is not None:
            sock = self._tls_context.wrap_socket(sock, server_hostname=self.host)
        self.socket = drop_after_fork(sock)
        return sock


class UnixConnection(redis.UnixDomainSocketConnection):
    def _connect(self) -> socket.socket:
        sock: socket.socket = super()._connect()  # type: ignore[no-untyped-call,unused-ignore]
        self.socket = drop_after_fork(sock)
        return sock
