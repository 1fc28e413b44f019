"""How a server or a cluster ends: by `stop`, with its `with` block, or with the process that started it."""

import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self


class Stoppable(ABC):
    """A subclass is exported by `testbed`, and can be made again from its directory alone."""

    home: Path
    _reaper: subprocess.Popen[bytes] | None = None

    @abstractmethod
    def kill(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.stop()

    def stop(self) -> None:
        """End it and delete its data."""
        self.kill()
        shutil.rmtree(self.home, ignore_errors=True)
        if self._reaper:
            self._reaper.kill()
            self._reaper.communicate()
            self._reaper = None

    def _end_with_this_process(self) -> None:
        # The reaper's input ends when this process does, even by `kill -9`, which no exit handler would see.
        stop = f"import pathlib, sys, testbed; testbed.{type(self).__name__}(pathlib.Path(sys.argv[1])).stop()"
        self._reaper = subprocess.Popen(
            ["sh", "-c", 'read -r _; exec "$@"', "sh", sys.executable, "-c", stop, self.home],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=Path(__file__).parent.parent,
            start_new_session=True,
        )
