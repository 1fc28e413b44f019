import pytest

from benchmarks.chaos.payments.run import run

FAULTS = {"worker kills": 1, "database kills": 1}


@pytest.mark.broker("postgres")
@pytest.mark.parametrize("inbox", [True, pytest.param(False, marks=pytest.mark.everywhere)])
def test_payments_that_are_sent_twice_are_charged_once_only_with_the_inbox(server, tmp_path, inbox):
    outcome = run(None, server, tmp_path, payments=800, faults=FAULTS, inbox=inbox)
    assert (outcome.payments_charged, outcome.payments_announced, outcome.dead_letters) == (800, 800, 0)
    assert outcome.charges == outcome.distinct_events
    assert outcome.charges == 800 if inbox else outcome.charges >= 1600 and not outcome.passed
