"""One RabbitMQ node with no plugins."""

import os
from pathlib import Path

from . import _cache
from ._launch import HOST, Launch, address, free_ports, write
from ._tls import certificate

_LOOPBACK_ONLY = "-kernel inet_dist_use_interface {127,0,0,1}"
_NO_BUSY_WAIT = "+sbwt none +sbwtdcpu none +sbwtdio none"
# After a restart a delay queue may wake before its source, and by default tries it again only after 180 s.
_PROMPT_RETRIES = "-rabbit dead_letter_worker_publisher_confirm_timeout 10000"


class RabbitMQ:
    def fetch(self) -> str:
        cure = "set REDELIVER_TEST_RABBITMQ_URL to a RabbitMQ 4 that is running"
        return str(_cache.conda("rabbitmq-server", "4", otherwise=cure))

    def configure(self, home: Path, *, password: str = "guest", conf: str = "", tls: bool = False) -> Launch:
        ports = free_ports("amqp", "distribution", "epmd", tls=tls)
        lines = [
            f"listeners.tcp.1 = {HOST}:{ports['amqp']}",
            f"distribution.listener.interface = {HOST}",
            f"default_pass = '{password}'",
            "log.console = true",
            "log.file = false",
        ]
        if tls:
            made = certificate(home / "tls")
            lines += [
                f"listeners.ssl.1 = {HOST}:{ports['tls']}",
                f"ssl_options.cacertfile = {made.cert}",
                f"ssl_options.certfile = {made.cert}",
                f"ssl_options.keyfile = {made.key}",
                "ssl_options.verify = verify_none",
            ]
        env = {
            "PATH": f"{self.fetch()}/bin{os.pathsep}{os.environ['PATH']}",
            "HOME": str(home),
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": str(ports["epmd"]),
            "RABBITMQ_NODENAME": "testbed@localhost",
            "RABBITMQ_DIST_PORT": str(ports["distribution"]),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": f"{_LOOPBACK_ONLY} {_NO_BUSY_WAIT} {_PROMPT_RETRIES}",
            "RABBITMQ_CTL_ERL_ARGS": _LOOPBACK_ONLY,
            "RABBITMQ_CONFIG_FILE": write(home / "rabbitmq.conf", "\n".join([*lines, conf, ""])),
            "RABBITMQ_ENABLED_PLUGINS_FILE": write(home / "enabled_plugins", "[].\n"),
            "RABBITMQ_MNESIA_BASE": str(home / "data"),
            "RABBITMQ_LOG_BASE": str(home),
            "RABBITMQ_PID_FILE": str(home / "rabbitmq.pid"),
        }
        # Left to itself, Erlang starts epmd as a daemon that nothing would stop.
        command = ["sh", "-c", "epmd & exec rabbitmq-server"]
        url = address("amqp", ports["amqp"], "guest", password) + "//"
        tls_url = address("amqps", ports["tls"], "guest", password) + "//" if tls else None
        return Launch(command, "Server startup complete", url, ports, tls_url, env)


SERVERS = {"rabbitmq": RabbitMQ()}
CHAOS_SETTINGS = {"heartbeat": 2, "confirm_timeout": 4}
