"""All use of stomp.py, which writes every frame. It is used through public names only."""

from __future__ import annotations

import os
from typing import Any

# Otherwise stomp.py looks this machine's name up when it is imported, which hangs where DNS does.
_SKIP_SCAN = "STOMP_SKIP_HOSTNAME_SCAN"
_borrowed = _SKIP_SCAN not in os.environ
os.environ.setdefault(_SKIP_SCAN, "1")
try:
    import stomp.protocol
    import stomp.utils
finally:
    if _borrowed:
        del os.environ[_SKIP_SCAN]


class Outbox:
    """Collects the frames that `protocol` makes, so that a batch goes out in one write.

    It is the protocol's transport. It is no `BaseTransport`, because that one logs the password at the debug level.
    """

    vhost = None

    def __init__(self, address: tuple[str, int]) -> None:
        self.current_host_and_port = address
        self._pieces: list[bytes] = []
        self.protocol: Any = stomp.protocol.Protocol12(self, auto_content_length=False)

    def take(self) -> bytes:
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    def set_listener(self, name: str, listener: object) -> None:
        """The protocol listens only in order to run its own heartbeats, on a thread for each connection."""

    def transmit(self, frame: stomp.utils.Frame) -> None:
        self._pieces += stomp.utils.convert_frame(frame)


def agree_heartbeats(server: tuple[str, ...], client: tuple[int, int]) -> tuple[int, int]:
    """The milliseconds between the heartbeats that we send, and between those that we get. 0 means none."""
    send, expect = stomp.utils.calculate_heartbeats(server, client)
    return send, expect
