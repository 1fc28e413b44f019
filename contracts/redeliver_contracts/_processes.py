"""The parent's side of a worker in another process."""

from __future__ import annotations

import json
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import pytest

from redeliver_contracts._child import Plan
from redeliver_contracts._source import Source

__tracebackhide__ = True

_START_UP = 10.0  # An interpreter and a broker's client take seconds to load on a busy machine.


class Entry(NamedTuple):
    kind: str
    """receive, call, return, death, or an event's kind."""

    id: str
    attempt: int


class Process:
    def __init__(self, source: Source, worker: dict[str, Any], *, short_lease: bool = True, **plan: Any) -> None:
        self._rig = rig = source.rig
        self._ledger = rig.folder / f"worker-{len(rig.witnesses) + 1}.ledger"
        self._output = self._ledger.with_suffix(".output")
        self._ledger.touch()
        self._told_to_stop = False
        orders = self._ledger.with_suffix(".plan")
        orders.touch(0o600)  # the URL may hold a password
        orders.write_bytes(
            _pickled(
                Plan(
                    factory=rig.factory,
                    url=rig.url,
                    settings=rig.settings(short_lease=short_lease),
                    source=source.name,
                    worker={**source.arguments, "state_dir": rig.state_dir, **worker},
                    ledger=self._ledger,
                    **plan,
                )
            )
        )
        with orders.open("rb") as stdin, self._output.open("wb") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-c", "from redeliver_contracts._child import main; main()"],
                stdin=stdin,
                stdout=output,
                stderr=output,
                process_group=0,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        orders.unlink()
        rig.cleanup.callback(self._kill)
        rig.witnesses.append(self)

    def entries(self, kind: str) -> list[Entry]:
        whole_lines = self._ledger.read_bytes().split(b"\n")[:-1]
        entries = map(Entry._make, json.loads(b"[" + b",".join(whole_lines) + b"]"))
        return [entry for entry in entries if entry.kind == kind]

    def ids(self, *kinds: str) -> list[str]:
        return [entry.id for kind in kinds for entry in self.entries(kind)]

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    @property
    def died(self) -> bool:
        """It is gone, in the way that was planned."""
        return self.exit_code is not None and bool(self.entries("death"))

    @property
    def broken(self) -> bool:
        return self.exit_code is not None and not (self._told_to_stop or self.died or self.entries("done"))

    def account(self) -> str:
        calls = [f"{entry.id}#{entry.attempt}" for entry in self.entries("call")]
        state = "running" if self.exit_code is None else f"exit code {self.exit_code}"
        output = "" if self.died else self._output.read_text(errors="replace")[-1500:]
        return f"a child process, {state}; {len(calls)} calls (id#attempt) ending {calls[-12:]}\n{output}".rstrip()

    def expect(self, condition: Callable[[], object], guarantee: str, seen: str) -> None:
        self._rig.wait(condition, guarantee, lambda: seen, extra=_START_UP + self._rig.hooks.lease)

    def terminate(self) -> None:
        self._told_to_stop = True
        self._process.terminate()

    def expect_exit(self) -> None:
        self.expect(lambda: self.exit_code is not None, "a worker stops on SIGTERM", "it still runs")

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # The group has whatever the process forked.
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _pickled(plan: Plan) -> bytes:
    try:
        data = pickle.dumps(plan)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        pytest.fail(
            f"This case runs a worker in a child process, which can't be handed the adapter, its settings or its "
            f"options ({error}). Define them at the top level of a module, not in a function or as a lambda.",
            pytrace=False,
        )
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    return pickle.dumps((files, data))
