import os
import uuid

import pulsar
import pytest

import redeliver
from tests.pulsar.support import Admin


@pytest.fixture
def topic():
    return f"orders-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def broker(broker_url):
    with redeliver.connect(broker_url, operation_timeout_seconds=30, send_timeout_seconds=30) as broker:
        yield broker


@pytest.fixture
def client(broker_url):
    client = pulsar.Client(broker_url, logger=pulsar.FileLogger(pulsar.LoggerLevel.Error, os.devnull))
    yield client
    client.close()


@pytest.fixture
def admin(server):
    return Admin(server)


@pytest.fixture
def namespace(admin):
    """An empty one, for a test that changes policies or looks at what was made."""
    name = f"public/{uuid.uuid4().hex[:12]}"
    admin.call("PUT", f"namespaces/{name}", {"bundles": {"numBundles": 1}})
    return name
