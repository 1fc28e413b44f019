"""Runs a small suite under a copy of the project's conftest.py."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent
SUITE = """
import pytest

@pytest.mark.everywhere
def test_rarely(): pass

@pytest.mark.broker("redis")
def test_url(broker_url): print("got", broker_url)

@pytest.mark.broker("redis")
def test_restart(restart_broker): pass
"""
INTERRUPTS_ITSELF = """
import subprocess

def test_child():
    assert subprocess.run(["/bin/sh", "-c", "kill -INT $$"]).returncode == -2
"""


@pytest.fixture
def run(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_suite.py").write_text(SUITE)
    (tmp_path / "micromamba").write_text("#!/bin/sh\necho the network is down; exit 1")
    (tmp_path / "micromamba").chmod(0o755)

    def run(*arguments, shell=(), **env):
        # With an empty cache and that micromamba, no broker can be fetched.
        bare = {"PATH": str(tmp_path), "REDELIVER_TESTBED_CACHE": str(tmp_path), "PYTHONPATH": str(ROOT)}
        command = [*shell, sys.executable, "-m", "pytest", "-qsra", *arguments]
        env = {"HOME": os.environ.get("HOME", ""), **bare, **env}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stdout

    return run


def test_a_missing_broker_skips_with_the_cure(run):
    output = run()
    assert "2 skipped, 1 deselected" in output
    assert "the network is down" in output
    assert "set REDELIVER_TEST_REDIS_URL" in output


def test_a_missing_broker_fails_in_ci(run):
    assert "1 passed, 2 errors" in run("--everywhere", CI="true")


def test_a_quick_run_leaves_out_servers_and_slow_tests(run, tmp_path):
    (tmp_path / "test_more.py").write_text("import pytest\ndef test_a(): pass\n@pytest.mark.slow\ndef test_b(): pass")
    assert "1 passed, 4 deselected" in run("--quick", CI="true")


def test_processes_can_be_interrupted_in_a_run_that_a_shell_put_in_the_background(run, tmp_path):
    (tmp_path / "test_child.py").write_text(INTERRUPTS_ITSELF)
    assert "1 passed" in run("test_child.py", shell=["/bin/sh", "-c", '"$@" & wait', "sh"])


def test_somebody_elses_broker_is_used_but_never_restarted(run):
    output = run(REDELIVER_TEST_REDIS_URL="redis://127.0.0.1:1/0")
    assert "got redis://127.0.0.1:1/0" in output
    assert "1 passed, 1 skipped" in output
    assert "unset REDELIVER_TEST_REDIS_URL" in output
