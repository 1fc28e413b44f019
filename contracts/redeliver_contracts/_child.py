"""A worker in a process of its own, which writes what it does to a ledger and dies where it is told to."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import io
import json
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

import redeliver
from redeliver import Event, Message
from redeliver.adapter import Adapter, register
from redeliver_contracts._behaviour import as_named
from redeliver_contracts._tap import Step, id_of, tapped

DEATHS = ("os._exit", "SIGKILL", "segfault")
EXIT_CODE = 86


@attrs.frozen(kw_only=True)
class Plan:
    factory: Callable[..., Adapter]
    url: str
    settings: dict[str, Any]
    source: str
    worker: dict[str, Any]
    ledger: Path

    death: str = "SIGKILL"
    die_at: str | None = None
    """"in handler", "with a delivery", or "before" or "after" and a step's name. A message "killer" kills too."""

    handling_time: float = 0.0
    gate: Path | None = None
    """Handlers wait until this file exists."""

    task: str = "work"
    """Or "list", to die while it reads the dead letters; or "fork and publish"."""

    fork_in_handler: bool = False
    """Leave an idle child behind, as a process pool does. It lasts for as long as the gate file exists."""


class _Unpickler(pickle.Unpickler):
    """Also finds an adapter in a test module or conftest, which pytest can import under a name that Python can't."""

    def __init__(self, data: bytes, files: dict[str, str]) -> None:
        super().__init__(io.BytesIO(data))
        self._files = files

    def find_class(self, module: str, name: str, /) -> Any:
        try:
            importlib.import_module(module)
        except ImportError:
            spec = importlib.util.spec_from_file_location(module, self._files[module])
            if spec is None or spec.loader is None:
                raise
            sys.modules[module] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[module])
        found: Any = sys.modules[module]
        for part in name.split("."):
            found = getattr(found, part)
        return found


class _Child:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._ledger = os.open(plan.ledger, os.O_WRONLY | os.O_APPEND)
        self._parent = os.getppid()
        self._called: set[str] = set()

    def run(self) -> None:
        plan = self._plan
        if plan.task == "work" and not plan.fork_in_handler:
            broker = tapped(plan.factory(plan.url, **plan.settings), self._intercept)
        else:  # The rule for forks needs the real URL.
            register(plan.url.partition("://")[0], plan.factory)
            broker = redeliver.connect(plan.url, **plan.settings)
        with broker:
            if plan.task == "work":
                broker.worker(plan.source, self._handle, on_event=self._record, **plan.worker).run()
            elif plan.task == "list":
                route = {name: plan.worker[name] for name in ("subscription", "policy", "options")}
                for _ in broker.dead_letters(plan.source, **route):
                    self._die()
            else:
                self._fork_and_publish(broker)

    def _fork_and_publish(self, broker: redeliver.Broker) -> None:
        def publish(who: str) -> None:
            for number in range(4):
                id = f"{who}-{number}"
                size = min(200_000, broker.capabilities.max_message_size // 2)
                broker.publish(self._plan.source, id.encode().ljust(size, b"."), id=id)
                self._write("published", id)

        publish("before")
        children = []
        for number in range(3):
            if pid := os.fork():
                children.append(pid)
                continue
            try:
                publish(f"child-{number}")
                broker.close()
            except redeliver.ConfigurationError as error:
                self._write("refused", str(error))
            except BaseException as error:
                self._write("failed", repr(error))
            os._exit(0)
        publish("beside")
        for pid in children:
            if status := os.waitpid(pid, 0)[1]:
                self._write("failed", f"a child ended with the status {status}")
        publish("after")
        self._write("done", None)

    def _write(self, kind: str, id: str | None, attempt: int = 0) -> None:
        os.write(self._ledger, json.dumps([kind, id, attempt]).encode() + b"\n")

    def _record(self, event: Event) -> None:
        if event.message:
            self._write(event.kind, event.message.id, event.message.attempt)

    def _handle(self, message: Message) -> None:
        self._called.add(message.id)
        self._write("call", message.id, message.attempt)
        if self._plan.fork_in_handler and not os.fork():
            ends_at = time.monotonic() + 600
            while self._plan.gate and self._plan.gate.exists() and time.monotonic() < ends_at:
                time.sleep(0.05)
            os._exit(0)
        while self._plan.gate and not self._plan.gate.exists():
            time.sleep(0.01)
        time.sleep(self._plan.handling_time)
        if message.id == "killer":
            self._die()
        self._reach("in handler")
        as_named(message)
        self._write("return", message.id, message.attempt)

    def _intercept(self, step: Step) -> Any:
        if os.getppid() != self._parent:  # pytest was killed, and nobody is left to stop this
            os._exit(1)
        # The engine also copies what a dead worker held, but the steps to die at are those that follow a failure.
        if step.name.startswith("send") and self._called.isdisjoint(copy.id for copy in step.items):
            return step.proceed()
        self._reach(f"before {step.name}")
        result = step.proceed()
        if step.name == "receive":
            for delivery in result:
                self._write("receive", id_of(delivery))
                self._reach("with a delivery")
        self._reach(f"after {step.name}")
        return result

    def _reach(self, point: str) -> None:
        if point == self._plan.die_at:
            self._die()

    def _die(self) -> None:
        self._write("death", self._plan.death)
        if self._plan.death == "SIGKILL":
            os.kill(os.getpid(), signal.SIGKILL)
        elif self._plan.death == "segfault":
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        os._exit(EXIT_CODE)


def main() -> None:
    files, data = pickle.load(sys.stdin.buffer)
    _Child(_Unpickler(data, files).load()).run()
