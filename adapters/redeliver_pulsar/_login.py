"""Finds out, in `connect`, whether the broker lets us in, and if not, why.

pulsar-client throws the broker's refusal away and tries again, so a wrong token, a wrong port and a bad certificate
all end as the same timeout. The cause comes from a CONNECT frame of our own, with the same credentials and trust.
"""

from __future__ import annotations

import re
import socket
import ssl
import struct
from contextlib import ExitStack, suppress

import pulsar

from redeliver import AuthenticationError, BrokerUnavailable, ConfigurationError
from redeliver_pulsar import _binding
from redeliver_pulsar._client import Connection
from redeliver_pulsar._errors import translated
from redeliver_pulsar._hosts import FIRST_CONTACT, knock
from redeliver_pulsar._settings import Settings

# BaseCommand{type: ERROR, error: {request_id: any, error: AuthenticationError}}, after the frame's two lengths.
_REFUSAL = re.compile(rb".{8}\x08\x0e\x72[\x80-\xff]*[\x00-\x7f]\x08[\x80-\xff]*[\x00-\x7f]\x10\x03", re.DOTALL)


def check_login(settings: Settings) -> None:
    if settings.client is None and settings.credentials is not None:
        # Only the client's verdict on a certificate counts.
        with suppress(ssl.SSLCertVerificationError):
            _greet(settings, patience=0.5)
    patience = settings.timeout if settings.timeout_given else FIRST_CONTACT
    connection = Connection(
        settings, operation_timeout_seconds=patience, connection_timeout_ms=min(patience, 3600) * 1000
    )
    try:
        # Asking for a schema creates nothing. "Not found" and "not yours" are both answers.
        with translated(settings, "log in"), suppress(pulsar.TopicNotFound, pulsar.AuthorizationError):
            _binding.schema_info(connection.client, "persistent://public/default/redeliver", -1)
    except BrokerUnavailable:
        if settings.client is not None:
            raise
        raise _diagnose(settings) from None
    finally:
        connection.close()


def _diagnose(settings: Settings) -> Exception:
    try:
        _greet(settings, patience=2)
    except AuthenticationError as error:
        return error
    except ssl.SSLCertVerificationError as error:
        return ConfigurationError(
            f"the certificate of {settings.service_url} is not trusted ({error.verify_message}); "
            "set ca_file to its authority, and connect by a name that is on it"
        )
    return BrokerUnavailable(
        f"{settings.service_url} takes connections, but no Pulsar broker answered in time; "
        "check that this is its binary port, and that the scheme matches its use of TLS"
    )


def _greet(settings: Settings, *, patience: float) -> None:
    """Raise if the broker refuses the login or its certificate is bad. Any other trouble is no verdict."""
    try:
        # An authentication object keeps its data to itself. Without it we still learn that the broker wants a login.
        method, data = ("none", "") if settings.credentials is None else settings.credentials()
        login = _field(3, data.encode()) + b"\x20\x13" + _field(5, method.encode())  # with protocol version 19
    except Exception as error:
        raise AuthenticationError(f"could not get the token, as text ({type(error).__name__})") from None
    command = b"\x08\x02" + _field(2, _field(1, b"redeliver") + login)
    host = knock(settings)[0]
    try:
        with ExitStack() as stack:
            link = stack.enter_context(socket.create_connection((host.name, host.port), patience))
            if settings.tls:
                link = stack.enter_context(settings.tls.context().wrap_socket(link, server_hostname=host.name))
            link.sendall(struct.pack(">II", len(command) + 4, len(command)) + command)
            reply = link.recv(4096)
    except ssl.SSLCertVerificationError:
        raise
    except OSError:
        return
    if _REFUSAL.match(reply):
        raise AuthenticationError(
            f"Pulsar at {settings.service_url} refused the credentials; check token, token_file or authentication"
        )


def _field(number: int, value: bytes) -> bytes:
    """A length-delimited field of a protocol buffer."""
    head, size = bytearray([number << 3 | 2]), len(value)
    while size > 127:
        head.append(size & 127 | 128)
        size >>= 7
    return bytes([*head, size]) + value
