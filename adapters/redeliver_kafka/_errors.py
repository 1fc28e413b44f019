"""Turns librdkafka's errors into the library's."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from confluent_kafka import KafkaError, KafkaException

from redeliver import (
    AuthenticationError,
    BrokerUnavailable,
    ConfigurationError,
    MessageTooLarge,
    PublishError,
    PublishUnknown,
    RedeliverError,
)
from redeliver_kafka._settings import Settings

DENIED = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
)
MISSING = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION)
ASK = "`redeliver explain` prints what to ask the cluster's administrator for"

_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_NOT_STORED = (*MISSING, KafkaError.INVALID_RECORD, KafkaError.INVALID_MSG, KafkaError.INVALID_TIMESTAMP)
_MISCONFIGURED = {
    KafkaError.INCONSISTENT_GROUP_PROTOCOL: "other members of the group use another assignor; stop them first",
    KafkaError.INVALID_SESSION_TIMEOUT: "set session.timeout.ms within the broker's group.*.session.timeout.ms",
    KafkaError.GROUP_MAX_SIZE_REACHED: "run fewer workers, or raise the broker's group.max.size",
    KafkaError.FENCED_INSTANCE_ID: "give each worker its own group.instance.id, or leave that out",
    KafkaError.INVALID_GROUP_ID: "give the subscription another name",
    KafkaError.TOPIC_EXCEPTION: "choose another name",
    KafkaError.INVALID_REPLICATION_FACTOR: "start more nodes, or lower replication_factor",
    KafkaError.INVALID_PARTITIONS: "lower partitions",
    KafkaError.INVALID_CONFIG: ASK,
    KafkaError.POLICY_VIOLATION: ASK,
}
# librdkafka uses the same codes when the connection breaks during a handshake, which says nothing of the credentials.
_BROKEN = re.compile(r"disconnect|timed out|reset by peer|transport failure|unexpected eof|broken pipe", re.IGNORECASE)
_UNTRUSTED = re.compile(r"certificate", re.IGNORECASE)


def refusal(error: KafkaError, doing: str, settings: Settings) -> RedeliverError | None:
    """The library's exception, if trying again can't help."""
    code, said = error.code(), settings.scrub(error.str())
    if code in DENIED:
        return AuthenticationError(f"this user may not {doing} ({said}); {ASK}")
    if code == KafkaError._AUTHENTICATION and not _BROKEN.search(said):
        return AuthenticationError(f"Kafka refused the login ({said}); check the user, password and sasl.mechanism")
    if code == KafkaError._SSL and _UNTRUSTED.search(said):
        return ConfigurationError(f"TLS failed ({said}); check ca_file, the host's name, cert_file and key_file")
    if code in _MISCONFIGURED:
        return ConfigurationError(f"Kafka refused to {doing} ({said}); {_MISCONFIGURED[code]}")
    if error.fatal() and "fenced" in said.lower():
        return ConfigurationError(f"can't {doing} ({said}); {_MISCONFIGURED[KafkaError.FENCED_INSTANCE_ID]}")
    return None


def translate(error: KafkaError, doing: str, settings: Settings) -> RedeliverError:
    unavailable = BrokerUnavailable(f"can't {doing} at {settings.hosts}: {settings.scrub(error.str())}")
    return refusal(error, doing, settings) or unavailable


@contextlib.contextmanager
def translated(doing: str, settings: Settings) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise translate(error.args[0], doing, settings) from None


def not_sent(error: KafkaError, topic: str) -> RedeliverError:
    """The result of a message that was not confirmed."""
    code, said = error.code(), error.str()
    if code in _TOO_LARGE:
        return MessageTooLarge(f"the message is over the max.message.bytes of the topic {topic!r}; raise that limit")
    if code in DENIED:
        return AuthenticationError(f"this user may not write to the topic {topic!r}; {ASK}")
    if code in _NOT_STORED:
        hint = "; a compacted topic needs a key" if code == KafkaError.INVALID_RECORD else ""
        return PublishError(f"the topic {topic!r} refused the message ({said}){hint}")
    return PublishUnknown(
        f"Kafka did not confirm a message for {topic!r} ({said}); check the nodes and min.insync.replicas"
    )
