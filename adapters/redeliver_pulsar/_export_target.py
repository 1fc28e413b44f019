"""The target of `redeliver export`, which finds it by entry point."""

from __future__ import annotations

from redeliver import ConfigurationError, RedeliveryPolicy
from redeliver_pulsar._java import export_java


def java(
    policy: RedeliveryPolicy, *, source: str | None, subscription: str | None, retry_in: str | None
) -> tuple[str, tuple[str, ...]]:
    if source is None:
        raise ConfigurationError("the target pulsar-java needs the topic; pass --source NAME")
    if retry_in is not None:
        raise ConfigurationError("--retry-in is for activemq and activemq-jms; leave it out for pulsar-java")
    return export_java(policy, source, subscription=subscription), ()
