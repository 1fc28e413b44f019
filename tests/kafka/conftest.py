import os
import uuid

import pytest

import redeliver
from redeliver_kafka._clients import AdminClient
from tests.kafka.support import QUICK, Native


@pytest.fixture(autouse=True)
def _delete_topics(request):
    """A source has 37 partitions, and a killed broker checks every partition when it starts."""
    if request.node.get_closest_marker("broker") is None or "server" not in request.fixturenames:
        yield
        return
    server = request.getfixturevalue("server")
    yield
    if not getattr(server, "running", True):
        return
    admin = AdminClient({"bootstrap.servers": server.url.partition("://")[2], "log_level": 0})
    ours = "contract-" if "rig" in request.fixturenames else f"tested-{os.getpid()}-"  # Runs may share a broker.
    if names := [name for name in admin.list_topics(timeout=30).topics if name.startswith(ours)]:
        for future in admin.delete_topics(names).values():
            future.exception()


@pytest.fixture
def topic():
    return f"tested-{os.getpid()}-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def broker(broker_url):
    with redeliver.connect(broker_url, **QUICK) as broker:
        yield broker


@pytest.fixture
def native(broker_url):
    return Native(broker_url.partition("://")[2])
