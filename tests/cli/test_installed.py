"""The demo as a newcomer gets it: installed outside the checkout, with no extras."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import testbed
from redeliver.adapter._registry import missing_client
from tests.cli.support import environment

ROOT = Path(__file__).parents[2]


def call(*arguments, cwd):
    env = {name: value for name, value in environment().items() if not name.startswith(("GIT_DIR", "PYTHONPATH"))}
    return subprocess.run(arguments, cwd=cwd, env=env, capture_output=True, text=True, timeout=240)


def ok(*arguments, cwd):
    result = call(*arguments, cwd=cwd)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_and_a_missing_extra_gives_its_cure(origin, tmp_path):
    # A copy of the work tree, so that changes are tested before they are committed.
    clone = tmp_path / "clone"
    for folder in ("redeliver", "adapters", "contracts", "integrations"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, clone)

    if origin == "wheel":
        ok(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, clone, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
        for step in (("init",), ("add", "."), ("commit", "-m", "Copy the work tree")):
            ok(*git, *step, cwd=clone)
        requirement = f"git+{clone.as_uri()}"
    ok(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    ok(sys.executable, "-m", "pip", "--python", "venv/bin/python", "install", "--no-compile", requirement, cwd=tmp_path)
    shutil.rmtree(clone)

    command = tmp_path / "venv/bin/redeliver"
    url = "memory://" if origin == "wheel" else "sqlite:///queue.db"
    assert "the card has expired; dead-lettered" in ok(command, "demo", "--broker", url, cwd=tmp_path)
    assert "path/to/redeliver[console]" in call(command, "console", "--demo", cwd=tmp_path).stderr
    for file in ("templates/base.html", "static/console.js"):
        assert list(tmp_path.glob(f"venv/lib/*/site-packages/redeliver_console/{file}"))
    extras = {"pulsar": "pulsar", "stomp": "activemq", "amqp": "kombu", "redis": "redis", "sqs": "sqs"}
    for scheme, extra in extras.items() if origin == "wheel" else ():
        result = call(command, "demo", "--broker", f"{scheme}://127.0.0.1:{testbed.free_port()}", cwd=tmp_path)
        (line,) = result.stderr.splitlines()
        assert (result.returncode, f"path/to/redeliver[{extra}]" in line) == (1, True), line


def test_the_demos_script_installs_the_client_of_every_scheme(tmp_path):
    scripts = tmp_path / "scripts"
    scripts.mkdir()
    shutil.copy(ROOT / "scripts/demo", scripts)
    (scripts / "_venv.sh").write_text('ensure_installed() { printf %s "$1"; exit; }')
    schemes = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["redeliver.adapters"]
    for scheme in schemes.keys() - {"memory", "sqlite"}:
        extra = ok(scripts / "demo", f"--broker={scheme}://host", cwd=tmp_path)
        assert f"redeliver[{extra}]" in str(missing_client(scheme, ImportError())), scheme
