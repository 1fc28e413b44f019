"""Stops a broker when the process that started it ends."""

import subprocess
import sys
from pathlib import Path


class Reaper:
    """Its input ends when this process does, even by `kill -9`, which no exit handler would see."""

    def __init__(self, kind: str, home: Path) -> None:
        stop = f"import pathlib, sys, testbed; testbed.{kind}(pathlib.Path(sys.argv[1])).stop()"
        self._process = subprocess.Popen(
            ["sh", "-c", 'read -r _; exec "$@"', "sh", sys.executable, "-c", stop, home],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=Path(__file__).parent.parent,
            start_new_session=True,
        )

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()
