"""Stops and lost connections raise a broker's count of deliveries. They are no crashes."""

import threading

import pytest

import redeliver
from tests.core.helpers import until


@pytest.mark.parametrize(("max_crashes", "keeps_state"), [(1, True), (2, False)])
def test_a_message_that_stops_keep_giving_back_is_not_condemned(tmp_path, max_crashes, keeps_state):
    handled = []
    with redeliver.connect(f"sqlite:///{tmp_path}/broker.db") as broker:

        def start(number, handler):
            state_dir = tmp_path / ("state" if keeps_state else str(number))
            return broker.worker("q", handler, max_crashes=max_crashes, state_dir=state_dir)

        broker.publish("q", b"", id="healthy")
        for number in range(2 * max_crashes + 2):
            never = threading.Event()
            with start(number, lambda _, never=never: never.wait()) as worker:
                until(lambda: worker.health().running or worker.health().dead_lettered)
                worker.stop(timeout=0)
            never.set()
        assert list(broker.dead_letters("q")) == []
        with start("last", lambda message: handled.append((message.id, message.attempt))):
            until(lambda: handled)
    assert handled == [("healthy", 1)]
