"""A primary and a standby on one store."""

import pytest

import redeliver
from redeliver import RedeliveryPolicy

PAIRS = [pytest.param(name, marks=pytest.mark.broker(name)) for name in ("activemq-pair", "artemis-pair")]


@pytest.mark.everywhere
@pytest.mark.parametrize("product", PAIRS)
def test_a_worker_its_retries_and_its_letters_move_to_the_standby_and_back(product, server, name, wait_for):
    attempts = set()

    def fail(message):
        attempts.add((message.body, message.attempt))
        raise ValueError("no")

    policy = RedeliveryPolicy(delays=[3])
    with redeliver.connect(server.url) as broker, broker.worker(name, fail, policy=policy) as worker:
        for body in (b"over", b"back"):
            retried = worker.health().retried
            broker.publish(name, body)
            wait_for(lambda retried=retried: worker.health().retried > retried)
            primary = server.leader(name)
            primary.kill()
            assert server.leader(name) is not primary
            wait_for(lambda body=body: body in {letter.message.body for letter in broker.dead_letters(name)})
            assert (name, None) in broker.sources()
            server.recover()
    assert attempts == {(body, attempt) for body in (b"over", b"back") for attempt in (1, 2)}
