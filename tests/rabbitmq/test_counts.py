"""What can be counted and listed, with the management API and without it."""

import contextlib

import pytest

import redeliver
from redeliver import AuthenticationError, RedeliveryPolicy
from redeliver.adapter import Route, Stats
from redeliver_kombu.rabbitmq import RabbitMQAdapter
from tests.rabbitmq.support import ONCE, TWICE, admin_url
from tests.waiting import until

pytestmark = pytest.mark.broker("rabbitmq")


@pytest.fixture
def managed(server):
    with redeliver.connect(server.url, admin_url=admin_url(server)) as broker:
        yield broker


@pytest.mark.parametrize("length", [pytest.param(20, marks=pytest.mark.everywhere), 255])
def test_each_state_is_counted(broker, managed, stranger, name, length):
    name = name.ljust(length, "x")
    broker.publish_many(name, [b"x"] * 4)
    for delay in (3600, 7200):
        broker.publish(name, b"later", delay=delay)
    broker.publish(f"{name[:-1]}y", b"another source's", delay=3600)
    policy = RedeliveryPolicy(dead_letter=f"{name[:20]}-letters")
    broker.publish_many(policy.dead_letter, [b"x"] * 5)
    assert stranger.channel.basic_get(name)
    assert broker.stats(name, policy=policy) == Stats(ready=3, in_flight=None, waiting=None, dead=5)
    counts = managed.stats(name, policy=policy)
    assert (counts.ready, counts.waiting, counts.dead) == (3, 2, 5)
    if length == 20:  # The broker's statistics take seconds to catch up.
        until(lambda: managed.stats(name, policy=policy).in_flight == 1, pause=0.2)


@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
def test_letters_that_a_reader_holds_are_not_counted_as_none(server, name, queue_type):
    with redeliver.connect(server.url, queue_type=queue_type) as broker:
        broker.publish_many(f"{name}.dead", [b"x"] * 3)
        with contextlib.closing(iter(broker.dead_letters(name))) as letters:
            next(letters)
            assert broker.stats(name).dead is None
        until(lambda: broker.stats(name).dead == 3)


def test_sources_are_listed_without_redelivers_own_queues(broker, managed, stranger, name):
    broker.declare(f"{name}-queue", policy=TWICE)
    broker.declare(f"{name}-long".ljust(255, "x"), policy=TWICE)
    broker.declare(f"{name}-own.dead", policy=RedeliveryPolicy(max_attempts=1))
    broker.declare(f"{name}-topic", subscription="a.b", policy=RedeliveryPolicy(dead_letter=f"{name}-letters"))
    broker.publish(f"{name}-topic", b"x", delay=3600)
    stranger.exchange(f"{name}-exchange", "fanout")
    broker.declare(f"{name}-exchange", policy=ONCE)
    assert broker._adapter.sources() is None
    assert {pair for pair in managed.sources() if pair[0].startswith(name)} == {
        (f"{name}-queue", None),
        (f"{name}-long".ljust(255, "x"), None),
        (f"{name}-own.dead", None),
        (f"{name}-topic", "a.b"),
        (f"{name}-exchange", None),
    }


def test_questions_about_an_unknown_source_make_nothing(server, stranger, name):
    route = Route(source=name, dead_letter=f"{name}.dead")
    with contextlib.closing(RabbitMQAdapter(server.url, admin_url=admin_url(server))) as adapter:
        assert adapter.stats(route) == Stats(ready=0, in_flight=0, waiting=0, dead=0)
        assert "does not exist" in adapter.check(route)[-1].detail
        assert not adapter.exists(route)
        stranger.queue(f"{name}.dead")
        assert adapter.exists(route)


def test_a_refused_admin_login_leaves_what_amqp_can_count(server, name, caplog):
    wrong = admin_url(server).replace("://", "://guest:hunter2@")
    with redeliver.connect(server.url, admin_url=wrong) as broker:
        broker.publish(name, b"x")
        assert broker.stats(name) == Stats(ready=1, dead=0)
        with pytest.raises(AuthenticationError):
            broker.sources()
    assert "refused the login" in caplog.text
    assert "hunter2" not in caplog.text
