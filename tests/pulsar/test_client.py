"""Why the adapter does not leave these to pulsar-client. When one of them fails, a piece of ours can go."""

import os
import socket
from contextlib import closing

import pulsar
import pytest

from tests.waiting import until

pytestmark = pytest.mark.broker("pulsar")

SILENT = pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull)


def test_a_rejected_send_is_never_answered_and_repeats_the_next(broker, client, admin, topic):
    broker.declare(topic)
    admin.topic("POST", topic, "maxMessageSize", 2000)
    until(lambda: admin.topic("GET", topic, "maxMessageSize") == 2000)
    producer, answers = client.create_producer(topic, send_timeout_millis=30_000), []
    for body in (bytes(5000), b"next"):
        producer.send_async(body, lambda result, _: answers.append(result))
    until(lambda: admin.subscription(topic)["msgBacklog"] > 3)
    assert answers == []


def test_a_frozen_host_fails_a_call_although_another_is_well(broker_url, topic):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        url = broker_url.replace("://", f"://127.0.0.1:{frozen.getsockname()[1]},")
        client = pulsar.Client(url, connection_timeout_ms=200, logger=SILENT)
        with closing(client), pytest.raises(pulsar.PulsarException):
            client.create_producer(topic)


def test_the_public_producer_refuses_a_binary_key(client, topic):
    with pytest.raises(ValueError, match="ordering_key"):
        client.create_producer(topic).send(b"order", ordering_key=b"\xff")
