import _pulsar
import pytest

from redeliver_contracts import AdapterContract, RetryCycleContract
from tests.testbed.proxied import ThroughAProxy


class OnPulsar(ThroughAProxy):
    @pytest.fixture(autouse=True)
    def find_the_admin_api(self, admin):
        self.admin_url = admin.url

    @pytest.fixture
    def write_unreadable(self, client):
        message = _pulsar.MessageBuilder().content(b"odd").property("raw", b"\xff").build()
        return lambda source: client.create_producer(source)._producer.send(message)

    def connect_settings(self):
        return {"operation_timeout_seconds": 30, "send_timeout_seconds": 30, "admin_url": self.admin_url}

    def short_lease_settings(self):
        return {"operation_timeout_seconds": 5, "send_timeout_seconds": 3}


@pytest.mark.broker("pulsar")
class TestPulsar(OnPulsar, AdapterContract):
    pass


@pytest.mark.broker("pulsar-4.0")
class TestRetryCycleOn40(OnPulsar, RetryCycleContract):
    pass


@pytest.mark.everywhere
@pytest.mark.broker("pulsar-4.0")
class TestPulsar40(OnPulsar, AdapterContract):
    pass
