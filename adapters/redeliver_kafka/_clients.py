"""Ends librdkafka's clients without being held up by them.

A client's close waits for its own threads, in C, where no signal is heard. One of those may never end, as when a
question to a coordinator is under way. And if the close runs on one of them, librdkafka aborts the process.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import confluent_kafka
import confluent_kafka.admin
from confluent_kafka import KafkaError, KafkaException, TopicPartition

_PATIENCE = 5.0
_ENDS_WITHIN = 1.0


def close_aside(close: Callable[[], object], patience: float | None = None) -> None:
    """Call `close` on a thread of its own. If it takes too long, it goes on alone."""
    closing = threading.Thread(target=close, name="redeliver-kafka-close", daemon=True)
    try:
        closing.start()
    except RuntimeError:  # No thread can start now.
        close()
    else:
        closing.join(_PATIENCE if patience is None else patience)


def outwait_the_end(member: confluent_kafka.Consumer, topic: str) -> None:
    """For a rebalance callback within a close, which could otherwise freeze the whole process.

    The binding follows the callback with a request to librdkafka, and holds the GIL until the reply. If the close
    found the rebalance under way, the membership ends without waiting for that request, and one that comes just then
    gets no reply. One that comes later is refused, which is safe.
    """
    deadline = time.monotonic() + _ENDS_WITHIN  # A member that has just lost its partitions does wait for the request.
    while time.monotonic() < deadline:
        try:
            member.committed([TopicPartition(topic, 0)], 0.002)  # A client that is closing sends nothing.
        except KafkaException as error:
            if error.args[0].code() == KafkaError._DESTROY:
                return


class _ClosedAside:
    """Else whichever thread drops it last, or collects garbage, would close it."""

    # The module's names may be gone by the time that the interpreter ends.
    _getpid, _is_finalizing = staticmethod(os.getpid), staticmethod(sys.is_finalizing)
    _keep = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))

    def __init__(self, settings: dict[str, Any]) -> None:
        self._pid = os.getpid()
        super().__init__(settings)  # type: ignore[call-arg]

    def end(self) -> None:
        if self._pid != self._getpid():
            # A forked child lacks the client's threads, and its own get their ids. So it must not even free the client.
            self._keep(self)
        elif not self._is_finalizing():  # Starting a thread would never return.
            close_aside(self._close)

    __del__ = end

    def _close(self) -> None:
        with contextlib.suppress(KafkaException):  # A fatal error, which is of no more use to anyone.
            self.close()  # type: ignore[attr-defined]


class AdminClient(_ClosedAside, confluent_kafka.admin.AdminClient):
    def _close(self) -> None:
        self.__exit__(None, None, None)


class Producer(_ClosedAside, confluent_kafka.Producer):
    pass


class Consumer(_ClosedAside, confluent_kafka.Consumer):
    """For one that joins no group."""
