"""What a recipe hands to the code that runs processes."""

import random
import socket
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

HOST = "127.0.0.1"

_random = random.SystemRandom()  # tests seed the module's own
_given: set[int] = set()


@dataclass(frozen=True)
class Launch:
    """How to run one configured broker. Plain data, so that another process can restart it."""

    command: list[str]
    ready: str | list[str]  # what it prints once it serves clients, or any one of these
    url: str
    ports: dict[str, int]
    tls_url: str | None = None
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """How to run one configured cluster. A member's key is its name, and its directory in the cluster's."""

    url: str  # with every host
    nodes: dict[str, Launch]
    helpers: dict[str, Launch] = field(default_factory=dict)  # such as ZooKeeper; they start first, in order


def free_port() -> int:
    """A free loopback port below the ephemeral range, where no outgoing connection takes it during a restart."""
    while True:
        port = _random.randrange(10_000, 32_000)
        if port in _given:
            continue
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        _given.add(port)
        return port


def free_ports(*names: str, tls: bool = False) -> dict[str, int]:
    return {name: free_port() for name in ((*names, "tls") if tls else names)}


def address(scheme: str, port: int, user: str = "", password: str | None = None) -> str:
    login = "" if password is None else f"{quote(user, safe='')}:{quote(password, safe='')}@"
    return f"{scheme}://{login}{HOST}:{port}"


def write(path: Path, text: str) -> str:
    path.write_text(text, "utf-8")
    return str(path)
