"""URLs, names and frames. None of this needs a broker."""

import ssl
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from redeliver import ConfigurationError
from redeliver_activemq import ActiveMQOptions, _names
from redeliver_activemq._frames import NotStomp, Parser, escape, unescape
from redeliver_activemq._settings import Settings

_HEADERS = st.dictionaries(st.text("abc", min_size=1), st.text(), max_size=4)


def feed(stream, piece):
    parser = Parser()
    return [frame for at in range(0, len(stream), piece) for frame in parser.feed(stream[at : at + piece])]


@given(st.lists(st.tuples(_HEADERS, st.binary(), st.booleans()), max_size=4), st.integers(1, 60))
def test_frames_are_the_same_however_the_stream_is_cut(messages, piece):
    stream, expected = b"\n", []
    for headers, body, counted in messages:
        if counted:
            headers = {**headers, "content-length": str(len(body))}
        else:
            body = body.replace(b"\0\n", b"\0.")
        lines = "".join(f"{name}:{escape(value)}\n" for name, value in headers.items())
        stream += f"MESSAGE\n{lines}\n".encode() + body + b"\0\n\n"
        expected.append((headers, body))
    assert [({name: f.get(name) for name in f.raw}, f.body) for f in feed(stream, piece)] == expected


@given(st.lists(st.sampled_from([b"MESSAGE\n", b"\n", b"\0", b"content-length:", b"1", b"-", b"\xff", "²".encode()])))
def test_rubbish_gives_frames_or_one_known_error(pieces):
    try:
        frames = feed(b"".join(pieces), 3)
    except NotStomp:
        return
    assert all(frame.command == "MESSAGE" for frame in frames)


def test_another_protocol_is_noticed_at_its_first_bytes():
    with pytest.raises(NotStomp):
        Parser().feed(b"HTTP/1.1")


@given(st.text("\\cnr:\n\r"))
def test_escaping_is_undone(text):
    assert unescape(escape(text)) == text


def test_a_url_gives_hosts_credentials_and_settings():
    settings = Settings.parse("stomp://ann:p%3F@ss/w@one,two:7,[::1]:8/?heartbeat=2&timeout=3", {"timeout": 4})
    assert settings.hosts == (("one", 61613), ("two", 7), ("::1", 8))
    assert (settings.username, settings.password, settings.heartbeat, settings.timeout) == ("ann", "p?@ss/w", 2, 4)
    assert "ss/w" not in repr(settings)


@pytest.mark.parametrize(
    ("url", "keywords", "cause"),
    [
        ("stomp://", {}, "host or port"),
        ("stomp://host:99999", {}, "host or port"),
        ("stomp://host/orders", {}, "host or port"),
        ("stomp://ann:secret@one;stomp://bob:secret@two", {}, "same login"),
        ("stomp://host?max_frame_size=10", {}, "max_frame_size must be a whole number"),
        ("stomp://ann:sec%0Aret@host", {}, "password must be one line"),
        ("stomp://host?hartbeat=1", {}, "'hartbeat'.*heartbeat"),
        ("stomp://host?timeout=nan", {}, "timeout must be a number"),
        ("stomp://host", {"heartbeat": True}, "heartbeat must be a number"),
        ("stomp://host?scheduler=maybe", {}, "true or false"),
        ("stomp://host?ca_file=ca.pem", {}, r"stomp\+ssl://"),
        ("stomp+ssl://host?ca_file=missing.pem", {}, "ca_file does not name a file"),
        ("stomp+ssl://host", {"key_file": __file__}, "needs cert_file"),
        ("stomp+ssl://host?ca_file=ca.pem", {"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}, "replaces"),
    ],
)
def test_bad_settings_are_refused_without_showing_the_password(url, keywords, cause):
    with pytest.raises(ConfigurationError, match=cause) as raised:
        Settings.parse(url, keywords)
    assert "ret" not in str(raised.value)


@given(st.text("a1:@,[]/?&=%.-\0é", max_size=30))
def test_any_url_is_read_or_refused(rest):
    try:
        assert Settings.parse(f"stomp://{rest}").hosts
    except ConfigurationError as error:
        assert str(error)


@pytest.mark.parametrize("name", ["a,b", "orders.*", "orders.>", "#", "a?consumer.x=1", "a::b", "/temp-queue/a", " a"])
def test_a_name_that_means_other_destinations_is_refused(name):
    with pytest.raises(ConfigurationError, match="can't name one"):
        _names.parse(name)


def test_spellings_of_one_destination_agree():
    assert _names.canonical("/queue/orders") == _names.canonical("orders") != _names.canonical("/topic/orders")
    assert _names.canonical("VirtualTopic.a") == _names.canonical("/topic/VirtualTopic.a")
    assert _names.dead_letter_name("/queue/orders", None) == "DLQ.orders"
    assert _names.dead_letter_name("VirtualTopic.a", "audit") == "DLQ.Consumer.audit.VirtualTopic.a"


def test_an_unknown_mode_is_refused():
    with pytest.raises(ConfigurationError, match='"copy" or "broker"'):
        ActiveMQOptions(mode="nack")


def test_the_options_work_without_stomp_py_and_connecting_names_the_extra():
    program = """
import sys; sys.modules["stomp"] = None
import redeliver, redeliver_activemq
print(redeliver_activemq.ActiveMQOptions())
redeliver.connect("stomp://127.0.0.1:0")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "mode='copy'" in done.stdout
    assert "[activemq]" in done.stderr.splitlines()[-1]
