import pytest

from tests.sqlite import workers


@pytest.mark.slow
def test_a_rolling_deploy_condemns_nothing(broker_url, tmp_path):
    workers.check_a_rolling_deploy_condemns_nothing(broker_url, "orders", tmp_path / "state")


@pytest.mark.slow
def test_other_keys_pass_1000_blocked_followers(broker_url):
    workers.check_other_keys_pass_1000_blocked_followers(broker_url, "orders")


def test_50_idle_workers_stay_small(broker_url):
    workers.check_50_idle_workers_stay_small(broker_url, "orders")
