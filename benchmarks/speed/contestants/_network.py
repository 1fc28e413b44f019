"""A network's delay between a contestant and its broker."""

from __future__ import annotations

import subprocess
import sys

ROUND_TRIP = 0.004
_PROXY = """
import sys, testbed
print(testbed.Proxy(sys.argv[1], round_trip=float(sys.argv[2])).url, flush=True)
sys.stdin.read()
"""
_proxies: list[subprocess.Popen[str]] = []


def distant(url: str) -> str:
    """The URL of a proxy. It has a process of its own, so as not to share the contestant's GIL, and ends with it."""
    command = [sys.executable, "-c", _PROXY, url, str(ROUND_TRIP)]
    _proxies.append(proxy := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
    assert proxy.stdout
    return proxy.stdout.readline().strip()
