import pytest

from tests.sqlite import workers

pytestmark = pytest.mark.broker("redis")


def test_a_rolling_deploy_condemns_nothing(broker_url, route, tmp_path):
    workers.check_a_rolling_deploy_condemns_nothing(broker_url, route.source, tmp_path / "state")


def test_other_keys_pass_1000_blocked_followers(broker_url, route):
    workers.check_other_keys_pass_1000_blocked_followers(broker_url, route.source)


def test_50_idle_workers_stay_small(broker_url, route):
    workers.check_50_idle_workers_stay_small(broker_url, route.source)
