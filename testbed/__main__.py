"""Fetch, start, kill, restart and stop real brokers. They outlive the command."""

import argparse
import shlex
import sys

from . import CI_NAMES, NAMES, BrokerUnavailable, Cluster, Server, fetch, find, start, variable
from ._sqs import NO_METADATA

_NEED_A_NAME = ("start", "kill", "restart")


def _describe(server: Server | Cluster) -> None:
    """Print what `eval` can read."""
    for each in server.members if isinstance(server, Cluster) else [server]:
        ports = ", ".join(f"{name} {port}" for name, port in each.ports.items())
        print(f"# {each.name} is {'running' if each.running else 'down'} ({ports}); log: {each.log}")
    exports = {variable(server.name): server.url, **(NO_METADATA if server.name == "sqs" else {})}
    for key, value in exports.items():
        print(f"export {key}={shlex.quote(value)}", flush=True)


def _member(server: Server | Cluster, node: str) -> Server:
    members = {each.name: each for each in server.members} if isinstance(server, Cluster) else {}
    if node not in members:
        raise BrokerUnavailable(f"{server.name} has no node {node}. Its nodes: {', '.join(members) or 'none'}.")
    return members[node]


def _apply(action: str, name: str, *, node: str | None, full_jit: bool) -> None:
    server = find(name)
    if action == "fetch":
        fetch(name)
        print(f"# {name} is fetched")
    elif server is None and action == "start":
        _describe(start(name, detach=True, full_jit=full_jit))
    elif server is None and action in _NEED_A_NAME:
        raise BrokerUnavailable(f"{name} is not started. Run `python -m testbed start {name}`.")
    elif server is None:
        print(f"# {name} is not started")
    elif action == "stop":
        server.stop()
        print(f"# {name} is stopped and its data deleted")
    else:
        target = _member(server, node) if node else server
        if action == "kill":
            target.kill()
        elif action == "start" and isinstance(target, Cluster):
            target.recover()
        elif action == "restart" or (action == "start" and not target.running):
            target.restart()
        _describe(server)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m testbed", description=__doc__)
    parser.add_argument("action", choices=["fetch", "start", "kill", "restart", "stop", "status"])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--node", help="kill or restart only this node of a cluster")
    parser.add_argument("--full-jit", action="store_true", help="start a JVM for speed, not for a quick start")
    arguments = parser.parse_intermixed_args()
    if set(arguments.names) - set(NAMES) or (arguments.action in _NEED_A_NAME and not arguments.names):
        parser.error(f"name one or more of {', '.join(NAMES)}")
    if arguments.node and arguments.action not in ("kill", "restart"):
        parser.error("--node goes with kill or restart")
    status = 0
    for name in arguments.names or (CI_NAMES if arguments.action == "fetch" else NAMES):
        try:
            _apply(arguments.action, name, node=arguments.node, full_jit=arguments.full_jit)
        except BrokerUnavailable as error:
            print(f"testbed: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
