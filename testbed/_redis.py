"""Redis, which by default syncs every write to disk before it answers."""

import json
from pathlib import Path

from . import _cache
from ._launch import HOST, Launch, address, free_ports, write
from ._tls import certificate


class Redis:
    def fetch(self) -> str:
        cure = "set REDELIVER_TEST_REDIS_URL to a Redis that is running"
        return str(_cache.conda("redis-server", "8", otherwise=cure))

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
        command = [f"{self.fetch()}/bin/redis-server", write(home / "redis.conf", "\n".join([*lines, conf, ""]))]
        url = address("redis", ports["redis"], "", password) + "/0"
        tls_url = address("rediss", ports["tls"], "", password) + "/0" if tls else None
        return Launch(command, "Ready to accept connections", url, ports, tls_url)


SERVERS = {"redis": Redis()}
CHAOS_SETTINGS = {"lease": 4}
