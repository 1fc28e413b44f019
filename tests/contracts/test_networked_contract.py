"""A sound adapter passes over a network too, with no fixture but `broker_url` and nothing from the kit."""

import pytest

import redeliver_contracts
from redeliver.adapter import register
from tests.contracts import networked

register("networked", networked.Networked)


@pytest.mark.everywhere
class TestNetworked(redeliver_contracts.AdapterContract):
    lease = 0.2
    scale = 0.1

    @pytest.fixture
    def broker_url(self):
        with networked.serving("networked") as url:
            yield url

    def short_lease_settings(self):
        return {"timeout": 3}

    @pytest.fixture
    def restart_broker(self):
        return None
