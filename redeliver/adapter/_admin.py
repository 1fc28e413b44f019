"""Reads a broker's HTTP API, which the setting `admin_url` names."""

from __future__ import annotations

import base64
import http.client
import json
import ssl
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from redeliver._errors import AuthenticationError, BrokerUnavailable, ConfigurationError
from redeliver.adapter._address import Address
from redeliver.adapter._tls import TLS
from redeliver.adapter._url import Host

_EXAMPLE = "admin_url=https://user:password@host:port"
_MOST_REDIRECTS = 5


class AdminAPI:
    """It keeps no connection, and any thread may use it.

    The login is the one in `admin_url`; else an `Authorization` from `headers()`; else the address's own.
    """

    def __init__(
        self, address: Address, *, timeout: float = 10.0, headers: Callable[[], Mapping[str, str]] = dict
    ) -> None:
        url = address.text("admin_url", "")
        if not url.lower().startswith(("http://", "https://")):
            raise ConfigurationError(f"admin_url must start with http:// or https://, as in {_EXAMPLE}")
        try:
            self._admin = Address(url, {}, known=(), example=_EXAMPLE, default_host=None)
        except ConfigurationError as error:
            raise ConfigurationError(f"admin_url can't be read: {error}") from None
        self._address, self._timeout, self._headers = address, timeout, headers
        tls = TLS.read(address, enabled=True, secure_scheme="https") if self._admin.scheme == "https" else None
        self._context = tls.context() if tls else None

    def __repr__(self) -> str:
        return f"<AdminAPI {self._base(self._admin.hosts[0])}>"

    def get(self, path: str, *names: str) -> Any:
        """The JSON at a path, or `None` for a 404 or an empty reply. Each `{}` in the path takes a name, escaped.

        Where `admin_url` has several hosts, the first that answers is used.
        """
        path = path.lstrip("/").format(*(quote(name, safe="") for name in names))
        *others, last = self._admin.hosts
        for host in others:
            try:
                return self._get(host, path)
            except BrokerUnavailable:
                continue
        return self._get(last, path)

    def _base(self, host: Host) -> str:
        return f"{self._admin.scheme}://{host}/{quote(self._admin.path.strip('/'))}".removesuffix("/")

    def _get(self, host: Host, path: str) -> Any:
        where = f"the admin API at {self._base(host)}"
        try:
            status, body = self._fetch(f"{self._base(host)}/{path}", self._request_headers(host))
        except (OSError, ValueError, http.client.HTTPException) as error:
            # A ValueError quotes the header that it refuses.
            cause = error if isinstance(error, OSError) else type(error).__name__
            raise BrokerUnavailable(f"can't reach {where} ({cause}); check admin_url") from None
        if status == 404 or (status < 300 and not body.strip()):
            return None
        if status in (401, 403):
            raise AuthenticationError(f"{where} refused the login (HTTP {status}); give one that may read /{path}")
        if status >= 300:
            words = self._admin.scrub(self._address.scrub(body[:2000].decode(errors="replace")))[:200]
            kind = BrokerUnavailable if status >= 500 or status in (408, 429) else ConfigurationError
            raise kind(f"{where} answered /{path} with HTTP {status}: {words!r}")
        try:
            return json.loads(body)
        except (RecursionError, ValueError):
            raise ConfigurationError(f"{where} did not answer /{path} with JSON; check admin_url") from None

    def _request_headers(self, host: Host) -> dict[str, str]:
        headers = {"Accept": "application/json", **self._headers()}
        login = host if host.username else self._address
        if login.username and (host.username or "Authorization" not in headers):
            pair = f"{login.username}:{login.password or ''}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        return headers

    def _fetch(self, url: str, headers: dict[str, str]) -> tuple[int, bytes]:
        # A cluster redirects to the node that owns a topic, which needs the login too.
        for _ in range(_MOST_REDIRECTS):
            parts = urlsplit(url)
            connection = self._connect(parts.netloc, secure=parts.scheme == "https")
            try:
                connection.request("GET", parts._replace(scheme="", netloc="").geturl(), headers=headers)
                reply = connection.getresponse()
                location = reply.getheader("Location")
                if not (300 <= reply.status < 400 and location):
                    return reply.status, reply.read()
            finally:
                connection.close()
            url = urljoin(url, location)
            if not url.startswith(("https://", f"{parts.scheme}://")):
                raise ConnectionError("it redirects to an address without TLS")
        raise ConnectionError("it keeps redirecting")

    def _connect(self, place: str, *, secure: bool) -> http.client.HTTPConnection:
        if secure:
            context = self._context or ssl.create_default_context()
            return http.client.HTTPSConnection(place, timeout=self._timeout, context=context)
        return http.client.HTTPConnection(place, timeout=self._timeout)
