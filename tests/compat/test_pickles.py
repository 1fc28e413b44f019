import pickle
from pathlib import Path

import pytest

import redeliver
from redeliver import RedeliveryPolicy, Rule
from tests.compat import scenario

SAMPLES = Path(__file__).with_name("samples")


def load(path):
    return pickle.loads(bytes.fromhex(path.read_text()))


@pytest.mark.parametrize("release", ["0.1.0", "a4dfc40"])
def test_a_policy_that_a_release_pickled(release):
    policy = load(SAMPLES / release / "policy.pickle.hex")
    rules = [Rule(on=KeyError, max_attempts=1), Rule(on="httpx.TimeoutException", delays=[1, 2])]
    expected = RedeliveryPolicy(max_age="1h", jitter=0.1, dead_letter="{source}.dead", rules=rules)
    assert {policy} == {expected}
    assert policy.describe() == expected.describe()
    assert policy.decide(KeyError(), attempt=1).action == "dead_letter"


def test_the_other_values_that_a_release_pickled():
    message, breaker, batch, letter, event, health, listener = load(SAMPLES / "a4dfc40" / "values.pickle.hex")
    assert (message, message.properties) == (redeliver.Message(b"x", id="a"), {})
    assert (breaker, batch) == (redeliver.Breaker(), redeliver.Batch())
    assert (letter, event) == (redeliver.DeadLetter(message=message), redeliver.Event(kind="retry", source="q"))
    assert (health, listener(message)) == (redeliver.Health(alive=True), True)


def comparable(value):
    return (type(value), value.args, vars(value)) if isinstance(value, Exception) else value


@pytest.mark.parametrize("release", ["0.2.0"])
def test_the_named_values_that_a_release_pickled(release):
    loaded, expected = load(SAMPLES / release / "named-values.pickle.hex"), scenario.values()
    assert len(loaded) >= 9
    for name, value in loaded.items():
        assert comparable(value) == comparable(expected[name]), name
    assert loaded["policy"].decide(FileNotFoundError(2, "gone"), attempt=1).action == "discard"
