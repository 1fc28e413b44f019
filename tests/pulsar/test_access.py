"""Tokens and TLS, on a broker of its own. The file's name sorts first, so that it runs before the shared one starts."""

import base64
import hmac
import json
import os
from contextlib import closing
from functools import partial

import pulsar
import pytest

import redeliver
import testbed
from redeliver import AuthenticationError, ConfigurationError
from tests.pulsar.support import QUICK, Admin, Handler, work

pytestmark = pytest.mark.broker("pulsar")

SECRET = b"a key for tests, of 32 bytes or more"


def token(role, secret=SECRET):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    signed = b".".join(encode(json.dumps(part).encode()) for part in ({"alg": "HS256"}, {"sub": role}))
    return (signed + b"." + encode(hmac.digest(secret, signed, "sha256"))).decode()


@pytest.fixture(scope="module")
def secured():
    conf = {
        "authenticationEnabled": True,
        "authorizationEnabled": True,
        "superUserRoles": "admin",
        "authenticationProviders": "org.apache.pulsar.broker.authentication.AuthenticationProviderToken",
        "tokenSecretKey": f"data:;base64,{base64.b64encode(SECRET).decode()}",
        "brokerClientAuthenticationPlugin": "org.apache.pulsar.client.impl.auth.AuthenticationToken",
        "brokerClientAuthenticationParameters": f"token:{token('admin')}",
    }
    with testbed.start("pulsar", conf=conf, tls=True) as server:
        yield server


def cycle(url, topic, **settings):
    with redeliver.connect(url, **settings) as broker:
        broker.publish(topic, b"order")
        work(broker, topic, Handler(), dead_lettered=1, policy=QUICK)
        assert [letter.attempts for letter in broker.dead_letters(topic)] == [3]


def test_tls_and_a_token_in_the_url(secured, topic):
    url = f"{secured.tls_url}?tls_trust_certs_file_path={secured.ca_file}&token={token('admin')}"
    cycle(url, topic, operation_timeout_seconds=30)


@pytest.mark.parametrize("way", ["token", "token_file", "authentication"])
def test_the_other_ways_to_give_a_token(secured, topic, tmp_path, way):
    (tmp_path / "token").write_text(token("admin") + "\n")
    ways = {
        "token": lambda: token("admin"),
        "token_file": tmp_path / "token",
        "authentication": pulsar.AuthenticationToken(token("admin")),
    }
    cycle(secured.url, topic, operation_timeout_seconds=30, **{way: ways[way]})


def test_a_dead_host_among_several(secured, topic):
    url = secured.url.replace("://", f"://127.0.0.1:{testbed.free_port()},")
    cycle(url, topic, token=token("admin"), operation_timeout_seconds=30)


def test_several_hosts_over_tls(secured, topic):
    url = secured.tls_url.replace("://", f"://127.0.0.1:{testbed.free_port()},")
    with redeliver.connect(url, token=token("admin"), ca_file=secured.ca_file, operation_timeout_seconds=30) as broker:
        assert broker.publish(topic, b"order")


def test_an_existing_client_is_used_and_left_open(secured, topic):
    silent = pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull)
    client = pulsar.Client(secured.url, pulsar.AuthenticationToken(token("admin")), logger=silent)
    cycle(secured.url, topic, client=client)
    assert client.create_producer(topic).send(b"still open")
    with pytest.raises(ConfigurationError, match="io_threads"):
        redeliver.connect(secured.url, client=client, io_threads=2)
    client.close()


@pytest.mark.parametrize(
    "wrong", [None, "garbage", token("admin", b"another key, also of 32 bytes or more")], ids=range(3)
)
def test_a_bad_token(secured, wrong):
    with pytest.raises(AuthenticationError, match="refused the credentials") as caught:
        redeliver.connect(secured.url, token=wrong)
    assert str(wrong) not in str(caught.value)


def test_the_client_alone_calls_a_bad_token_a_timeout(secured, topic):
    silent = pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull)
    client = pulsar.Client(secured.url, pulsar.AuthenticationToken("x"), operation_timeout_seconds=1, logger=silent)
    with closing(client), pytest.raises(pulsar.Timeout):
        client.create_producer(topic)


def test_the_admin_api_gets_the_token(secured, topic):
    connect = partial(redeliver.connect, secured.url, admin_url=Admin(secured).url, operation_timeout_seconds=30)
    with connect(token=token("admin")) as broker:
        broker.declare(topic)
        assert broker.stats(topic).dead == 0
    with connect(token=token("guest")) as broker:
        assert broker.dead_letters(topic).exists() is None
        with pytest.raises(AuthenticationError, match="admin API"):
            broker.stats(topic)


def test_a_bad_token_over_tls_or_in_an_object(secured):
    with pytest.raises(AuthenticationError, match="refused the credentials"):
        redeliver.connect(secured.tls_url, token="x" * 300, tls_trust_certs_file_path=secured.ca_file)
    with pytest.raises(AuthenticationError, match="refused the credentials"):
        redeliver.connect(secured.url, authentication=pulsar.AuthenticationToken("x"), operation_timeout_seconds=1)
    with pytest.raises(AuthenticationError, match=r"could not get the token.*KeyError"):
        redeliver.connect(secured.url, token=lambda: {}["token"])


def test_a_role_without_permissions(secured, topic):
    with redeliver.connect(secured.url, token=token("guest"), operation_timeout_seconds=30) as broker:
        with pytest.raises(AuthenticationError, match=f"{topic}.*lacks a permission"):
            broker.declare(topic)
        with pytest.raises(AuthenticationError, match="lacks a permission"):
            broker.publish(topic, b"order")


def test_a_certificate_that_is_not_trusted(secured):
    with pytest.raises(ConfigurationError, match=r"not trusted.*ca_file"):
        redeliver.connect(secured.tls_url, token=token("admin"), operation_timeout_seconds=1)
