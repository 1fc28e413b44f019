"""Mistakes that show without a broker."""

import socket
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu.transport import TRANSPORT_ALIASES

import redeliver
from redeliver import BrokerUnavailable, ConfigurationError
from redeliver_kombu.rabbitmq import RabbitMQOptions
from redeliver_kombu.rabbitmq._settings import read_settings

SUPPORTED = {"amqp", "amqps", "pyamqp", "librabbitmq", "sentinel", "kafka", "redis", "rediss", "sqs", "memory"}


@pytest.fixture
def port():
    """A port of our own, on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize("scheme", sorted({alias.lower() for alias in TRANSPORT_ALIASES} - SUPPORTED))
def test_kombus_other_transports_are_refused_by_name(scheme, port):
    with pytest.raises(ConfigurationError, match=rf"transport \({scheme}://\) is not supported: .+; use .+") as caught:
        redeliver.connect(f"{scheme}://user:hunter2@127.0.0.1:{port}")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("amqp://", ("localhost", 5672, "/", "guest", None)),
        ("pyamqp://a:b@rabbit//", ("rabbit", 5672, "/", "a", "b")),
        ("amqps://a:b%40@rabbit/%2F", ("rabbit", 5671, "/", "a", "b@")),
        ("amqp://a:b/?#@c@[::1]:7/shop?heartbeat=5", ("::1", 7, "shop", "a", "b/?#@c")),
    ],
)
def test_urls(url, expected):
    found = read_settings(url, {})
    (node,) = found.nodes
    assert (node.host, node.port, found.virtual_host, node.user, node.password) == expected


@given(st.text("ab1:/@?=&%[]#.\0é", max_size=30))
def test_any_url_is_read_or_refused(rest):
    try:
        assert 0 < read_settings("amqp://" + rest, {}).nodes[0].port < 65536
    except ConfigurationError as error:
        assert ";" in str(error) or "like" in str(error)


@pytest.mark.parametrize(
    ("scheme", "tail", "complaint"),
    [
        ("amqp", "?hartbeat=5", "setting 'hartbeat'.*heartbeat"),
        ("amqp", "?heartbeat=-1", "heartbeat must be"),
        ("amqp", "?confirm_timeout=nan", "confirm_timeout must be"),
        ("amqp", "?queue_type=stream", '"quorum" or "classic"'),
        ("amqp", "?cacertfile=ca.pem", "with amqps://"),
        ("amqps", "?cacertfile=missing.pem", "cacertfile does not name a file"),
        ("amqps", f"?keyfile={__file__}", "needs cert_file"),
        ("amqp", "?failover_strategy=random", "round-robin, shuffle"),
        ("amqp", "?transport_options=1", "as a keyword"),
        ("amqp", "?admin_url=rabbit:15672", "http://"),
        ("amqp", "99999", "port"),
    ],
)
def test_a_bad_setting_is_named(port, scheme, tail, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        redeliver.connect(f"{scheme}://user:hunter2@127.0.0.1:{port}{tail}")


def test_an_absent_broker_is_named_without_the_password(port):
    url = f"amqp://user:hunter2@127.0.0.1:{port}"
    with pytest.raises(BrokerUnavailable, match=f"127.0.0.1:{port}") as caught:
        redeliver.connect(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_silent_server_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(BrokerUnavailable, match="no answer in"):
        redeliver.connect(f"amqp://127.0.0.1:{silent.getsockname()[1]}?connect_timeout=0.2")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"transport_options": [1]}, "dictionaries"),
        ({"ssl": {"ca_certs": "missing.pem"}}, "ca_certs in ssl does not name a file"),
        ({"ssl": {"cert_reqs": 2}, "tls_verify": False}, "only one"),
    ],
)
def test_a_bad_keyword_is_named(port, settings, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        redeliver.connect(f"amqp://127.0.0.1:{port}", **settings)


def test_options_are_hashable_values():
    assert {RabbitMQOptions(binding_keys="a.*", queue_arguments={"x-max-length": 1})} == {
        RabbitMQOptions(binding_keys=["a.*"], queue_arguments=[("x-max-length", 1)])
    }


@pytest.mark.parametrize("given", [{"binding_keys": 3}, {"queue_arguments": {"durable": True}}, {"queue_arguments": 3}])
def test_bad_options_are_refused(given):
    with pytest.raises(ConfigurationError, match=next(iter(given))):
        RabbitMQOptions(**given)
