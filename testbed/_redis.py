"""Redis and Valkey, which by default sync every write to disk before they answer."""

import json
from pathlib import Path

from . import _cache
from ._launch import HOST, Launch, address, free_ports, write
from ._tls import certificate


class Redis:
    def __init__(self, product: str = "redis", version: str = "8") -> None:
        self._product = product
        self._version = version

    def program(self, kind: str = "server") -> str:
        return f"{self.fetch()}/bin/{self._product}-{kind}"

    def fetch(self) -> str:
        cure = "set REDELIVER_TEST_REDIS_URL to a Redis that is running"
        return str(_cache.conda(f"{self._product}-server", self._version, otherwise=cure))

    def configure(
        self, home: Path, *, password: str | None = None, conf: str = "", durable: bool = True, tls: bool = False
    ) -> Launch:
        ports = free_ports("redis", tls=tls)
        lines = [f"bind {HOST}", f"port {ports['redis']}", 'save ""']
        if durable:
            lines += ["appendonly yes", "appendfsync always"]
        if password is not None:
            lines.append(f"requirepass {json.dumps(password, ensure_ascii=False)}")
        if tls:
            made = certificate(home / "tls")
            lines += [
                f"tls-port {ports['tls']}",
                f'tls-cert-file "{made.cert}"',
                f'tls-key-file "{made.key}"',
                "tls-auth-clients no",
            ]
        command = [self.program(), write(home / "redis.conf", "\n".join([*lines, conf, ""]))]
        url = address("redis", ports["redis"], "", password) + "/0"
        tls_url = address("rediss", ports["tls"], "", password) + "/0" if tls else None
        return Launch(command, "Ready to accept connections", url, ports, tls_url)


VALKEY = Redis("valkey", "9")

SERVERS = {"redis": Redis()}
EXTRA_SERVERS = {"redis-valkey": VALKEY, "redis-6": Redis(version="6")}
CHAOS_SETTINGS = {"lease": 4}
