"""Finds out which hosts of the URL are there."""

from __future__ import annotations

import socket
from contextlib import suppress

from redeliver import BrokerUnavailable
from redeliver.adapter import Host
from redeliver_pulsar._settings import Settings

FIRST_CONTACT = 5
_ONE_OF_SEVERAL = 2
# The two lengths of a frame, and BaseCommand{type: PING, ping: {}}. A broker answers it before any login.
_PING = bytes.fromhex("00000009 00000005 0812920100")


def knock(settings: Settings) -> list[Host]:
    """The hosts that are worth trying, with one that listens first.

    pulsar-client would take its whole timeout to report that every port is closed, and not say why. It passes over
    one closed port quickly, but fails whenever it is the turn of a host that is frozen or has vanished.
    """
    alone = len(settings.hosts) == 1
    patience = min(settings.timeout, FIRST_CONTACT if alone else _ONE_OF_SEVERAL)
    answering: list[Host] = []
    silent: list[Host] = []
    refusing, cause = [], ""
    for host in settings.hosts:
        try:
            with socket.create_connection((host.name, host.port), patience) as link:
                (answering if alone or _answers(link, host, settings) else silent).append(host)
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or str(error)
            if not isinstance(error, TimeoutError):
                refusing.append(host)
    if not (answering or silent):
        raise BrokerUnavailable(
            f"can't reach Pulsar at {settings.service_url} ({cause}); check the URL and that it runs"
        )
    return (answering or silent) + refusing


def _answers(link: socket.socket, host: Host, settings: Settings) -> bool:
    """A refusal is an answer too. The login finds its cause."""
    with suppress(OSError):
        try:
            if settings.tls:
                settings.tls.context().wrap_socket(link, server_hostname=host.name).close()
            else:
                link.sendall(_PING)
                link.recv(100)
        except TimeoutError:
            return False
    return True
