import pytest

import testbed
from benchmarks.chaos import faults

FAULTS = {"worker kills": 3, "broker kills": 1, "cuts": 1, "lost replies": 1}


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.broker(name)) for name in ("pulsar", "activemq", "rabbitmq", "redis")),
        *(
            pytest.param(name, marks=[pytest.mark.broker(name), pytest.mark.everywhere])
            for name in ("artemis", "kafka")
        ),
    ],
)
def test_every_message_is_accounted_for(name, tmp_path):
    with testbed.start(name) as server:
        outcome = faults.run(server, tmp_path, messages=1200, faults=FAULTS)
    assert outcome.passed, f"{outcome}\nThe workers' log is in {tmp_path}"
    assert outcome.struck == FAULTS
    assert (outcome.verdict.handled, outcome.verdict.dead_lettered) == (1164, 36)
