"""The ASGI app."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import Self

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from redeliver import Broker, ConfigurationError, RedeliverError, RedeliveryPolicy
from redeliver_console._actions import Actions
from redeliver_console._guard import Guard
from redeliver_console._jobs import Jobs
from redeliver_console._pages import Pages
from redeliver_console._reader import Reader
from redeliver_console._rendering import Renderer
from redeliver_console._sources import Described, Sources

_SHORTEST_TOKEN = 16


class Console:
    """An ASGI app that shows a broker's sources, and redrives, edits, downloads and purges their dead letters.

    `sources` are names, `(source, subscription)` pairs, or an `App`'s `sources`. With none, it shows all that the
    broker has. `policy` and `options` are for the sources that bring none.

    Every request needs `token`, which is made up if it is not given. Pass `require_token=False` only if the app that
    mounts this one decides who gets in. `hosts` are the names that it may be reached by, beside localhost and IP
    addresses.
    """

    def __init__(
        self,
        broker: Broker,
        sources: Iterable[str | tuple[str, str | None] | Described] = (),
        *,
        policy: RedeliveryPolicy | None = None,
        options: object = None,
        read_only: bool = False,
        token: str | None = None,
        require_token: bool = True,
        hosts: Iterable[str] = (),
    ) -> None:
        if not isinstance(broker, Broker):
            raise ConfigurationError("a Console takes a connected broker; pass redeliver.connect(url)")
        for name, value in (("sources", sources), ("hosts", hosts)):
            if isinstance(value, str) or not isinstance(value, Iterable):
                raise ConfigurationError(f"{name} must be a list{', such as app.sources' * (name == 'sources')}")
        if not isinstance(require_token, bool) or not isinstance(read_only, bool):
            raise ConfigurationError("require_token and read_only must be True or False")
        if token is not None and not (isinstance(token, str) and len(token) >= _SHORTEST_TOKEN):
            raise ConfigurationError(
                f"the console's token must have {_SHORTEST_TOKEN} characters or more; use secrets.token_urlsafe()"
            )
        self.token = token or secrets.token_urlsafe(24)
        """Open the console once with `?token=` and this, and a cookie keeps the browser signed in."""

        self._sources = Sources(broker, sources, policy, options)
        self._reader = Reader(self._sources)
        self._jobs = Jobs(self._sources, self._reader)
        renderer = Renderer(broker.url, read_only=read_only)
        pages = Pages(renderer, self._sources, self._reader, self._jobs)
        actions = Actions(renderer, self._sources, self._reader, self._jobs)
        self._app = Starlette(
            routes=[
                Route("/", pages.overview),
                Route("/source", pages.causes),
                Route("/counts", pages.counts),
                Route("/letters", pages.letters),
                Route("/letter", pages.letter),
                Route("/edit", pages.edit),
                Route("/edit", actions.edit, methods=["POST"]),
                Route("/refresh", actions.refresh, methods=["POST"]),
                Route("/actions", pages.activity),
                Route("/actions", actions.propose, methods=["POST"]),
                Route("/actions/{job}", pages.job),
                Route("/actions/{job}/file", pages.file),
                Route("/actions/{job}/start", actions.start, methods=["POST"]),
                Route("/actions/{job}/download", actions.download, methods=["POST"]),
                Route("/actions/{job}/cancel", actions.cancel, methods=["POST"]),
                Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
            ],
            middleware=[Middleware(Guard, renderer, self.token if require_token else None, tuple(hosts))],
            exception_handlers={HTTPException: renderer.problem, RedeliverError: renderer.problem},
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def close(self) -> None:
        """Stop the running actions after their current batch, and drop the copies of letters. The broker stays open."""
        self._jobs.close()
        self._reader.close()
        self._sources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await run_in_threadpool(self.close)
