"""Why the adapter has a socket and a reader of its own: each test shows stomp.py's failing where ours does not."""

import contextlib
import logging
import queue
import threading
import types
from importlib.metadata import version

import pytest
import stomp

import redeliver
import testbed
from redeliver import PublishUnknown

pytestmark = pytest.mark.broker("activemq")


@contextlib.contextmanager
def stomp_py(port, *login, **settings):
    connection = stomp.Connection12([("127.0.0.1", port)], auto_decode=False, **settings)
    connection.connect(*login, wait=True)
    try:
        yield connection
    finally:
        connection.transport.disconnect_socket()


def test_its_reader_loses_the_body_after_a_nul_in_a_header(server, name, foreign, broker, fail_all):
    body = b"order"
    for destination in (f"{name}-theirs", name):
        foreign.send(destination, body, {"content-length": str(len(body)), "note": "x\0y"})
    bodies = queue.Queue()
    with stomp_py(server.ports["stomp"]) as connection:
        connection.set_listener("", types.SimpleNamespace(on_message=lambda frame: bodies.put(frame.body)))
        connection.subscribe(f"/queue/{name}-theirs", "1")
        assert bodies.get(timeout=60) != body
    assert fail_all(broker, name, 1)[0].body == body


@pytest.mark.skipif(version("stomp.py").startswith("8."), reason="stomp.py has this fault from 9.0 on")
def test_its_send_ignores_the_timeout_when_the_broker_stops_reading(broker_url, name):
    def send(connection):
        with contextlib.suppress(OSError):
            connection.send(f"/queue/{name}", bytes(64 * 2**20))

    with (
        testbed.Proxy(broker_url) as proxy,
        stomp_py(proxy.port, timeout=0.5) as connection,
        redeliver.connect(proxy.url, timeout=2, max_frame_size=2**27) as broker,
    ):
        proxy.black_hole()
        theirs = threading.Thread(target=send, args=(connection,), daemon=True)
        theirs.start()
        with pytest.raises(PublishUnknown, match="took no data"):
            broker.publish(name, bytes(64 * 2**20))
        assert theirs.is_alive()
        proxy.cut()


def test_its_transport_logs_the_password(server, caplog):
    with caplog.at_level(logging.DEBUG), caplog.at_level(logging.DEBUG, "stomp.py"):
        redeliver.connect(server.url, username="ann", password="our-secret").close()
        with stomp_py(server.ports["stomp"], "ann", "their-secret"):
            assert ("our-secret" in caplog.text, "their-secret" in caplog.text) == (False, True)
