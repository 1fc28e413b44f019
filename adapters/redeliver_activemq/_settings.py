"""What a `stomp://` URL and the keywords of `connect` say."""

from __future__ import annotations

import ssl
from collections.abc import Mapping
from typing import Any

import attrs

from redeliver import ConfigurationError
from redeliver.adapter import TLS, Address

_KNOWN = (
    *("username", "password", "connect_timeout", "timeout", "heartbeat"),
    *("scheduler", "empty_is_text", "max_frame_size", *TLS.SETTINGS),
)
_EXAMPLE = "stomp://user:password@host:61613, with commas between several hosts"


@attrs.frozen(kw_only=True)
class Settings:
    hosts: tuple[tuple[str, int], ...]
    username: str | None
    password: str | None = attrs.field(repr=False)
    tls: ssl.SSLContext | None
    connect_timeout: float
    timeout: float
    heartbeat: float
    scheduler: bool | None
    empty_is_text: bool
    max_frame_size: int | None

    @classmethod
    def parse(cls, url: str, keywords: Mapping[str, Any] | None = None) -> Settings:
        secure = url.lower().startswith("stomp+ssl:")
        port = 61612 if secure else 61613
        address = Address(url, keywords or {}, known=_KNOWN, example=_EXAMPLE, default_host=None, default_port=port)
        if address.path:
            raise ConfigurationError(f"the URL can have nothing after its host or port; write {_EXAMPLE}")
        if len({(host.username, host.password) for host in address.hosts}) > 1:
            raise ConfigurationError(f"all hosts must take the same login; write {_EXAMPLE}")
        for name, value in (("username", address.username), ("password", address.password)):
            if value and not {"\0", "\r", "\n"}.isdisjoint(value):  # STOMP has no escapes in a login.
                raise ConfigurationError(f"{name} must be one line of text")
        tls = TLS.read(address, enabled=secure, secure_scheme="stomp+ssl")
        return cls(
            hosts=tuple((host.name, host.port) for host in address.hosts),
            username=address.username,
            password=address.password,
            tls=tls.context() if tls else None,
            connect_timeout=address.seconds("connect_timeout", 5.0, least=0.1),
            timeout=address.seconds("timeout", 30.0, least=0.1),
            heartbeat=address.seconds("heartbeat", 30.0, least=0.1),
            scheduler=address.flag("scheduler", None),
            empty_is_text=address.flag("empty_is_text", False),
            max_frame_size=address.number("max_frame_size", None, least=2**14),
        )
