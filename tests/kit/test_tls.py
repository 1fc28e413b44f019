import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import testbed
from redeliver import ConfigurationError
from redeliver.adapter import TLS, Address


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    return testbed.certificate(tmp_path_factory.mktemp("tls"), names="DNS:broker.test")


def read(enabled=True, takes_context=True, **keywords):
    address = Address("x://h", keywords, known=TLS.SETTINGS, example="x://host")
    return TLS.read(address, enabled=enabled, secure_scheme="xs", takes_context=takes_context)


def shakes_hands(pem, name, **keywords):
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(pem.cert, pem.key)
    near, far = socket.socketpair()

    def serve():
        with suppress(OSError), server.wrap_socket(far, server_side=True) as end:
            end.recv(1)

    with ThreadPoolExecutor(1) as thread:
        thread.submit(serve)
        try:
            read(**keywords).context().wrap_socket(near, server_hostname=name).close()
        except ssl.SSLCertVerificationError:
            return False
    return True


def test_the_certificate_and_its_name_are_checked_unless_that_is_switched_off(pem):
    assert shakes_hands(pem, "broker.test", ca_file=pem.cert)
    assert not shakes_hands(pem, "broker.test", tls_check_hostname=False)
    assert not shakes_hands(pem, "other.test", ca_file=pem.cert)
    assert shakes_hands(pem, "other.test", ca_file=pem.cert, tls_check_hostname="false")
    assert shakes_hands(pem, "other.test", tls_verify=False)


@pytest.mark.parametrize(
    "names",
    [
        ("ca_file", "cert_file", "key_file"),
        ("cacertfile", "certfile", "keyfile"),
        ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"),
        ("tls_trust_certs_file_path", "tls_certificate_file_path", "tls_private_key_file_path"),
    ],
)
def test_every_clients_names_for_the_files(pem, names):
    tls = read(**dict(zip(names, (pem.cert, pem.cert, pem.key), strict=True)))
    assert tls == TLS(ca_file=str(pem.cert), cert_file=str(pem.cert), key_file=str(pem.key))
    assert tls.context().verify_mode == ssl.CERT_REQUIRED


def test_every_clients_names_for_the_checks():
    for keywords in (
        {"ssl_cert_reqs": "CERT_NONE"},
        {"ssl_cert_reqs": ssl.CERT_NONE},
        {"tls_allow_insecure_connection": 1},
    ):
        assert read(**keywords) == TLS(verify=False, check_hostname=False)
    for name in ("ssl_check_hostname", "tls_validate_hostname"):
        assert read(**{name: False}) == TLS(check_hostname=False)
    assert read(enabled=False, tls_validate_hostname=True) is None


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"enabled": False, "cacertfile": __file__}, "cacertfile has no effect without TLS.*xs://"),
        ({"ca_file": "-----BEGIN SECRET"}, "ca_file does not name a file"),
        ({"ca_file": __file__}, "ca_file can't be loaded"),
        ({"cert_file": __file__, "key_password": "SECRET"}, "cert_file or key_file can't be loaded"),
        ({"keyfile": __file__}, "keyfile needs cert_file"),
        ({"ca_file": __file__, "cacertfile": __file__}, "the same setting"),
        ({"ssl_context": "default"}, "ssl.SSLContext"),
        ({"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "tls_verify": False}, "replaces the other"),
        ({"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), "takes_context": False}, "give ca_file"),
        ({"ssl_cert_reqs": "maybe"}, "required"),
    ],
)
def test_a_mistake_is_named(keywords, complaint):
    with pytest.raises(ConfigurationError, match=complaint) as caught:
        read(**keywords).context()
    assert "SECRET" not in str(caught.value)
