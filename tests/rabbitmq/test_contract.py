"""The whole contract, on each type of queue."""

import pytest

from redeliver_contracts import AdapterContract
from tests.rabbitmq.support import admin_url
from tests.testbed.proxied import ThroughAProxy


class OnRabbitMQ(ThroughAProxy, AdapterContract):
    __test__ = False

    reserved_headers = ("CC", "BCC", "x-death", "x-delivery-count", "x-acquired-count", "x-first-death-queue")
    managed = False

    @pytest.fixture(autouse=True)
    def find_admin_url(self, server):
        self.admin_url = admin_url(server) if self.managed else None

    @pytest.fixture
    def small_source(self, stranger, name):
        def make():
            stranger.queue(name, {"x-queue-type": self.queue_type, "x-max-length": 20, "x-overflow": "reject-publish"})
            return name

        return make

    def connect_settings(self):
        return {"queue_type": self.queue_type, "delay_queue_type": self.queue_type, "admin_url": self.admin_url}

    def short_lease_settings(self):
        return {"heartbeat": self.lease, "confirm_timeout": 5}


@pytest.mark.broker("rabbitmq")
class TestQuorumQueues(OnRabbitMQ):
    __test__ = True
    queue_type = "quorum"


@pytest.mark.broker("rabbitmq")
@pytest.mark.everywhere
class TestClassicQueues(OnRabbitMQ):
    __test__ = True
    queue_type = "classic"
    managed = True


@pytest.mark.everywhere
@pytest.mark.broker("rabbitmq-3.13")
class TestTheOldestVersion(OnRabbitMQ):
    __test__ = True
    queue_type = "quorum"
