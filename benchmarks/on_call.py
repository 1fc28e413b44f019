"""The console and the `dlq` commands on a large pile of dead letters: `python -m benchmarks.on_call`."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import redeliver

_FIRST_PAGE = 2.0
_GROWTH = 1.5
"""The goals: seconds to the first page of letters, and the console's memory against a tenth of the letters."""

_TRACE = (
    "Traceback (most recent call last):\n" + '  File "/srv/shop/bank.py", line 41, in charge\n    post(order)\n' * 8
)


def fill(directory: Path, count: int) -> str:
    start, file = datetime.now(UTC) - timedelta(hours=8), directory / "letters.json"
    with file.open("w") as lines:
        for number in range(count):
            letter = {
                "id": f"order-{number}",
                "source": "orders",
                "body": json.dumps({"order": number, "note": "x" * 220}),
                "headers": {"shop": "de"},
                "reason": "exhausted",
                "error_type": f"Error{number % 7}",
                "error_message": f"order {number} failed",
                "call_site": "/srv/shop/bank.py:41 in charge",
                "traceback": _TRACE,
                "failed_at": (start + timedelta(hours=8) * (number / count)).isoformat(),
            }
            print(json.dumps(letter), file=lines)
    url = f"sqlite:///{directory / 'queue.db'}"
    with redeliver.connect(url) as broker:
        broker.dead_letters("orders").restore(file)
    return url


def start(url: str, *arguments: str, stdout: int = subprocess.DEVNULL) -> subprocess.Popen[str]:
    return subprocess.Popen([sys.executable, "-m", "redeliver", *arguments, "--broker", url], stdout=stdout, text=True)


def peak_memory(process: subprocess.Popen[str]) -> float:
    """Wait for the process, and return its most resident MiB."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{process.args!r} ended with status {process.returncode}")
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def browse(address: str, count: int) -> Iterator[tuple[str, float]]:
    root, _, token = address.strip().partition("/?token=")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def until(path: str, text: str) -> float:
        began, headers = time.monotonic(), {"authorization": f"Bearer {token}"}
        while text not in opener.open(urllib.request.Request(root + path, headers=headers)).read().decode():
            if time.monotonic() - began > 240:
                raise SystemExit(f"{path} never showed {text!r}")
            time.sleep(0.6)  # As the page's own script does.
            headers["x-poll"] = "1"
        return time.monotonic() - began

    yield "console: overview (s)", until("/", f"{count:,}")
    yield "console: first page of letters (s)", (first := until("/letters?source=orders", 'name="letter"'))
    yield "console: all letters read (s)", first + until("/letters?source=orders", f">{count:,} letters<")
    yield "console: causes, once read (s)", until("/source?source=orders", "7 causes")
    yield "console: a middle page (s)", until(f"/letters?source=orders&page={count // 100}", "Previous")
    yield "console: a search (s)", until(f"/letters?source=orders&q=order+{count - 1}+failed", ">1 letter<")


def measure(count: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        url = fill(Path(directory), count)
        with start(url, "console", "--http", "127.0.0.1:0", stdout=subprocess.PIPE) as console:
            try:
                assert console.stdout is not None
                figures = dict(browse(console.stdout.readline(), count))
            finally:
                console.terminate()
            figures["console: peak memory (MiB)"] = peak_memory(console)
        saved = str(Path(directory, "saved.json"))
        for command, *more in (
            ["summary"],
            ["list"],
            ["purge", "--yes", "--save", saved],
            ["import", saved],
            ["redrive"],
        ):
            began = time.monotonic()
            figures[f"dlq {command}: peak memory (MiB)"] = peak_memory(start(url, "dlq", command, "orders", *more))
            if command == "summary":
                figures["dlq summary: all letters read (s)"] = time.monotonic() - began
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_call", description=__doc__)
    parser.add_argument("--size", type=int, default=100_000, help="how many letters; it also runs with a tenth")
    size = parser.parse_args().size
    if size < 1000:
        parser.error("--size must be 1000 or more")
    small, large = measure(size // 10), measure(size)
    print(f"| On SQLite | {size // 10:,} letters | {size:,} letters |\n| --- | --- | --- |")
    for name in large:
        print(f"| {name} | {small[name]:.2f} | {large[name]:.2f} |")
    first, memory = large["console: first page of letters (s)"], "console: peak memory (MiB)"
    growth = large[memory] / small[memory]
    pace = large["console: all letters read (s)"] / large["dlq summary: all letters read (s)"]
    print(f"\nThe console's reading takes {pace:.1f}x the time of dlq summary.")
    print(f"First page: {first:.2f}s (goal {_FIRST_PAGE:g}s). Memory: {growth:.2f}x (goal {_GROWTH:g}x).")
    raise SystemExit(int(first > _FIRST_PAGE or growth > _GROWTH))


if __name__ == "__main__":
    main()
