"""Runs moto's server with one receiver at a time. As shipped, it can hand a message to two that poll at once."""

import functools
import threading
from typing import Any

from moto.moto_server.werkzeug_app import DomainDispatcherApplication
from moto.server import main
from moto.sqs import models
from moto.sqs.models import Queue, SQSBackend

_receiving = threading.Lock()
_receive, _wait = SQSBackend.receive_message, Queue.wait_for_messages


def _receive_alone(*arguments: Any, **keywords: Any) -> Any:
    with _receiving:
        return _receive(*arguments, **keywords)


def _let_others_receive(queue: Queue, timeout: int) -> None:
    _receiving.release()
    try:
        _wait(queue, timeout)
    finally:
        _receiving.acquire()


if __name__ == "__main__":
    SQSBackend.receive_message = _receive_alone  # type: ignore[method-assign]
    Queue.wait_for_messages = _let_others_receive  # type: ignore[method-assign,assignment]
    # moto would work these out again for each request.
    for owner, name in ((DomainDispatcherApplication, "get_backend_for_host"), (models, "camelcase_to_underscores")):
        setattr(owner, name, functools.cache(getattr(owner, name)))
    main()
