"""The tests that every redeliver adapter must pass.

Subclass `AdapterContract` in a test module, give it a `broker_url` fixture, and run pytest.
"""

from redeliver_contracts._cases import AdapterContract, RetryCycleContract
from redeliver_contracts._proxy import Proxy

__all__ = ["AdapterContract", "Proxy", "RetryCycleContract"]
