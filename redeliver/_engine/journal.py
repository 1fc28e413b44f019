"""The crash journal, format 1: which messages were inside handlers when a process died.

Each worker holds a lock on a memory-mapped `*.running` file, with a slot for each message that can be running. The
kernel drops the lock when the process dies, and whoever next finds the file unlocked moves its slots into `*.suspect`
files: one file a message, one byte a crash (`a` if it ran alone, `c` in company).
"""

from __future__ import annotations

import contextlib
import logging
import mmap
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b
from pathlib import Path

from redeliver import _wire
from redeliver._engine.config import WorkerConfig
from redeliver._engine.job import Job
from redeliver.adapter import Header

try:
    import fcntl
except ImportError:  # Windows.
    fcntl = None  # type: ignore[assignment]

log = logging.getLogger("redeliver")

_SLOT_SIZE = 256
_SLOT = struct.Struct(f"{_SLOT_SIZE}p")
_COMPANY = b"\0company"
"""In the file's first slot while the process may run handlers that the file does not show. No id has a NUL."""

_SINCE = "since"
_FORGET_AFTER = 7 * 86400  # A suspect that another host handled is never cleared here.
_RETRY_AFTER = 60.0


def _mark(job: Job) -> bytes:
    """What a message is known by after a crash. An id made up on arrival would not be the same then."""
    if job.message.id_is_stable or Header.ID in job.delivery.headers:
        return job.message.id.encode("utf-8", "replace")
    return _digest(job.delivery.body).encode()


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=16).hexdigest()


def _suspect_name(mark: bytes) -> str:
    return _digest(mark[: _SLOT_SIZE - 1]) + ".suspect"


def _try_lock(descriptor: int) -> bool:
    if fcntl is None:
        raise OSError("this system has no flock")
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class Journal:
    """The pump owns it. Each lane writes its own slots, and the process writes the first.

    Trouble with the disk gives one warning and nothing more.
    """

    def __init__(self, config: WorkerConfig) -> None:
        self.suspects: set[str] = set()
        self.since: float | None = None
        """The wall time from which the directory has seen every crash of the workers that use it."""

        self._config = config
        self._lane_size = _SLOT_SIZE * config.settings.batch_size
        self._name = f"{os.getpid()}-{os.urandom(4).hex()}.running"
        self._slots: mmap.mmap | None = None
        self._descriptor: int | None = None
        self._directory = ""
        self._company = self._warned = False
        # Messages that die with the process leave nothing to quarantine, so only an explicit directory is written to.
        wanted = config.adapter.capabilities.durable or config.settings.state_dir is not None
        self._open_at = 0.0 if wanted else float("inf")

    def begin(self, lane: int, jobs: Sequence[Job]) -> None:
        if (slots := self._slots) is not None:
            offset = _SLOT_SIZE + lane * self._lane_size
            for job in jobs:
                _SLOT.pack_into(slots, offset, _mark(job))
                offset += _SLOT_SIZE

    def end(self, lane: int, count: int) -> None:
        """A crash from now on is not these messages'."""
        if (slots := self._slots) is not None:
            offset = _SLOT_SIZE + lane * self._lane_size
            while count:
                count -= 1
                slots[offset + count * _SLOT_SIZE] = 0

    def set_company(self, company: bool) -> None:
        self._company = company
        if (slots := self._slots) is not None:
            _SLOT.pack_into(slots, 0, _COMPANY if company else b"")

    def scan(self) -> None:
        """Pick up what dead processes left. It runs before each batch, since their messages come back at once."""
        if self._slots is not None:
            self._guard(self._scan)
        if self._slots is None and time.monotonic() >= self._open_at:
            self._open_at = time.monotonic() + _RETRY_AFTER
            self._guard(self._open)

    def crashes(self, job: Job) -> bytes:
        """One byte for each crash that this message was running in."""
        if self.suspects and (name := _suspect_name(_mark(job))) in self.suspects:
            with contextlib.suppress(OSError):
                return Path(self._directory, name).read_bytes()
        return b""

    def acquit(self, job: Job) -> None:
        if (name := _suspect_name(_mark(job))) in self.suspects:
            self.suspects.discard(name)
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._directory, name))

    def close(self) -> None:
        self._slots = None  # Unmapped when the last lane lets go of it.
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.unlink(os.path.join(self._directory, self._name))
            os.close(self._descriptor)
            self._descriptor = None

    def disown(self) -> None:
        """Let go of the file and leave it as it is. A forked child that kept it would hide the parent's death."""
        slots, self._slots, self._open_at = self._slots, None, float("inf")
        if slots is not None:
            slots.close()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _guard(self, action: Callable[[], None]) -> None:
        try:
            action()
        except (OSError, RuntimeError, ValueError) as error:
            self.close()
            self.since = None
            if not self._warned:
                self._warned = True
                log.warning(
                    "no crash journal for %s (%s), so a message that kills the process is caught only where the broker "
                    "counts deliveries; point state_dir or REDELIVER_STATE_DIR at a writable directory",
                    self._config.route.source,
                    error,
                )

    def _open(self) -> None:
        config = self._config
        root = config.settings.state_dir or os.environ.get("REDELIVER_STATE_DIR")
        root = root or Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "redeliver")
        address = config.url.partition("?")[0].rpartition("@")[2].rpartition("://")[2]
        route = repr((address, config.adapter.canonical_name(config.route.source), config.route.subscription))
        self._directory = os.path.join(os.path.abspath(root), "crashes1", _digest(route.encode()))
        os.makedirs(self._directory, exist_ok=True)
        size = _SLOT_SIZE + self._lane_size * config.settings.concurrency
        with self._exclusive():  # Or another process could take the file for dead before it is locked.
            path = os.path.join(self._directory, self._name)
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o644)
            _try_lock(self._descriptor)
            # Real zeros: a store into a sparse mapping on a full disk would be a SIGBUS.
            if os.write(self._descriptor, bytes(size)) != size:
                raise OSError("the disk is full")
            self._slots = mmap.mmap(self._descriptor, size)
            self.set_company(self._company)
            self.since = self._read_since()
        self._scan()
        for name in list(self.suspects):
            with contextlib.suppress(OSError):
                suspect = Path(self._directory, name)
                if time.time() - suspect.stat().st_mtime > _FORGET_AFTER:
                    suspect.unlink()
                    self.suspects.discard(name)

    def _read_since(self) -> float | None:
        file = Path(self._directory, _SINCE)
        if not file.exists():
            file.write_text(_wire.millis(self._config.clock.time()))
        return _wire.read_time(file.read_bytes())

    def _scan(self) -> None:
        names = os.listdir(self._directory)
        if self._name not in names:
            raise OSError(f"its file in {self._directory} is gone")
        if others := [name for name in names if name.endswith(".running") and name != self._name]:
            with self._exclusive():
                for name in others:
                    self._collect(Path(self._directory, name))
                names = os.listdir(self._directory)
        self.suspects = {name for name in names if name.endswith(".suspect")}

    def _collect(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
            if not _try_lock(file.fileno()):
                return
            data = file.read(2**24)
            path.unlink()  # First, so that a crash right here can't count the same one twice.
            marks = [mark for (mark,) in _SLOT.iter_unpack(data[: len(data) - len(data) % _SLOT_SIZE]) if mark]
            for mark in set(marks) - {_COMPANY}:
                with Path(self._directory, _suspect_name(mark)).open("ab") as record:
                    record.write(b"a" if len(marks) == 1 else b"c")

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        descriptor = os.open(self._directory, os.O_RDONLY)
        try:
            for _ in range(200):  # A frozen process may hold the lock, and must not freeze this one.
                if _try_lock(descriptor):
                    break
                time.sleep(0.0005)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A child that was forked meanwhile has the descriptor too.
            os.close(descriptor)
