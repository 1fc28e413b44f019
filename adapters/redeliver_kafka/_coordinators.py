"""The client that puts questions to the coordinators of groups.

librdkafka goes on looking for a coordinator after such a question has timed out, and aborts the process if it then
finds one (its issue 4605). So these never time out in the client: whoever stops waiting throws the client away.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

from confluent_kafka.admin import AdminClient

from redeliver import RedeliverError

NEVER = 3600.0
"""The longest `request_timeout` that the client takes."""


class Coordinators:
    """Any thread may use it."""

    def __init__(self, make_client: Callable[[], AdminClient]) -> None:
        self._make_client = make_client
        self._client: AdminClient | None = None
        self._opening: threading.Thread | None = None

    def open(self) -> AdminClient:
        if (client := self._client) is None:
            self._client = client = self._make_client()
        return client

    def open_without_waiting(self) -> bool:
        """Returns whether it is open. A new client waits up to 10 s for its token, so another thread makes it."""

        def try_to_open() -> None:
            with contextlib.suppress(RedeliverError):  # It got no token, which is logged.
                self.open()

        if self._client is None and not (self._opening and self._opening.is_alive()):
            self._opening = opening = threading.Thread(target=try_to_open, name="redeliver-kafka-open", daemon=True)
            with contextlib.suppress(RuntimeError):  # No thread can start now.
                opening.start()
        return self._client is not None

    @contextlib.contextmanager
    def client(self) -> Iterator[AdminClient]:
        """Ask with the timeout `NEVER`, and leave the block by an exception if an answer is missing or an error.

        The next block then gets a new client, since only that forgets where a coordinator was.
        """
        try:
            yield self.open()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._client = None
