"""The dead letter of a real Kafka Connect worker."""

import subprocess
from pathlib import Path

import pytest

import testbed
from redeliver import RedeliveryPolicy
from testbed._kafka import peer
from tests.waiting import until

pytestmark = [pytest.mark.broker("kafka"), pytest.mark.everywhere]


def test_a_record_that_connect_cannot_convert_is_listed_with_its_error(broker, native, topic, tmp_path):
    native.create(topic, 3)
    native.create(f"{topic}-errors")
    native.write(topic, *({"value": body, "partition": 2, "headers": {"tenant": "a"}} for body in (b"{}", b"{")))
    worker = {
        "bootstrap.servers": native.settings["bootstrap.servers"],
        "listeners": f"http://127.0.0.1:{testbed.free_port()}",
        "offset.storage.file.filename": tmp_path / "offsets",
        "key.converter": "org.apache.kafka.connect.storage.StringConverter",
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter.schemas.enable": "false",
    }
    sink = {
        "name": topic,
        "connector.class": "ConnectPeer",
        "topics": topic,
        "errors.tolerance": "all",
        "errors.deadletterqueue.topic.name": f"{topic}-errors",
        "errors.deadletterqueue.context.headers.enable": "true",
    }
    files = {tmp_path / "worker.properties": worker, tmp_path / "sink.properties": sink}
    for file, settings in files.items():
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    libraries = (f"org.apache.kafka:connect-{name}:4.4.0" for name in ("api", "runtime", "json"))
    command = [
        *peer(Path(__file__).parent / "java/ConnectPeer.java", *libraries, "org.apache.kafka:kafka-clients:4.4.0"),
        *files,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE):
        until(lambda: native.stored(f"{topic}-errors"), 180, pause=0.5)

    (letter,) = broker.dead_letters(topic, policy=RedeliveryPolicy(dead_letter="{source}-errors"))
    assert (letter.message.source, letter.message.body, dict(letter.message.headers)) == (topic, b"{", {"tenant": "a"})
    assert (letter.message.properties["partition"], letter.message.properties["offset"]) == (2, 1)
    assert letter.error_type == "org.apache.kafka.connect.errors.DataException"
    assert "serialization error" in letter.error_message and "JsonConverter" in letter.call_site
