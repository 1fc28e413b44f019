"""The shape of a cluster, on nodes that only listen."""

import os
import socket
import sys

import pytest

import testbed
from testbed import _catalog
from testbed._cluster import ClusterRecipe
from testbed._launch import HOST, Launch, Layout, free_ports

LISTEN = """import signal, socket, sys
listener = socket.create_server((sys.argv[1], int(sys.argv[2])))
print("up")
signal.pause()"""


class Listeners(ClusterRecipe):
    start_together = True

    def __init__(self):
        self.formed = 0

    def fetch(self):
        return sys.executable

    def configure(self, home):
        def member():
            ports = free_ports("main")
            return Launch([sys.executable, "-uc", LISTEN, HOST, str(ports["main"])], ["standing by", "up"], "", ports)

        return Layout("toy://a,b", {"a": member(), "b": member()}, {"keeper": member()})

    def form(self, cluster):
        self.formed += 1

    def healthy(self, cluster):
        return cluster.running

    def leader(self, cluster, destination):
        return next(node for node in cluster.nodes if node.running)


@pytest.fixture
def recipe(monkeypatch, tmp_path):
    monkeypatch.setenv("REDELIVER_TESTBED_CACHE", str(tmp_path))
    recipe = Listeners()
    monkeypatch.setitem(_catalog.entries(), "toy", _catalog.Entry(recipe, "CLUSTERS", None))
    return recipe


def test_a_cluster_loses_a_node_and_recovers_without_touching_the_others(recipe):
    with testbed.start("toy") as cluster:
        first, second = cluster.nodes
        with socket.create_connection((HOST, second.ports["main"])):
            assert cluster.node_of(os.getpid()) is second
        survivor = second.processes
        cluster.leader("orders").kill()
        assert (cluster.running, cluster.leader("orders")) == (False, second)
        cluster.recover()
        assert (first.running, second.processes, recipe.formed) == (True, survivor, 1)
        processes = cluster.processes
    assert len(processes) == 3
    assert not any(process.is_running() for process in processes)
    assert not cluster.home.exists()


def test_a_detached_cluster_is_found_by_name(recipe):
    with testbed.start("toy", detach=True) as cluster:
        found = testbed.find("toy")
        assert (found.url, found.ports, found.running) == ("toy://a,b", cluster.ports, True)
    assert testbed.find("toy") is None
