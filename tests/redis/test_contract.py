import pytest

from redeliver_contracts import AdapterContract
from tests.testbed.proxied import ThroughAProxy


class ShortLease:
    def short_lease_settings(self):
        return {"lease": self.lease, "timeout": self.lease}


@pytest.mark.broker("redis")
class TestRedis(ThroughAProxy, ShortLease, AdapterContract):
    pass


@pytest.mark.everywhere
@pytest.mark.broker("redis-6")
class TestRedis6(ThroughAProxy, ShortLease, AdapterContract):
    pass


@pytest.mark.everywhere
@pytest.mark.broker("redis-valkey")
class TestValkey(ThroughAProxy, ShortLease, AdapterContract):
    pass


@pytest.mark.everywhere
@pytest.mark.broker("redis-cluster")
class TestCluster(ShortLease, AdapterContract):
    """No proxy can stand in front of it, because the nodes give out their own addresses."""
