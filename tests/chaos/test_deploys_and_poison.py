import pytest

from benchmarks.chaos import poison, rolling

pytestmark = pytest.mark.slow


@pytest.mark.everywhere
def test_rolling_restarts_condemn_nothing(tmp_path):
    outcome = rolling.run(None, tmp_path, messages=300, stops=12)
    assert outcome.passed, f"{outcome}\nThe workers' log is in {tmp_path}"
    assert (outcome.verdict.handled, outcome.verdict.dead_lettered) == (291, 9)


def test_a_breaker_lets_a_steady_share_of_poison_through(tmp_path):
    outcome = poison.run(None, tmp_path, messages=1000)
    assert outcome.passed, f"{outcome}\nThe workers' log is in {tmp_path}"
    assert (outcome.verdict.handled, outcome.verdict.dead_lettered) == (900, 100)
