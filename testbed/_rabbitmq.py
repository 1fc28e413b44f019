"""RabbitMQ with the management plugin: one node, or a cluster of three."""

import base64
import json
import os
import secrets
import urllib.request
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from . import _cache
from ._cluster import Cluster, ClusterRecipe
from ._launch import HOST, Launch, Layout, address, free_port, free_ports, write
from ._server import Server
from ._tls import certificate

_LOOPBACK_ONLY = "-kernel inet_dist_use_interface {127,0,0,1}"
_NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"
# After a restart a delay queue may wake before its source, and by default tries it again only after 180 s.
_PROMPT_RETRIES = "-rabbit dead_letter_worker_publisher_confirm_timeout 10000"
_READY = "Server startup complete"


class RabbitMQ:
    def __init__(self, version: str) -> None:
        self._version = version

    def fetch(self) -> str:
        cure = "set REDELIVER_TEST_RABBITMQ_URL to a RabbitMQ that is running"
        return str(_cache.conda("rabbitmq-server", self._version, otherwise=cure))

    def configure(
        self, home: Path, *, password: str = "guest", conf: str = "", tls: bool = False, management: bool = True
    ) -> Launch:
        ports = free_ports("amqp", "distribution", "epmd", *(["http"] if management else []), tls=tls)
        lines = [f"default_pass = '{password}'"]
        if tls:
            made = certificate(home / "tls")
            lines += [
                f"listeners.ssl.1 = {HOST}:{ports['tls']}",
                f"ssl_options.cacertfile = {made.cert}",
                f"ssl_options.certfile = {made.cert}",
                f"ssl_options.keyfile = {made.key}",
                "ssl_options.verify = verify_peer",
                "ssl_options.fail_if_no_peer_cert = false",
            ]
        env = self.environment(home, "testbed", ports, ports["epmd"], [*lines, conf])
        # Left to itself, Erlang starts epmd as a daemon that nothing would stop.
        command = ["sh", "-c", "epmd & exec rabbitmq-server"]
        url = address("amqp", ports["amqp"], "guest", password) + "//"
        tls_url = address("amqps", ports["tls"], "guest", password) + "//" if tls else None
        return Launch(command, _READY, url, ports, tls_url, env)

    def environment(
        self, home: Path, node: str, ports: Mapping[str, int], epmd: int, conf: list[str]
    ) -> dict[str, str]:
        lines = [
            f"listeners.tcp.1 = {HOST}:{ports['amqp']}",
            f"distribution.listener.interface = {HOST}",
            "log.console = true",
            "log.file = false",
        ]
        plugins = ["rabbitmq_auth_mechanism_ssl"] if "tls" in ports else []
        if "http" in ports:
            plugins.append("rabbitmq_management")
            lines += [f"management.tcp.ip = {HOST}", f"management.tcp.port = {ports['http']}"]
            lines.append("collect_statistics_interval = 1000")
        return self.epmd_environment(epmd) | {
            "HOME": str(home),
            "RABBITMQ_NODENAME": f"{node}@localhost",
            "RABBITMQ_DIST_PORT": str(ports["distribution"]),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{_LOOPBACK_ONLY} {_NO_BUSY_WAIT} {_PROMPT_RETRIES}",
            "RABBITMQ_CTL_ERL_ARGS": _LOOPBACK_ONLY,
            "RABBITMQ_CONFIG_FILE": write(home / "rabbitmq.conf", "\n".join([*lines, *conf, ""])),
            "RABBITMQ_ENABLED_PLUGINS_FILE": write(home / "enabled_plugins", f"[{','.join(plugins)}].\n"),
            "RABBITMQ_MNESIA_BASE": str(home / "data"),
            "RABBITMQ_LOG_BASE": str(home),
            "RABBITMQ_PID_FILE": str(home / "rabbitmq.pid"),
        }

    def epmd_environment(self, port: int) -> dict[str, str]:
        path = f"{self.fetch()}/bin{os.pathsep}{os.environ['PATH']}"
        return {"PATH": path, "ERL_EPMD_ADDRESS": HOST, "ERL_EPMD_PORT": str(port)}


class ThreeNodes(ClusterRecipe):
    """The nodes find each other through one epmd, which outlives any of them."""

    start_together = True

    def __init__(self, node: RabbitMQ) -> None:
        self._node = node

    def fetch(self) -> str:
        return self._node.fetch()

    def configure(self, home: Path) -> Layout:
        epmd, cookie, names = free_port(), secrets.token_hex(16), ("a", "b", "c")
        conf = ["cluster_formation.peer_discovery_backend = classic_config"]
        conf += [f"cluster_formation.classic_config.nodes.{name} = {name}@localhost" for name in names]
        nodes = {}
        for name in names:
            (home / name).mkdir()
            Path(write(home / name / ".erlang.cookie", cookie)).chmod(0o600)
            ports = free_ports("amqp", "distribution", "http")
            env = self._node.environment(home / name, name, ports, epmd, conf)
            url = address("amqp", ports["amqp"], "guest", "guest") + "//"
            nodes[name] = Launch(["rabbitmq-server"], _READY, url, ports, None, env)
        command = ["sh", "-c", "epmd & until epmd -names; do sleep 0.1; done; wait"]
        helper = Launch(command, "up and running", "", {"epmd": epmd}, None, self._node.epmd_environment(epmd))
        return Layout(";".join(node.url for node in nodes.values()), nodes=nodes, helpers={"epmd": helper})

    def leader(self, cluster: Cluster, destination: str) -> Server | None:
        running = {f"{node.name}@localhost": node for node in cluster.nodes if node.running}
        queue = _ask(next(iter(running.values())), f"queues/%2F/{quote(destination, safe='')}")
        return running.get(queue.get("leader") or queue["node"])

    def healthy(self, cluster: Cluster) -> bool:
        for node in cluster.nodes:
            if sum(bool(each["running"]) for each in _ask(node, "nodes")) < len(cluster.nodes):
                return False
            _ask(node, "health/checks/node-is-quorum-critical")  # It fails if a queue can't do without this node.
        return True


def _ask(node: Server, path: str) -> Any:
    login = {"Authorization": f"Basic {base64.b64encode(b'guest:guest').decode()}"}
    request = urllib.request.Request(f"http://{HOST}:{node.ports['http']}/api/{path}", headers=login)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20) as reply:
        return json.load(reply)


SERVERS = {"rabbitmq": RabbitMQ("4")}
EXTRA_SERVERS = {"rabbitmq-3.13": RabbitMQ("3.13")}
CLUSTERS = {"rabbitmq-cluster": ThreeNodes(SERVERS["rabbitmq"])}
CHAOS_SETTINGS = {"heartbeat": 2, "confirm_timeout": 4}
