"""Mistakes that need no broker to find."""

import socket
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

import redeliver
import testbed
from redeliver import BrokerUnavailable, ConfigurationError
from redeliver_pulsar import PulsarOptions
from redeliver_pulsar._settings import read_settings


def failure(kind, match, url, **settings):
    with pytest.raises(kind, match=match) as caught:
        redeliver.connect(url, **settings)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


def test_a_closed_port():
    port = testbed.free_port()
    failure(BrokerUnavailable, f"127.0.0.1:{port} .*refused", f"pulsar://127.0.0.1:{port}?token=hunter2")


def test_a_port_that_says_nothing():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"pulsar://user:hunter2@127.0.0.1:{listener.getsockname()[1]}"
        failure(BrokerUnavailable, "binary port", url, operation_timeout_seconds=1)


@pytest.mark.parametrize(
    ("url", "settings", "cause"),
    [
        ("pulsar://", {}, "write it like"),
        ("pulsar://{}/orders", {}, "looks like"),
        ("pulsar://hunter2@{}", {}, "looks like"),
        ("pulsar://{}?tokn=hunter2", {}, "did you mean 'token'"),
        ("pulsar://{}?io_threads=hunter2", {}, "io_threads must be a whole number"),
        ("pulsar+ssl://{}?tls_validate_hostname=hunter2", {}, "true or false"),
        ("pulsar://{}?authentication=hunter2", {}, "as a keyword"),
        ("pulsar://user:hunter2@{}", {"token": "hunter2"}, "only one of"),
        ("pulsar://{}", {"token": b"hunter2"}, "token must be text"),
        ("pulsar://{}", {"token_file": "hunter2"}, "token_file can't be read"),
        ("pulsar://{}", {"client": object()}, "must be a pulsar.Client"),
        ("pulsar://{}", {"tls_trust_certs_file_path": __file__}, r"pulsar\+ssl"),
        ("pulsar+ssl://{}", {"tls_trust_certs_file_path": "missing.pem"}, "does not name a file"),
    ],
)
def test_a_wrong_url_or_setting(url, settings, cause):
    failure(ConfigurationError, cause, url.format(f"127.0.0.1:{testbed.free_port()}"), **settings)


def test_default_ports():
    assert read_settings("pulsar://a,[::1]:7/", {}).service_url == "pulsar://a:6650,[::1]:7"
    assert read_settings("pulsar+ssl://a", {}).service_url == "pulsar+ssl://a:6651"


@given(st.lists(st.sampled_from([*"@:?&=,/[]%#\0é a1", "token", "io_threads", "9" * 30, "\ud800"])).map("".join))
def test_any_url_is_read_or_refused(rest):
    try:
        settings = read_settings(f"pulsar://{rest}", {})
    except ConfigurationError:
        return
    assert all(0 < host.port < 2**16 for host in settings.hosts)


def test_options():
    assert PulsarOptions(subscription_type="Key_Shared") == PulsarOptions(subscription_type="key_shared")
    for field, value in [
        ("subscription_type", "fanout"),
        ("retry_topic", ""),
        ("retry_producer", {}),
        ("schema", "avro"),
    ]:
        with pytest.raises(ConfigurationError, match=field):
            PulsarOptions(**{field: value})
