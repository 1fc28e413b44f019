"""The download cache, outside the checkout and shared by every process of the user."""

import fcntl
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ._errors import BrokerUnavailable


def root(*, unprivileged: bool = False) -> Path:
    """`unprivileged` is for a server that does not run as root, and so can't read root's own cache."""
    if unprivileged and os.geteuid() == 0:
        return Path("/var/cache/redeliver-testbed")
    if override := os.environ.get("REDELIVER_TESTBED_CACHE"):
        return Path(override).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "redeliver-testbed"


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Exclude other threads and processes. The kernel frees the lock of one that dies."""
    path = root() / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def entry(name: str, recipe: str, fill: Callable[[Path], None], *, unprivileged: bool = False) -> Path:
    """The directory that `fill` filled, once for each recipe.

    A marker written last commits the entry. Renaming a finished directory won't do: conda writes the prefix into
    the programs that it installs.
    """
    path = root(unprivileged=unprivileged) / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:10]}"
    marker = path / ".complete"
    if not marker.exists():
        with locked(path.name):
            if not marker.exists():
                print(f"testbed: preparing {name} in {path}", file=sys.stderr)
                shutil.rmtree(path, ignore_errors=True)
                path.mkdir(parents=True)
                fill(path)
                marker.touch()
    return path


def run(command: Sequence[str | Path], *, purpose: str, env: Mapping[str, str] | None = None) -> str:
    """Run a tool to its end and return its output, which is shown only if it fails."""
    try:
        done = subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise BrokerUnavailable(f"Could not {purpose}: {error}") from error
    if done.returncode:
        raise BrokerUnavailable(f"Could not {purpose}. {Path(command[0]).name} said:\n{done.stdout[-3000:]}")
    return done.stdout


def conda(package: str, version: str, *, otherwise: str, unprivileged: bool = False) -> Path:
    """The prefix in which conda-forge's build of a program is installed. `otherwise` is the cure without conda."""

    def install(path: Path) -> None:
        spec, prefix = f"{package}={version}", path / "env"
        # The user's own tool comes first, because it knows their mirrors.
        if tool := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
            command: list[str | Path] = [tool, "create", "-y", "-q", "-p", prefix]
            command += ["--override-channels", "-c", "conda-forge", spec]
        elif importlib.util.find_spec("rattler"):
            command = [sys.executable, "-P", Path(__file__).with_name("_rattler.py"), spec, prefix, root() / "rattler"]
        else:
            raise BrokerUnavailable(
                f"{package} is missing, and so is py-rattler, which would fetch it. "
                f"Run `pip install py-rattler`, or {otherwise}."
            )
        with locked("conda"):
            run(command, purpose=f"install {package} {version} from conda-forge")

    return entry(package, version, install, unprivileged=unprivileged) / "env"
