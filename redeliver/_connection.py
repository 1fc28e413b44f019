"""A broker's adapter, from `connect` until it is closed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from redeliver._errors import ConfigurationError
from redeliver._registry import find_adapter, missing_client
from redeliver._urls import hide_password, scheme_of
from redeliver.adapter import Adapter


class Connection:
    def __init__(self, url: str, settings: Mapping[str, Any]) -> None:
        self.url = hide_password(url)
        self._closed = False
        scheme = scheme_of(url)
        try:
            self._adapter = find_adapter(scheme)(scheme + url[len(scheme) :], **settings)
        except ImportError as error:
            raise missing_client(scheme, error) from error

    @property
    def adapter(self) -> Adapter:
        return self._adapter

    def check_open(self) -> None:
        if self._closed:
            raise ConfigurationError("this broker is closed; use it inside its `with` block, or connect again")

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._adapter.close()
