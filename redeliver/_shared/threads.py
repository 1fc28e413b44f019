"""Threads on demand, also after the main thread has ended.

From then on a `ThreadPoolExecutor` takes no more work, and `asyncio.to_thread` uses one. So we use neither as it is.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import math
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import ParamSpec, TypeVar

from redeliver._errors import ConfigurationError

P = ParamSpec("P")
T = TypeVar("T")
Item = TypeVar("Item")

_LINGER = 5.0
_SIDE_BY_SIDE = 8


class MainThreadEnded(ConfigurationError, RuntimeError):
    """Python 3.12.0 to 3.12.2 then start no thread at all, ours or a client's.

    They refuse before any exit hook runs, even `threading`'s own, so a hook that waits for the worker is no cure.
    """


def explained(error: BaseException) -> BaseException:
    """The error, or one with the cure if Python has refused a thread because the program is ending."""
    if type(error) is not RuntimeError or "new thread at interpreter shutdown" not in str(error):
        return error
    better = MainThreadEnded(
        "Python starts no more threads, because the main thread has ended; "
        "make it wait, as with thread.join(), or use Python 3.12.3 or later"
    )
    better.__cause__ = error
    return better


def start(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:
        raise explained(error) from error.__cause__


def in_thread(work: Callable[[], T], name: str) -> Future[T]:
    """Run it in a new thread, with a copy of this one's context."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    start(threading.Thread(target=contextvars.copy_context().run, args=(run,), name=name))
    return future


def side_by_side(work: Callable[[Item], T], items: Sequence[Item], name: str) -> list[T]:
    """As `map`, on a few threads, for work that takes several round trips. It raises only when all have ended."""

    def through(share: Sequence[Item]) -> list[T]:
        return [work(item) for item in share]

    if len(items) <= 1:
        return through(items)
    size = math.ceil(len(items) / _SIDE_BY_SIDE)
    futures = [in_thread(functools.partial(through, items[at : at + size]), name) for at in range(0, len(items), size)]
    wait(futures)
    return [result for future in futures for result in future.result()]


async def to_thread(function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    work = functools.partial(function, *arguments, **keywords)
    try:
        future = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, work)
    except RuntimeError as error:
        if "shutdown" not in str(error):  # Then the executor may have kept the work.
            raise
        future = asyncio.wrap_future(in_thread(work, "redeliver-call"))
    return await future


class ThreadPool:
    """One thread at a time calls it. A thread starts when none is free, and ends when it has been idle for a while."""

    def __init__(self, name: str, context: contextvars.Context) -> None:
        self._name = name
        self._context = context
        """Each piece of work gets a copy."""

        self._work: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._free = threading.Semaphore(0)
        self._threads: list[threading.Thread] = []

    def submit(self, work: Callable[[], None]) -> None:
        """Raises `RuntimeError` if it needs a thread and gets none."""
        if not self._free.acquire(blocking=False):
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            start(thread)
            self._threads = [thread, *(other for other in self._threads if other.is_alive())]
        self._work.put(work)

    def run_once(self, work: Callable[[], None]) -> None:
        """For work so rare that no thread should wait for more."""
        start(threading.Thread(target=self._context.copy().run, args=(work,), name=self._name, daemon=True))

    def close(self, *, idle: bool) -> None:
        for _ in self._threads:
            self._work.put(None)
        for thread in self._threads if idle else ():
            thread.join(1)

    def _serve(self) -> None:
        while True:
            try:
                work = self._work.get(timeout=_LINGER)
            except queue.Empty:
                if self._free.acquire(blocking=False):  # Or some work is just about to be handed over.
                    return
                continue
            if work is None:
                return
            self._context.copy().run(work)
            work = None
            self._free.release()
