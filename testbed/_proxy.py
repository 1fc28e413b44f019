"""The contract suite's fault proxy, on a port that no stopped server of the testbed is about to take again."""

import redeliver_contracts

from ._launch import free_port


class Proxy(redeliver_contracts.Proxy):
    """A standalone Pulsar on loopback answers lookups with "go through the service URL", so its clients stay here."""

    def __init__(self, url: str, *, round_trip: float = 0.0, port: int | None = None) -> None:
        super().__init__(url, round_trip=round_trip, port=port or free_port())
