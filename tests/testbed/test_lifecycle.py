import os
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import redis

import testbed
from testbed import _cache

ROOT = Path(testbed.__file__).parent.parent


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def on(name):
    rarely = [] if name in testbed.CI_NAMES else [pytest.mark.everywhere]
    return pytest.param(name, marks=[pytest.mark.broker(name), *rarely])


@pytest.mark.parametrize("name", [on(name) for name in testbed.NAMES])
def test_every_listener_is_on_loopback(name, server):
    sockets = [each for process in server.processes for each in process.net_connections()]
    listeners = {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}
    # A standby opens its ports only when it takes over.
    ports = {} if name in testbed.CLUSTER_NAMES else server.ports
    expected = {port for role, port in ports.items() if role != "proxy"}  # Kafka keeps one free for a test's proxy.
    assert listeners
    assert {address.port for address in listeners} >= expected
    assert {address.ip for address in listeners} <= {"127.0.0.1", "::1"}


@pytest.mark.broker("redis")
def test_data_and_settings_survive_a_kill():
    with testbed.start("redis", password='p@ss "word"', tls=True) as server:
        with redis.Redis.from_url(server.url) as client:
            client.set("key", "kept")
        server.kill()
        assert not listening(server.ports["redis"])
        server.restart()
        with redis.Redis.from_url(server.tls_url, ssl_ca_certs=server.ca_file) as client:
            assert client.get("key") == b"kept"
    assert not listening(server.ports["redis"])
    assert not server.home.exists()


@pytest.mark.broker("redis")
def test_a_broker_that_exits_shows_its_output():
    with pytest.raises(testbed.BrokerUnavailable, match=r"(?s)redis exited.*no-such-setting"):
        testbed.start("redis", conf="no-such-setting 1")


@pytest.mark.broker("redis")
def test_a_broker_ends_with_an_owner_that_is_killed():
    code = "import testbed; server = testbed.start('redis'); print(server.ports['redis'], flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        port = int(owner.stdout.readline())
        assert listening(port)
        owner.kill()
    deadline = time.monotonic() + 60
    while listening(port):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.broker("sqs")  # needs nothing from the cache, so an empty one will do
def test_the_commands_manage_a_broker_that_outlives_them(tmp_path):
    def command(*arguments):
        env = {**os.environ, "REDELIVER_TESTBED_CACHE": str(tmp_path)}
        line = [sys.executable, "-m", "testbed", *arguments]
        return subprocess.run(line, cwd=ROOT, env=env, capture_output=True, text=True)

    refused = command("kill", "sqs")
    assert refused.returncode == 1
    assert "testbed start sqs" in refused.stderr
    try:
        words = shlex.split(command("start", "sqs").stdout, comments=True)
        exports = dict(word.split("=") for word in words if word != "export")
        port = int(exports["REDELIVER_TEST_SQS_URL"].rpartition(":")[2])
        assert listening(port)
        assert "is down" in command("kill", "sqs").stdout
        assert not listening(port)
        assert "is running" in command("restart", "sqs").stdout
        assert listening(port)
    finally:
        command("stop", "sqs")
    assert not listening(port)


def test_a_download_happens_once_and_a_broken_one_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("REDELIVER_TESTBED_CACHE", str(tmp_path))
    fills = []

    def broken(path):
        (path / "half").touch()
        raise testbed.BrokerUnavailable("cut short")

    with pytest.raises(testbed.BrokerUnavailable):
        _cache.entry("thing", "1", broken)
    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(lambda _: _cache.entry("thing", "1", fills.append), range(8)))
    assert fills == [path]
    assert not (path / "half").exists()


@pytest.mark.everywhere  # downloads
@pytest.mark.broker("redis")
def test_a_broker_is_fetched_with_no_conda_tool(tmp_path, monkeypatch):
    monkeypatch.setenv("REDELIVER_TESTBED_CACHE", str(tmp_path))
    with monkeypatch.context() as bare:
        bare.setenv("PATH", str(tmp_path))
        testbed.fetch("redis")
    with testbed.start("redis") as server, redis.Redis.from_url(server.url) as client:
        assert client.ping()


def test_a_missing_tool_is_named_with_its_cure(tmp_path, monkeypatch):
    monkeypatch.setenv("REDELIVER_TESTBED_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(testbed.BrokerUnavailable, match=r"pip install py-rattler.*apt-get install maven"):
        testbed.fetch("activemq")
