"""Lanes for `async def` handlers: long-lived tasks on the worker's loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import logging
import threading
import time
import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Sequence
from typing import Any, TypeVar

from redeliver._engine.attempt import Attempt
from redeliver._engine.bell import Bell
from redeliver._engine.config import WorkerConfig
from redeliver._engine.executor import Executor, Stack, stack_of, take_all
from redeliver._engine.job import Call
from redeliver._engine.runner import Runner

log = logging.getLogger("redeliver")

T = TypeVar("T")

_TURN = 0.002  # Handlers that never suspend give the loop's other tasks a turn this often.
CLEAN_UP = 1.0
"""A handler that has timed out gets this long for its `finally` blocks before its failure is reported."""


@types.coroutine
def in_context(coroutine: Coroutine[Any, Any, T], context: contextvars.Context) -> Generator[Any, Any, T]:
    """Await a coroutine in a context of its own. A task of its own would do the same, at twice a message's cost."""
    step: Callable[[Any], Any] = coroutine.send
    value: object = None
    while True:
        try:
            awaited = context.run(step, value)
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        try:
            step, value = coroutine.send, (yield awaited)
        except BaseException as error:
            step, value = coroutine.throw, error


def stack_of_coroutine(coroutine: Any) -> Stack:
    """Where a suspended attempt's handler is now, outermost first."""
    stack: Stack = []
    while frame := getattr(coroutine, "cr_frame", None) or getattr(coroutine, "gi_frame", None):
        stack.append((frame, frame.f_lineno))
        coroutine = getattr(coroutine, "cr_await", None) or getattr(coroutine, "gi_yieldfrom", None)
    return stack[1:]


class AsyncExecutor(Executor):
    """The queue is shared with the pump, which also reads `_attempts`. The loop's thread owns the rest."""

    def __init__(
        self, config: WorkerConfig, runner: Runner, bell: Bell, abort: Callable[[BaseException | None], None]
    ) -> None:
        super().__init__(config, runner, bell, abort)
        assert config.loop is not None
        self._loop = config.loop
        self._loop_thread = threading.get_ident()
        self._queue: deque[Call] = deque()
        self._idle: list[asyncio.Future[None]] = []
        self._lanes: dict[int, asyncio.Task[None]] = {}
        self._abandoned: set[asyncio.Task[None]] = set()
        self._attempts: dict[int, Coroutine[Any, Any, bool]] = {}
        self._closed = False
        # Handlers don't know this task, so if it is cancelled, that came from outside.
        self.task = self._loop.create_task(self._supervise())
        self.task.add_done_callback(self._cancelled)
        runner.judge.interrupted = self._interrupted

    def submit(self, calls: Sequence[Call]) -> None:
        self._queue.extend(calls)
        self._loop.call_soon_threadsafe(self._rouse)

    def recall(self) -> list[Call]:
        return take_all(self._queue.popleft)

    def replace(self, attempt: Attempt) -> None:
        coroutine: Any = self._attempts[attempt.lane]
        stack = stack_of(self._loop_thread) if coroutine.cr_running else stack_of_coroutine(coroutine)
        self._loop.call_soon_threadsafe(self._replace, attempt, stack)

    def blocking(self) -> list[tuple[Attempt, Stack]]:
        coroutines: dict[int, Any] = self._attempts
        overdue = list(self._runner.timing_out)
        return [(attempt, stack_of(self._loop_thread)) for attempt in overdue if coroutines[attempt.lane].cr_running]

    def close(self, *, idle: bool) -> None:
        self._closed = True
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(self.task.cancel)

    def _interrupted(self) -> bool:
        return self._closed or self.task.cancelling() > 0

    async def _supervise(self) -> None:
        try:
            await self._loop.create_future()
        finally:
            self._cancelled()
            for task in (*self._lanes.values(), *self._abandoned):
                task.cancel()
            if self._lanes:
                await asyncio.wait(self._lanes.values())

    def _cancelled(self, _: object = None) -> None:
        if not self._closed:
            self._closed = True
            log.warning("the worker for %s stops, as its tasks were cancelled", self._config.route.source)
            self._abort(None)

    def _rouse(self) -> None:
        for _ in range(0 if self._closed else len(self._queue)):
            if self._idle:
                if not (waiter := self._idle.pop()).done():
                    waiter.set_result(None)
            elif (lane := len(self._lanes)) < self._config.settings.concurrency:
                self._lanes[lane] = self._loop.create_task(self._work(lane))
            else:
                break

    def _replace(self, attempt: Attempt, stack: Stack) -> None:
        old = self._lanes[attempt.lane]
        old.cancel()
        self._abandoned.add(old)
        old.add_done_callback(self._abandoned.discard)

        async def report_and_work() -> None:
            await asyncio.wait([old], timeout=CLEAN_UP)
            await in_context(self._runner.time_out(attempt, stack), self._context.copy())
            stack.clear()
            self._bell.ring()
            await self._work(attempt.lane)

        if not self._closed:
            self._lanes[attempt.lane] = self._loop.create_task(report_and_work())

    async def _work(self, lane: int) -> None:
        runner, bell, calls = self._runner, self._bell, self._queue
        task = asyncio.current_task()
        assert task is not None
        turn_ends = 0.0
        while not self._interrupted():
            try:
                call = calls.popleft()
            except IndexError:
                self._idle.append(waiter := self._loop.create_future())
                await _absorbing_cancellation(task, waiter)
                if waiter.cancelled():
                    with contextlib.suppress(ValueError):
                        self._idle.remove(waiter)
                turn_ends = time.monotonic() + _TURN
                continue
            self._attempts[lane] = coroutine = runner.run(call, lane)
            try:
                if not await in_context(coroutine, self._context.copy()):
                    return
            except Exception as error:
                self._abort(error)
            if bell.dozing or not calls:
                bell.ring()
            if (task.cancelling() or time.monotonic() > turn_ends) and not self._interrupted():
                await _absorbing_cancellation(task, None)
                turn_ends = time.monotonic() + _TURN


async def _absorbing_cancellation(task: asyncio.Task[None], waiter: asyncio.Future[None] | None) -> None:
    """A handler that cancelled its own task must not end the lane, or fail the next message."""
    with contextlib.suppress(asyncio.CancelledError):
        await (waiter or asyncio.sleep(0))
    while task.uncancel():
        pass
