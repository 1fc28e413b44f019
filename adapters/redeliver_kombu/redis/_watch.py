"""Waiting for work without taking any.

A blocking pop loses the item if its caller dies, and BLMOVE watches one list. Client tracking makes Redis say when any
of the lists or the delayed set changes, whoever wrote to it.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence

from redis import ResponseError

from redeliver.adapter import Waker
from redeliver_kombu.redis._errors import FAILURES
from redeliver_kombu.redis._node import Node

_log = logging.getLogger("redeliver.redis")


class Watch:
    """Its subscription to `channel`, on which nothing is published, shows other consumers that this one is alive."""

    def __init__(self, node: Node, channel: str) -> None:
        self._node = node
        with contextlib.ExitStack() as stack:
            self._waker = stack.enter_context(contextlib.closing(Waker()))
            self._connection = node.connect(protocol=3)
            stack.callback(self._connection.disconnect)
            try:
                self.tracking = self._offered("CLIENT", "TRACKING", "ON")
                self.subscribed = self._offered("SUBSCRIBE", channel)
            except FAILURES as error:
                raise node.translate(error) from None
            self._resources = stack.pop_all()

    def arm(self, keys: Sequence[str]) -> None:
        """Forget the changes so far, and ask to hear of the next one."""
        if self.tracking:
            try:
                self._connection.send_command("EXISTS", *keys)
                while not isinstance(self._connection.read_response(), int):
                    pass  # Some parsers skip the pending notices, and some return them.
            except FAILURES as error:
                raise self._node.translate(error) from None

    def changed(self) -> bool:
        try:
            return self.tracking and bool(self._connection.can_read(0))
        except FAILURES as error:
            raise self._node.translate(error) from None

    def wait(self, seconds: float) -> bool:
        """Sleep until a change, an interruption or the time is up. Return True for a change."""
        return self._waker.wait(seconds, self._connection.socket if self.tracking else None)

    def interrupt(self) -> None:
        self._waker.wake()

    def close(self) -> None:
        self._resources.close()

    def _offered(self, *command: str) -> bool:
        try:
            self._connection.send_command(*command)
            self._connection.read_response(push_request=True)
        except ResponseError as error:
            _log.info("Redis refused %s, so this worker will be slower to react: %s", command[0], error)
            return False
        return True
