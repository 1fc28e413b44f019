"""Classic: the broker's redelivery plugin and dead-letter strategy, and the JMS client's policy."""

from __future__ import annotations

from typing import Literal, TypeAlias

from redeliver import ConfigurationError, RedeliveryPolicy
from redeliver_activemq.export._backoff import Backoff, rounding_notes, translate
from redeliver_activemq.export._destinations import classic_queues, probe_queues
from redeliver_activemq.export._output import Export, element, java_text, to_text

RetryIn: TypeAlias = Literal["broker", "client"]

_PLUGIN = "ActiveMQ's redeliveryPlugin"
_CLIENT = "ActiveMQ's JMS client"
# With its check on, the client fails a message unseen once a crashed consumer has held it.
_HAND_OVER = "jms.redeliveryPolicy.maximumRedeliveries=0&jms.redeliveryPolicy.preDispatchCheck=false"
_MERGE = (
    "Merge this into the <broker> element of activemq.xml, in place of any entries for the same queue. A queue has "
    "one policyEntry, so copy into this one what a wildcard's entry gives it now, such as memoryLimit."
)


def classic_xml(
    policy: RedeliveryPolicy, source: str, *, subscription: str | None = None, retry_in: RetryIn = "broker"
) -> Export:
    """A `<broker>` element to merge into activemq.xml: the plugin and the dead-letter strategy.

    With `retry_in="client"` it has only the strategy. Give `jms_options` the same `retry_in` for one budget.
    """
    backoff, rounding = backoff_in(policy, retry_in)
    queue, dead_letter = classic_queues(policy, source, subscription)
    queues = {queue: dead_letter}
    if retry_in == "broker":
        probe, probe_dead_letter = probe_queues(queue, dead_letter)
        queues[probe] = probe_dead_letter
    strategies = (
        element(
            "policyEntry",
            element(
                "deadLetterStrategy/sharedDeadLetterStrategy",
                element("deadLetterQueue/queue", physicalName=letters),
                # By default the broker drops non-persistent messages, and any whose id it has dead-lettered before.
                processNonPersistent=True,
                enableAudit=False,
            ),
            queue=name,
            # A subscription's queue that was deleted for being idle misses what is published.
            gcInactiveDestinations=False,
        )
        for name, letters in queues.items()
    )
    root = element(
        "broker",
        element("destinationPolicy/policyMap/policyEntries", *strategies),
        xmlns="http://activemq.apache.org/schema/core",
    )
    if retry_in == "client":
        notes = [
            _MERGE,
            "initial_delay, multiplier, max_delay and max_attempts belong to the target activemq-jms. "
            "No redeliveryPlugin entry may match this queue, or the budgets multiply.",
        ]
    else:
        entries = (element("redeliveryPolicy", queue=name, **_properties(backoff)) for name in queues)
        entry_list = element("redeliveryPolicyMap/redeliveryPolicyMap/redeliveryPolicyEntries", *entries)
        root.set("schedulerSupport", "true")
        root.append(
            element(
                "plugins/redeliveryPlugin", entry_list, fallbackToDeadLetter=True, sendToDlqIfMaxRetriesExceeded=True
            )
        )
        notes = [
            _MERGE,
            f"JMS consumers retry by themselves too, which multiplies the budget. Add to their URL: {_HAND_OVER}",
            f"Keep the entries for {probe}: a worker in the broker-driven mode tries them at start-up.",
            *rounding,
        ]
    return Export(to_text(root), tuple(notes))


def jms_options(policy: RedeliveryPolicy, *, retry_in: RetryIn = "client") -> Export:
    """Options to put after the "?" of a JMS connection URL: the client then retries by itself.

    With `retry_in="broker"` it hands each failure to the plugin. Give `classic_xml` the same `retry_in`.
    """
    backoff, rounding = backoff_in(policy, retry_in)
    if retry_in == "broker":
        note = (
            "Every field of the policy belongs to the target activemq. On a broker without that export, these "
            "options dead-letter a message at its first failure."
        )
        return Export(_HAND_OVER, (note,))
    text = "&".join(f"jms.redeliveryPolicy.{name}={java_text(value)}" for name, value in _properties(backoff).items())
    notes = (
        "dead_letter belongs to the target activemq, with --retry-in client. Without that export, dead letters go "
        "to the broker's default, ActiveMQ.DLQ, and non-persistent ones are dropped.",
        "On a queue that the broker's redeliveryPlugin covers, the budgets multiply: use --retry-in broker there.",
    )
    return Export(text, (*notes, *rounding))


def backoff_in(policy: RedeliveryPolicy, retry_in: RetryIn) -> tuple[Backoff, tuple[str, ...]]:
    """The schedule as the plugin or the client applies it, and the notes on its rounding."""
    if retry_in not in ("broker", "client"):
        raise ConfigurationError(f'retry_in must be "broker" or "client", not {retry_in!r}')
    target, shortest = (_PLUGIN, 1000) if retry_in == "broker" else (_CLIENT, 0)
    backoff = translate(policy, target, shortest=shortest)
    return backoff, rounding_notes(policy, backoff, target)


def _properties(backoff: Backoff) -> dict[str, object]:
    return {
        "maximumRedeliveries": backoff.attempts - 1,
        "initialRedeliveryDelay": backoff.first,
        # This is every later wait when there is no backoff, and the floor of the cap when there is.
        "redeliveryDelay": backoff.first,
        "useExponentialBackOff": backoff.multiplier > 1,
        "backOffMultiplier": backoff.multiplier,
        "maximumRedeliveryDelay": backoff.cap,
    }
