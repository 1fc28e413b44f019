"""The production checklist, as far as a program can test it."""

from __future__ import annotations

import contextlib
import math
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from redeliver.adapter import Finding, Route
from redeliver_sqlite._database import Database
from redeliver_sqlite._overview import unread_subscriptions

_MOUNTS = Path("/proc/self/mounts")
_NETWORK = re.compile(r"nfs\d*|cifs|smb\w*|9p|afs|ceph|lustre|(fuse\.)?(glusterfs|sshfs|s3fs|gcsfuse|rclone)")
_LITTLE_ROOM = 100 * 2**20


def findings(database: Database, route: Route) -> Iterator[Finding]:
    if kind := _file_system(database.path):
        cure = "move the file to a local disk"
        if _NETWORK.fullmatch(kind):
            yield Finding("file system", "failed", f"{kind} is a network file system, which can corrupt the file", cure)
        elif kind in ("tmpfs", "ramfs"):
            yield Finding("file system", "warning", f"{kind} is in memory, so a reboot loses every message", cure)
        else:
            yield Finding("file system", "ok", kind)
    if (free := database.space.free()) < math.inf:
        detail = f"{free / 2**20:,.0f} MiB"
        if free < _LITTLE_ROOM:
            yield Finding("free space", "warning", f"{detail}; a full disk refuses publishes", "free some space")
        else:
            yield Finding("free space", "ok", detail)
    if unread := unread_subscriptions(database, route):
        detail = f"no worker reads {', '.join(map(repr, unread))}, so the source's messages stay in the file"
        yield Finding("other subscriptions", "warning", detail, "start its worker, or remove the subscription")
    else:
        yield Finding("other subscriptions", "ok", "none has a backlog without a worker")
    detail = f"{sqlite3.sqlite_version}; writers are held off during each checkpoint, as SQLite before 3.51.3 needs"
    yield Finding("SQLite library", "ok", detail)


def _file_system(path: Path) -> str | None:
    kinds: dict[Path, str] = {}
    with contextlib.suppress(OSError, ValueError):
        for line in _MOUNTS.read_text(errors="replace").splitlines():
            _, point, kind, *_ = line.split(" ")
            kinds[Path(point.replace(r"\040", " "))] = kind
    return next((kinds[place] for place in (path, *path.parents) if place in kinds), None)
