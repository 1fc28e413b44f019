"""The targets of `redeliver export`, which finds them by entry point."""

from __future__ import annotations

from redeliver import ConfigurationError, RedeliveryPolicy
from redeliver_activemq.export import artemis_xml, classic_xml, jms_options


def classic(
    policy: RedeliveryPolicy, *, source: str | None, subscription: str | None, retry_in: str | None
) -> tuple[str, tuple[str, ...]]:
    made = classic_xml(
        policy, _needed(source), subscription=subscription, retry_in="client" if retry_in == "client" else "broker"
    )
    return made.text, made.notes


def jms(
    policy: RedeliveryPolicy, *, source: str | None, subscription: str | None, retry_in: str | None
) -> tuple[str, tuple[str, ...]]:
    made = jms_options(policy, retry_in="broker" if retry_in == "broker" else "client")
    return made.text, made.notes


def artemis(
    policy: RedeliveryPolicy, *, source: str | None, subscription: str | None, retry_in: str | None
) -> tuple[str, tuple[str, ...]]:
    if retry_in is not None:
        raise ConfigurationError("--retry-in is for activemq and activemq-jms; leave it out for artemis")
    made = artemis_xml(policy, _needed(source), subscription=subscription)
    return made.text, made.notes


def _needed(source: str | None) -> str:
    if source is None:
        raise ConfigurationError("this target needs the queue or topic; pass --source NAME")
    return source
