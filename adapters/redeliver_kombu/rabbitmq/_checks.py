"""The production checklist, as far as a client can see it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from redeliver.adapter import Finding
from redeliver_kombu.rabbitmq._effective import Queue
from redeliver_kombu.rabbitmq._names import NO_DELIVERY_LIMIT, Target, Version, leads_to
from redeliver_kombu.rabbitmq._settings import Settings

_OLDEST = (3, 13)
_LEAST_REPLICAS = 3
_DECLARE_ANEW = "delete it when it is empty, and let a worker declare it"


def check_connection(settings: Settings, version: Version) -> Iterator[Finding]:
    shown = f"RabbitMQ {'.'.join(map(str, version))}"
    if version < _OLDEST:
        yield Finding("version", "warning", f"{shown} is not tested", "upgrade to 3.13 or later")
    else:
        yield Finding("version", "ok", shown)
    if not settings.heartbeat:
        detail = "heartbeats are off, so a worker whose network fails keeps its messages for a long time"
        yield Finding("heartbeat", "warning", detail, "leave out heartbeat=0")


def policies_unseen(reason: str) -> Finding:
    return Finding(
        "policies",
        "warning",
        f"a policy such as overflow=drop-head can drop retries or dead letters, and policies can't be seen: {reason}",
        "set admin_url to the management API, or compare `rabbitmqctl list_policies` with the production checklist",
    )


def shared_queue(queue: str, letters: Sequence[str]) -> Finding:
    return Finding(
        "subscription",
        "warning",
        f"{' and '.join(letters)} both exist, so two subscriptions may be sharing the messages of {queue}",
        "give one of them another name, and delete the dead-letter queue that it leaves",
    )


def check_queues(
    source: Queue | None,
    delays: Sequence[Queue],
    dead: Queue | None,
    version: Version,
    targets: Sequence[Target],
    reaches_a_queue: Callable[[str, str], bool],
) -> Iterator[Finding]:
    """The delay queues should lead to the `targets`. `reaches_a_queue` takes an exchange and a routing key."""
    if source:
        yield from _source(source, version, reaches_a_queue)
    if delays:
        yield from _or_ok("delay queues", "they keep a retry until its source takes it", _delays(delays, targets))
    if dead:
        yield from _or_ok(
            "dead-letter queue", f"{dead.name} has no limit that drops letters", _dead_letters(dead, version)
        )
    counted = [(queue.replicas, queue.name) for queue in (source, *delays, dead) if queue and queue.replicas]
    if counted and (fewest := min(counted))[0] < _LEAST_REPLICAS:
        detail = f"{fewest[1]} is stored on {fewest[0]} of the {_LEAST_REPLICAS} nodes that it needs to outlast one"
        yield Finding("replicas", "warning", detail, "use quorum queues in a cluster of three nodes or more")
    elif counted:
        yield Finding("replicas", "ok", f"each queue is stored on {min(counted)[0]} nodes or more")


def _or_ok(check: str, detail: str, faults: Iterator[Finding]) -> list[Finding]:
    return list(faults) or [Finding(check, "ok", detail)]


def _lifetime(queue: Queue, check: str, status: Literal["warning", "failed"]) -> Iterator[Finding]:
    if queue.limit("expires") is not None:
        detail = f"{queue.name} has expires, so it is deleted with its messages while nobody reads them"
        yield Finding(check, status, detail, _remove("expires", queue))
    if queue.auto_delete:
        detail = f"{queue.name} has auto-delete, so it is deleted with its messages when its last reader leaves"
        yield Finding(check, status, detail, "declare it without auto-delete")
    if not queue.durable:
        detail = f"{queue.name} is not durable, so its messages go when its node restarts"
        yield Finding(check, status, detail, "declare it as durable")
    if queue.is_stream:
        detail = f"{queue.name} is a stream, from which no message can be taken"
        yield Finding(check, "failed", detail, "use a quorum or classic queue")


def _source(queue: Queue, version: Version, reaches_a_queue: Callable[[str, str], bool]) -> list[Finding]:
    faults, verdict = list(_lifetime(queue, "source", "warning")), f"{queue.name} has no limit that drops messages"
    causes = _length_limits(queue) + ["message-ttl"] * (queue.limit("message-ttl") is not None)
    if queue.delivery_limit(version) is not None:
        causes.append("delivery-limit")
    limits, exchange, key = " and ".join(causes), queue.dead_letter("exchange"), queue.dead_letter("routing-key")
    if key is None:
        key = queue.name  # That of a retry.
    if causes and exchange is None:
        detail = f"{queue.name} drops messages because of {limits}"
        faults.append(Finding("source", "warning", detail, "give it a dead-letter exchange, or lift the limit"))
    elif causes and exchange is not None:
        verdict = f"{queue.name} sends what passes its {limits} to the exchange {exchange!r}"
        if not reaches_a_queue(exchange, key):
            detail = f"{verdict}, which may drop it: no queue is seen to take the key {key!r} there"
            faults.append(Finding("source", "warning", detail, "bind a queue for that key, or use a fanout exchange"))
    return faults or [Finding("source", "ok", verdict)]


def _delays(queues: Sequence[Queue], targets: Sequence[Target]) -> Iterator[Finding]:
    """One policy usually covers them all, so each fault is named once."""
    if queue := next((each for each in queues if leads_to(each.arguments) not in targets), None):
        detail = f"{queue.name} does not lead back to its source, so retries wait in the workers"
        yield Finding("delay queues", "failed", detail, _DECLARE_ANEW)
        return
    keeping_keys = (each for each in queues if each.dead_letter("exchange"))
    if queue := next((each for each in keeping_keys if each.dead_letter("routing-key") is not None), None):
        detail = f"dead-letter-routing-key makes {queue.name} change the key of a guard's retry or a delayed publish"
        yield Finding("delay queues", "failed", detail, _remove("dead-letter-routing-key", queue))
    quorums = (each for each in queues if each.is_quorum)
    if queue := next((each for each in quorums if each.dead_letter("strategy") != "at-least-once"), None):
        detail = f"{queue.name} is not at-least-once, so it drops a retry whose source is full or down when it is due"
        yield Finding("delay queues", "failed", detail, _DECLARE_ANEW)
    if queue := next((each for each in queues if each.is_quorum and each.drops_oldest), None):
        detail = f"overflow=drop-head makes {queue.name} drop a retry whose source is full or down when it is due"
        yield Finding("delay queues", "failed", detail, _remove("overflow", queue))
    if queue := next((each for each in queues if each.limit("expires") is not None), None):
        detail = f"{queue.name} has expires, so it is deleted with the retries that wait in it"
        yield Finding("delay queues", "failed", detail, _remove("expires", queue))
    if queue := next((each for each in queues if not each.is_quorum), None):
        detail = f"{queue.name} is a classic queue, which drops a retry whose source is full or down when it is due"
        cure = "leave out delay_queue_type=classic, and delete the delay queues when they are empty"
        yield Finding("delay queues", "warning", detail, cure)


def _dead_letters(queue: Queue, version: Version) -> Iterator[Finding]:
    check = "dead-letter queue"
    for name in _length_limits(queue):
        detail = f"{queue.name} has {name} with overflow=drop-head, so new letters push out the oldest"
        yield Finding(check, "failed", detail, f"use overflow=reject-publish, or {_remove(name, queue)}")
    yield from _lifetime(queue, check, "failed")
    if (ttl := queue.limit("message-ttl")) is not None:
        detail = f"message-ttl takes letters out of {queue.name} after {ttl / 1000:g} s"
        yield Finding(check, "warning", detail, _remove("message-ttl", queue))
    if "delivery-limit" in queue.policy and queue.delivery_limit(version) is not None:
        detail = f"{queue.name} has a delivery-limit, so looking at letters without admin_url can drop them"
        yield Finding(check, "warning", detail, _remove("delivery-limit", queue))
    elif (limit := queue.delivery_limit(version)) is not None and not queue.delivery_limit_is_a_guess:
        detail = f"{queue.name} has a delivery-limit of {limit}, so it drops letters after so many interrupted looks"
        yield Finding(check, "warning", detail, f"declare it with x-delivery-limit={NO_DELIVERY_LIMIT}")


def _length_limits(queue: Queue) -> list[str]:
    return [name for name in ("max-length", "max-length-bytes") if queue.drops_oldest and queue.limit(name) is not None]


def _remove(name: str, queue: Queue) -> str:
    if name in queue.policy:
        policies = " or ".join(map(repr, queue.policy_names))
        return f"take {name} out of the policy {policies}, or change its pattern so that it leaves this queue out"
    return f"declare the queue without x-{name}"
