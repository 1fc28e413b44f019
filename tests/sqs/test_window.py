"""A prefetch that changes. On SQS, giving a message back costs one of its receives."""

import json

import pytest

from tests.driving import numbered, put, take
from tests.waiting import until

pytestmark = pytest.mark.broker("sqs")


def limit_receives(raw, route, count):
    dead = raw.create_queue(QueueName=route.dead_letter)["QueueUrl"]
    arn = raw.get_queue_attributes(QueueUrl=dead, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    policy = json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": count})
    raw.create_queue(QueueName=route.source, Attributes={"RedrivePolicy": policy})


def with_a_buffer(consumer):
    """Take one message from a poll that asked for ten."""
    assert not consumer.receive(10, 0)
    held = take(consumer, 1)
    assert consumer.resize(1)
    return held


@pytest.mark.parametrize(("receives", "given_back"), [(10, 4), (1, 0)])
def test_what_a_poll_brought_beyond_the_window_goes_back_unless_sqs_might_move_it(
    adapter, consume, route, raw, receives, given_back
):
    limit_receives(raw, route, receives)
    put(adapter, route.source, numbered(5))
    assert adapter.capabilities_for(route).hands_back is bool(given_back)
    consumer = consume(route)
    held = with_a_buffer(consumer)
    consumer._ready_since -= 60
    consumer.keep_alive(held)
    assert adapter.stats(route).ready == given_back
    rest = take(consume(route) if given_back else consumer, 4)
    assert sorted(each.body for each in held + rest) == numbered(5)


def test_the_consumer_gives_a_message_back_only_once(adapter, consume, route, raw):
    raw.create_queue(QueueName=route.source)
    put(adapter, route.source, numbered(5))
    first, second = consume(route), consume(route)
    held = with_a_buffer(first)
    until(lambda: first.keep_alive(held) or adapter.stats(route).ready == 4)
    held = with_a_buffer(second)
    second._ready_since -= 60
    second.keep_alive(held)
    assert adapter.stats(route).ready == 0


def test_one_receive_ends_at_8_mib(adapter, consume, route, raw):
    url = raw.create_queue(QueueName=route.source)["QueueUrl"]
    for _ in range(10):
        raw.send_message(QueueUrl=url, MessageBody="!" * 2**20)
    consumer = consume(route)
    assert [len(consumer.receive(100, 60)) for _ in range(2)] == [8, 2]


def test_nothing_goes_back_from_a_window_that_never_shrank(adapter, consume, route, raw):
    """With max_crashes=1 it does not, however many messages wait in the worker."""
    raw.create_queue(QueueName=route.source)
    put(adapter, route.source, numbered(5))
    consumer = consume(route, 1)
    held = with_a_buffer(consumer)
    consumer._ready_since -= 60
    consumer.keep_alive(held)
    assert adapter.stats(route).ready == 0
    assert sorted(each.body for each in held + take(consumer, 4)) == numbered(5)
