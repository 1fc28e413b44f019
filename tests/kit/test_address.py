from datetime import timedelta
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redeliver import ConfigurationError
from redeliver.adapter import Address, hide_password

KNOWN = ("username", "password", "session_token", "admin_url", "heartbeat", "size", "durable", "kind")


def read(url, **keywords):
    return Address(
        url,
        keywords,
        known=KNOWN,
        example="x://host:1",
        default_port=9,
        aliases={"pulse": "heartbeat"},
        passes=lambda name: "." in name,
    )


@pytest.mark.parametrize(
    ("url", "hosts", "path"),
    [
        ("x://", ["localhost:9"], ""),
        ("x://:7/0", ["localhost:7"], "0"),
        ("x://a:1,b/", ["a:1", "b:9"], ""),
        ("x://a;b", ["a:9", "b:9"], ""),
        ("x://a;x://b:2", ["a:9", "b:2"], ""),
        ("x://u:p@a//;x://u:p@b//?size=1", ["a:9", "b:9"], "/"),
        ("x://[::1]:5,[fe80::1%25eth0]", ["[::1]:5", "[fe80::1%eth0]:9"], ""),
        ("x:////data/a@b;x://c%20d.db?size=1", ["localhost:9"], "/data/a@b;x://c d.db"),
        ("x://a/one;x://b/two", None, None),
        ("x://a;y://b", None, None),
        ("x://a,,b", None, None),
        ("x://a..b", None, None),
        ("x://a:0", None, None),
        ("x://a:65536", None, None),
        ("x://a b", None, None),
        ("x://::1", None, None),
    ],
)
def test_hosts_and_path(url, hosts, path):
    if hosts is None:
        with pytest.raises(ConfigurationError):
            read(url)
    else:
        address = read(url)
        assert ([str(host) for host in address.hosts], address.path) == (hosts, path)


def test_each_url_of_a_list_has_its_own_login_or_the_first():
    hosts = read("x://u:p@a;x://v:q@b;x://c").hosts
    assert [(host.username, host.password) for host in hosts] == [("u", "p"), ("v", "q"), ("u", "p")]


@pytest.mark.parametrize("password", ["p@ss", "p/ss", "12/ss", "p?ss", "p?s=s", "p#s", "p@s/s?w#d", "a+b", "a;b,c:d"])
def test_an_unescaped_password(password):
    address = read(f"x://me@corp.example:{password}@host/0?size=1")
    assert (address.username, address.password) == ("me@corp.example", password)
    assert (address.hosts[0].name, address.path, address.number("size", 0)) == ("host", "0", 1)


def test_an_at_sign_in_a_setting_does_not_move_the_host():
    address = read("x://:pw@host?username=me@corp.example&admin_url=http://a:b@admin:80")
    assert (address.hosts[0].name, address.username, address.password) == ("host", "me@corp.example", "pw")
    assert address.text("admin_url") == "http://a:b@admin:80"


@pytest.mark.parametrize("url", ["x://:pw@host?usernme=me@corp.example", "x://u:pw@host:1/team@corp.example"])
def test_a_url_that_could_send_the_password_elsewhere_is_refused(url):
    with pytest.raises(ConfigurationError, match="%40"):
        read(url)


def test_settings():
    address = read("x://h?session_token=a+b%26c&pulse=250ms&size=3&durable=No&linger.ms=5", kind="FAST", size=None)
    assert address.text("session_token") == "a+b&c"
    assert (address.seconds("heartbeat", 1), address.number("size", 1), address.flag("durable", True)) == (
        0.25,
        3,
        False,
    )
    assert (address.choice("kind", "slow", "fast"), address.extra) == ("fast", {"linger.ms": "5"})
    assert read("x://h?pulse=1", heartbeat=timedelta(minutes=1)).seconds("heartbeat", 1) == 60
    assert read("x://h").seconds("heartbeat", None) is None


@pytest.mark.parametrize("value", ["", "soon", "nan", float("inf"), -1, 0, True, 10**5000, b"1", [1]], ids=type)
def test_a_bad_value_is_refused_under_the_name_that_was_written(value):
    address = read("x://h", pulse=value, size=value)
    with pytest.raises(ConfigurationError, match="pulse must be a number of seconds"):
        address.seconds("heartbeat", 1)
    with pytest.raises(ConfigurationError, match="size must be a whole number"):
        address.number("size", 1)


def test_an_unknown_setting_gets_a_hint():
    with pytest.raises(ConfigurationError, match="'hartbeat'; did you mean 'heartbeat'"):
        read("x://h?password=a&hartbeat=1")
    with pytest.raises(ConfigurationError, match="'zzz'; the settings are admin_url, "):
        read("x://h", zzz=1)


def test_scrub():
    address = read("x://u:hunter%202@h?sasl.password=abcdef1", session_token="e", username="u")
    assert address.scrub("u sent 'hunter 2', hunter%202, abcdef1 and e") == "u sent '***', ***, *** and ***"


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("amqp://u:p@a/v;amqp://v:q@b/v", "amqp://u:***@a/v;amqp://v:***@b/v"),
        ("redis://:pw@host?username=me@corp.example", "redis://:***@host?username=me@corp.example"),
        ("amqp://u:p@a?admin_url=http://v:q@b", "amqp://u:***@a?admin_url=***"),
        ("amqp://a?admin_url=http://b:15672", "amqp://a?admin_url=http://b:15672"),
        ("sqlite:////a@b.db?timeout=1", "sqlite://***@b.db?timeout=1"),
    ],
)
def test_what_is_shown_of_a_url(url, shown):
    assert hide_password(url) == shown


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*"@/?#&=:;,%+ 1a", "x://", ";x://", "?size=", "&a="]), max_size=6).map("".join),
    st.sampled_from(
        [
            "x://u:{0}@a;x://u:{0}@b",
            "x://u:{0}@h?username=me@corp",
            "x://u:{0}@a?username=me;x://u:{0}@b?username=me@corp",
            "x://h?session_token={0}",
            "x://h?%70assword={0}",
            "x://h?sasl.jaas.config={0}",
            "x://u:p@h?admin_url=http://u:{0}@h",
            "x://h?admin_url=http%3A%2F%2Fu%3A{0}%40h",
        ]
    ),
)
def test_a_secret_never_shows(noise, shape):
    secret = f"SECRET{noise}SECRET"
    assert "SECRET" not in repr(read(shape.format(quote(secret, safe=""))).hosts)
    for url in (shape.format(secret), shape.format(quote(secret, safe=""))):
        if ";x://" in noise and "@" in noise.partition(";x://")[0]:
            continue  # This is a well-formed list of URLs, whose first host is part of the secret.
        assert "SECRET" not in hide_password(url)
        try:
            read(url)
        except ConfigurationError as error:
            assert "SECRET" not in str(error)
