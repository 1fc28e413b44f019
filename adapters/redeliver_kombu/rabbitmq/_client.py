"""Everything that relies on the insides of kombu and py-amqp.

kombu applies its defaults and `transport_options`, and py-amqp logs in and speaks the methods. Both run on our
`Transport`, and py-amqp is handed only the frames that a `Link` does not read itself.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import amqp
from kombu.connection import Connection
from kombu.transport import pyamqp

from redeliver_kombu.rabbitmq._settings import Node, Settings
from redeliver_kombu.rabbitmq._transport import Transport


class _Connection(amqp.Connection):  # type: ignore[misc]
    def __init__(self, *, own_transport: Transport, drain: Callable[[Any], None], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._own_transport = own_transport
        self._drain = drain

    def Transport(self, *args: object, **kwargs: object) -> Transport:
        self._own_transport.configure(self.ssl, self.socket_settings or {})
        return self._own_transport

    def drain_events(self, timeout: float | None = None) -> None:
        self._drain(self)


class _KombuTransport(pyamqp.Transport):
    Connection = _Connection


def log_in(settings: Settings, node: Node, role: str, transport: Transport, drain: Callable[[Any], None]) -> Any:
    """An open py-amqp connection. Whenever it waits for an answer it calls `drain`, which must call `dispatch`."""
    options = {**settings.transport_options, "own_transport": transport, "drain": drain}
    options["client_properties"] = {"connection_name": f"redeliver {role}", **options.get("client_properties", {})}
    description = Connection(  # type: ignore[no-untyped-call]
        hostname=node.host,
        port=node.port,
        userid=node.user,
        password=node.current_password(),
        virtual_host=settings.virtual_host,
        login_method=settings.auth_mechanism.upper(),
        # kombu writes the host's name into this dictionary.
        ssl=dict(settings.tls) if isinstance(settings.tls, dict) else settings.tls,
        heartbeat=settings.heartbeat,
        transport=_KombuTransport,
        transport_options=options,
    )
    description.heartbeat = settings.heartbeat  # kombu has made it a float, which AMQP can't carry.
    return description.transport.establish_connection()


def dispatch(connection: Any, channel: int, method: tuple[int, int], payload: bytes) -> None:
    connection.on_inbound_method(channel, method, payload, None)


def ask_for_one(channel: Any, queue: str) -> None:
    """`basic_get` without its wait, because py-amqp never sees the answer."""
    channel.send_method(amqp.spec.Basic.Get, "Bsb", (0, queue, False))


def send_empty(channel: Any, queue: str) -> None:
    """With `confirm_publish` among the options, `basic_publish` would wait for a confirm that it never sees."""
    channel.send_method(amqp.spec.Basic.Publish, "Bssbb", (0, "", queue, False, False), amqp.Message(b""))


def consume(channel: Any, queue: str, tag: str, prefetch: int, arguments: dict[str, Any] | None = None) -> None:
    """With no wait for the answers, which would read all the messages before them into memory."""
    channel.send_method(amqp.spec.Basic.Qos, "lBb", (0, prefetch, False))
    channel.send_method(amqp.spec.Basic.Consume, "BssbbbbF", (0, queue, tag, False, False, False, False, arguments))


def cancel(channel: Any, tag: str) -> None:
    channel.send_method(amqp.spec.Basic.Cancel, "sb", (tag, False))


def ping(channel: Any) -> None:
    """It changes nothing, and is answered with `FlowOk` after all that was sent before it."""
    channel.send_method(amqp.spec.Channel.Flow, "b", (True,))


def requeue(channel: Any, tag: int | None = None) -> None:
    """One delivery, or all. py-amqp has no `basic_nack`."""
    channel.send_method(amqp.spec.Basic.Nack, "Lbb", (tag or 0, tag is None, True))
