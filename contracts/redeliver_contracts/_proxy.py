"""A loopback TCP proxy that breaks connections on request."""

import asyncio
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self
from urllib.parse import urlsplit

_HOST = "127.0.0.1"
_MOST_CHUNKS_ON_THE_WAY = 256

# When each is due. An empty one is the end of the stream.
_Chunks = asyncio.Queue[tuple[float, bytes | OSError]]


class Proxy:
    """Clients that connect to `url` reach the broker through it. A fault lasts until `heal()`.

    `round_trip` adds that many seconds to each exchange, as a network does; it may be changed at any time. `port` is
    for a broker that tells clients where to connect, and so must know the proxy's address beforehand.
    """

    def __init__(self, url: str, *, round_trip: float = 0.0, port: int | None = None) -> None:
        parts = urlsplit(url)
        if parts.hostname is None or parts.port is None:
            raise ValueError("The proxy needs a URL with a host and a port.")
        self._target = (parts.hostname, parts.port)
        self.round_trip = round_trip
        self._listener = socket.create_server((_HOST, port or 0), backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        login, at, _ = parts.netloc.rpartition("@")
        self.url = url.replace(parts.netloc, f"{login}{at}{_HOST}:{self.port}", 1)
        self.accepted = 0
        """How many connections it has passed on to the broker."""
        self.sent = 0
        """How many bytes it has passed on to the broker."""
        self._refusing = False
        self._requests, self._replies = asyncio.Event(), asyncio.Event()
        self._links: set[asyncio.Task[None]] = set()
        self._listener.setblocking(False)
        self._loop = asyncio.new_event_loop()
        self._loop.add_reader(self._listener, self._accept)
        self._thread = threading.Thread(target=self._loop.run_forever, name="redeliver-contracts-proxy", daemon=True)
        self._thread.start()
        self.heal()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def connections(self) -> int:
        """How many connections are open now."""
        return len(self._links)

    def cut(self) -> None:
        """Reset every connection, dropping what it held, and reset new ones too."""

        async def cut() -> None:
            self._refusing = True
            await asyncio.sleep(0)  # a link cancelled before its first step would not close its socket
            for link in self._links:
                link.cancel()
            await asyncio.gather(*self._links, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cut(), self._loop).result()

    def black_hole(self, *, replies_only: bool = False) -> None:
        """Keep connections open but pass nothing on, not even a close. `replies_only` lets the broker still hear."""
        self._call(self._replies.clear)
        if not replies_only:
            self._call(self._requests.clear)

    def heal(self) -> None:
        """Pass everything again. What a black hole held arrives late, as in TCP; `cut()` first to lose it."""

        def heal() -> None:
            self._refusing = False
            self._requests.set()
            self._replies.set()

        self._call(heal)

    def cut_connections(self) -> None:
        """Reset every connection, and accept new ones. This is the suite's fixture of the same name."""
        self.cut()
        self.heal()

    @contextmanager
    def swallowing(self) -> Iterator[None]:
        """Lose all traffic for the length of the block. This is the suite's `black_hole` fixture."""
        self.black_hole()
        try:
            yield
        finally:
            self.cut_connections()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._listener.close()

    def _call(self, change: Callable[[], None]) -> None:
        async def call() -> None:
            change()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _accept(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            client, _ = self._listener.accept()
            if self._refusing:
                _reset(client)
                return
            link = self._loop.create_task(self._link(client))
            self._links.add(link)
            link.add_done_callback(self._links.discard)

    async def _link(self, client: socket.socket) -> None:
        with client, socket.socket(socket.AF_INET6 if ":" in self._target[0] else socket.AF_INET) as broker:
            for end in (client, broker):
                end.setblocking(False)
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                await self._requests.wait()
                await self._loop.sock_connect(broker, self._target)
                self.accepted += 1
                async with asyncio.TaskGroup() as pumps:
                    for source, sink, passing in ((client, broker, self._requests), (broker, client, self._replies)):
                        chunks: _Chunks = asyncio.Queue(_MOST_CHUNKS_ON_THE_WAY)
                        pumps.create_task(self._read(source, chunks))
                        pumps.create_task(self._write(chunks, sink, passing))
            except* (OSError, asyncio.CancelledError):
                _reset(client)
                _reset(broker)

    async def _read(self, source: socket.socket, chunks: _Chunks) -> None:
        while True:
            try:
                data: bytes | OSError = await self._loop.sock_recv(source, 1 << 16)
            except OSError as error:
                data = error
            await chunks.put((self._loop.time() + self.round_trip / 2, data))
            if not data or isinstance(data, OSError):
                return
            if not self.round_trip:
                await chunks.join()  # With no delay nothing is on the way, so a black hole soon stops the sender.
            await asyncio.sleep(0)  # a busy stream never blocks, and would starve the others

    async def _write(self, chunks: _Chunks, sink: socket.socket, passing: asyncio.Event) -> None:
        while True:
            due, data = await chunks.get()
            if due > self._loop.time():
                await asyncio.sleep(due - self._loop.time())
            await passing.wait()
            if isinstance(data, OSError):
                raise data
            if not data:
                sink.shutdown(socket.SHUT_WR)
                return
            await self._loop.sock_sendall(sink, data)
            if passing is self._requests:
                self.sent += len(data)
            chunks.task_done()


def _reset(end: socket.socket) -> None:
    with suppress(OSError):
        end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    end.close()
