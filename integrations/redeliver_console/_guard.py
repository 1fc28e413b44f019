"""Who gets in: the Host, the token and the defence against requests that another site makes."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Sequence
from urllib.parse import parse_qsl, urlsplit

from starlette.datastructures import MutableHeaders, QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from redeliver_console._rendering import Renderer, root_of

_LARGEST_FORM = 8 * 2**20
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


class Guard:
    """Every request passes here. It reads the form of each POST, so that no route can forget the check."""

    def __init__(self, app: ASGIApp, renderer: Renderer, token: str | None, hosts: Sequence[str]) -> None:
        self._app = app
        self._renderer = renderer
        self._token = token
        self._hosts = {_name_in(f"//{host}") for host in hosts} - {""}
        # Browsers share cookies between ports, so each console's has a name of its own.
        self._cookie_name = f"redeliver-{self._derive('name')[:8]}"
        self._cookie = self._derive("cookie")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        is_static = scope["path"].removeprefix(root_of(request)).startswith("/static/")
        cookie = None

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update({**_HEADERS, "cache-control": "no-cache" if is_static else "no-store"})
                if cookie is not None:
                    headers.append("set-cookie", cookie)
            await send(message)

        try:
            self._check_host(request)
            if not is_static:  # The sign-in page needs its styles.
                cookie = self._check_token(request)
            if request.method not in ("GET", "HEAD"):
                self._check_origin(request)
                scope["redeliver.form"] = await self._read_form(request)
        except HTTPException as refusal:
            return await self._renderer.problem(request, refusal)(scope, receive, send_with_headers)
        except ClientDisconnect:
            return None
        await self._app(scope, receive, send_with_headers)

    def _derive(self, purpose: str) -> str:
        return hmac.new((self._token or "").encode(errors="replace"), purpose.encode(), "sha256").hexdigest()

    def _check_host(self, request: Request) -> None:
        """Another site can point its own name at this machine. It can't do that with an address."""
        name = _name_in("//" + request.headers.get("host", ""))
        if name != "localhost" and not _is_address(name) and self._hosts.isdisjoint((name, "*")):
            raise HTTPException(
                400, "The console does not know this host name. Allow it with --allow-host, or hosts= in Python."
            )

    def _check_token(self, request: Request) -> str | None:
        """Returns the cookie to set, if the request signs in."""
        if self._token is None or _same(request.cookies.get(self._cookie_name, ""), self._cookie):
            return None
        if _same(request.headers.get("authorization", ""), f"Bearer {self._token}"):
            return None
        if not _same(request.query_params.get("token", "").strip(), self._token):
            raise HTTPException(401, "That token is not right." if "token" in request.query_params else "")
        response = Response()
        secure, path = request.scope["scheme"] == "https", root_of(request) or "/"
        response.set_cookie(self._cookie_name, self._cookie, path=path, secure=secure, httponly=True, samesite="lax")
        return response.headers["set-cookie"]

    def _check_origin(self, request: Request) -> None:
        headers = request.headers
        if "sec-fetch-site" in headers and headers["sec-fetch-site"] not in ("same-origin", "none"):
            raise HTTPException(403, "This request came from another site, so nothing was done.")
        origin = headers.get("origin")
        if origin and origin.partition("://")[2] != headers.get("host") and _name_in(origin) not in self._hosts:
            raise HTTPException(403, "This request came from another site, so nothing was done.")

    async def _read_form(self, request: Request) -> QueryParams:
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > _LARGEST_FORM:
                raise HTTPException(413, "That is too large for the console. Use redeliver dlq edit.")
        try:
            form = QueryParams(parse_qsl(data.decode(), keep_blank_values=True, errors="strict", max_num_fields=1000))
        except ValueError:
            raise HTTPException(400, "The form could not be read. Reload the page and try again.") from None
        if not _same(form.get("csrf", ""), self._renderer.csrf):
            raise HTTPException(403, "This page is out of date, so nothing was done. Reload it and try again.")
        return form


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode(errors="replace"))


def _name_in(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return "" if "@" in parts.netloc else parts.hostname or ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
