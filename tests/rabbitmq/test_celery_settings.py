"""URLs and settings as Celery projects write them."""

import contextlib
import socket

import pytest

import redeliver
import testbed
from redeliver import AuthenticationError, BrokerUnavailable, ConfigurationError
from tests.rabbitmq.support import TWICE, Recorder, manage
from tests.waiting import until

pytestmark = pytest.mark.broker("rabbitmq")


@pytest.fixture
def down():
    """An address of our own, on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def up(server):
    return f"127.0.0.1:{server.ports['amqp']}"


@pytest.mark.parametrize(
    ("url", "settings"),
    [
        ("pyamqp://guest@{up}//", {}),
        ("amqp://guest:guest@{up}/?heartbeat=0&login_method=AMQPLAIN&ssl=0", {}),
        ("amqp://guest:guest@{up}//;amqp://guest:guest@{down}//", {}),
        ("amqp://guest:wrong@{down}//;amqp://guest:guest@{up}//", {}),
        ("amqp://{down};amqp://{up};amqp://{down}", {"failover_strategy": "shuffle"}),
        ("amqp://{down};{up}", {"failover_strategy": reversed}),
        ("amqp://{up}/other", {"userid": "guest", "password": lambda: "guest", "virtual_host": "/", "ssl": False}),
        ("amqp://{up}", {"transport_options": {"confirm_publish": True, "max_retries": 3, "visibility_timeout": 9}}),
        ("amqp://{up}", {"transport_options": {"frame_max": 8192, "socket_settings": {socket.TCP_KEEPCNT: 3}}}),
    ],
)
def test_a_message_is_retried_with(url, settings, up, down, name):
    seen, body = Recorder(failures=1), bytes(20_000)
    with redeliver.connect(url.format(up=up, down=down), **settings) as broker, broker.worker(name, seen, policy=TWICE):
        broker.publish(name, body)
        seen.wait(2)
    assert seen.bodies == [body] * 2


def test_transport_options_reach_the_broker(server, name):
    options = {"client_properties": {"connection_name": name}, "heartbeat": 7}

    def find():
        return [each for each in manage(server, "GET", "connections") if each.get("user_provided_name") == name]

    with redeliver.connect(server.url, transport_options=options):
        assert until(find, pause=0.2)[0]["timeout"] == 7


def test_an_option_that_py_amqp_cant_use_is_named(server):
    with pytest.raises(ConfigurationError, match="transport_options"):
        redeliver.connect(server.url, transport_options={"socket_settings": {"keepalive": "on"}})


def test_every_node_that_is_down_is_named(down):
    with pytest.raises(BrokerUnavailable) as caught:
        redeliver.connect(f"amqp://user:hunter2@{down};amqp://user:hunter2@{down.replace('127.0.0.1', 'localhost')}")
    assert down in str(caught.value)
    assert "localhost" in str(caught.value)
    assert "hunter2" not in str(caught.value)


def test_a_refused_login_is_not_hidden_by_a_node_that_is_down(up, down):
    with pytest.raises(AuthenticationError):
        redeliver.connect(f"amqp://guest:wrong@{down};amqp://guest:wrong@{up}")


def test_a_worker_and_a_publisher_move_when_their_address_fails(server, name):
    seen = Recorder()
    with (
        testbed.Proxy(server.url) as first,
        testbed.Proxy(server.url) as second,
        redeliver.connect(f"{first.url};{second.url}") as broker,
        broker.worker(name, seen, policy=TWICE),
    ):
        for body, failing, healthy in [(b"1", first, second), (b"2", second, first)]:
            healthy.heal()
            failing.cut()

            def publish(body=body):
                with contextlib.suppress(redeliver.PublishError):
                    return broker.publish(name, body)

            until(publish)
            until(lambda body=body: body in seen.bodies)
            assert healthy.connections


def test_a_node_that_went_silent_is_tried_last(server, name):
    with (
        testbed.Proxy(server.url) as first,
        testbed.Proxy(server.url) as second,
        redeliver.connect(f"{first.url};{second.url}", confirm_timeout=2) as broker,
    ):
        broker.publish(name, b"x")
        first.black_hole()
        with pytest.raises(redeliver.PublishUnknown):
            broker.publish(name, b"x")
        first.heal()
        broker.publish(name, b"x")
        assert second.accepted
