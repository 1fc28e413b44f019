"""Why messages bypass py-amqp. If one of these fails, py-amqp has improved, and a part of the adapter may go."""

import struct

import amqp
import pytest

from tests.rabbitmq.test_messages import entry, sized

pytestmark = pytest.mark.broker("rabbitmq")


@pytest.mark.parametrize(
    ("flags", "fields"),
    [(0x2000, sized(entry(b"at", b"T" + struct.pack(">Q", 17 * 10**11)))), (0x0400, b"\x03\xff\xfe\xfd")],
    ids=["a timestamp in milliseconds", "a binary correlation id"],
)
def test_its_reader_fails_on_a_valid_message_and_gives_no_tag_to_settle_it_with(stranger, name, flags, fields):
    stranger.queue(name)
    stranger.publish_raw(name, b"odd", flags, fields)
    delivered = []
    stranger.channel.basic_consume(name, callback=delivered.append)
    with pytest.raises(ValueError, match=r"year|can't decode"):
        stranger.connection.drain_events(timeout=60)
    stranger.connection.collect()
    assert not delivered


def test_its_writer_turns_bytes_into_text(stranger, name):
    stranger.queue(name)
    stranger.publish_raw(name, b"x", 0x2000, sized(entry(b"raw", b"x" + sized(b"abc"))))
    original = stranger.take(name)
    stranger.channel.basic_publish(amqp.Message(original.body, **original.properties), "", name)
    assert (original.headers, stranger.take(name).headers) == ({"raw": b"abc"}, {"raw": "abc"})
