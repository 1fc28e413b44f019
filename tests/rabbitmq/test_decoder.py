"""Bodies that kombu wrote."""

import os
import pickle
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import kombu
import pytest
from kombu import compression, serialization

from redeliver import ConfigurationError, Listener, Message
from redeliver_kombu import Decoder
from tests.rabbitmq.support import TWICE, Recorder
from tests.waiting import until

ORDER = {"order": 42, "note": "café"}


def written(value, serializer=None, method=None):
    content_type, encoding, body = serialization.dumps(value, serializer)
    body, headers = body.encode(encoding) if isinstance(body, str) else body, {}
    if method:
        body, headers["compression"] = compression.compress(body, method)
    return Message(body, content_type=content_type, headers=headers, properties={"content_encoding": encoding})


@pytest.mark.parametrize("method", [None, *compression.encoders()])
@pytest.mark.parametrize(("serializer", "value"), [("json", ORDER), ("yaml", ORDER), (None, "café"), (None, b"\xff")])
def test_each_serializer_is_read_under_each_compression(serializer, value, method):
    assert Decoder().from_message(written(value, serializer, method)) == value


def test_kombus_json_keeps_its_types():
    value = [datetime(2030, 1, 2, tzinfo=UTC), Decimal("1.10"), uuid.uuid4(), b"\xff"]
    message = written(value, "json")
    assert Decoder().from_message(message) == Decoder()(message.body) == value


@pytest.mark.parametrize("content_type", ["application/x-python-serialize", "pickle", "application/json"])
def test_pickle_is_never_run(tmp_path, content_type):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises((ValueError, kombu.exceptions.DecodeError)):
        Decoder().from_message(Message(pickle.dumps(Trap()), content_type=content_type))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("accept", [["pickle"], ["json", "application/x-python-serialize"], ["jsno"], [3]])
def test_what_cant_be_accepted_is_refused(accept):
    with pytest.raises(ConfigurationError, match=r"use json|no serializer"):
        Decoder(accept)


def test_a_serializer_of_the_users_own_must_be_accepted():
    serialization.register("backwards", lambda data: data[::-1], lambda data: data[::-1], "x/backwards", "binary")
    try:
        message = written(b"abc", "backwards")
        with pytest.raises(ValueError, match="add it to the Decoder's accept"):
            Decoder().from_message(message)
        assert Decoder(["backwards"]).from_message(message) == b"abc"
    finally:
        serialization.unregister("backwards")


@pytest.mark.parametrize("method", ["zlib", "bzip2", "lzma"])
def test_a_body_that_grows_too_far_or_ends_early_is_refused(method):
    message = written(bytes(1001), None, method)
    assert Decoder(max_size=1001).from_message(message) == bytes(1001)
    with pytest.raises(ValueError, match="raise the Decoder's max_size"):
        Decoder(max_size=1000).from_message(message)
    with pytest.raises(ValueError, match="not exactly one stream"):
        Decoder().from_message(Message(message.body[:-2], headers=message.headers))


def test_an_unknown_compression_is_named():
    with pytest.raises(ValueError, match="compression 'rar'"):
        Decoder().from_message(Message(b"x", headers={"compression": "rar"}))


@pytest.mark.broker("rabbitmq")
def test_a_worker_reads_kombus_messages_on_each_attempt_and_dead_letters_a_pickle(broker, server, name):
    seen = Recorder(failures=1)
    listener = Listener(seen, decode=Decoder())
    with broker.worker(name, listener, policy=TWICE) as worker, kombu.Connection(server.url) as theirs:
        for serializer in ("pickle", "yaml"):
            theirs.Producer().publish(ORDER, routing_key=name, serializer=serializer, compression="gzip")
        until(lambda: worker.health().dead_lettered and worker.health().handled)
    assert [message.value for message in seen.messages] == [ORDER] * 2
    assert [letter.reason for letter in broker.dead_letters(name)] == ["undecodable"]
