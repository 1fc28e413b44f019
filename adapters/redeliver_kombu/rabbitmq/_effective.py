"""A queue's settings as they are in force: its arguments, and the policies that apply to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from redeliver_kombu.rabbitmq._names import Version

DEFAULT_DELIVERY_LIMIT = 20
_HARMLESS_DELIVERY_LIMIT = 1_000_000


@attrs.frozen
class Queue:
    name: str
    arguments: Mapping[str, Any]
    policy: Mapping[str, Any] = attrs.field(factory=dict)
    """The user's and the operator's policy, merged. It is empty where they can't be seen."""

    policy_names: tuple[str, ...] = ()
    policy_is_seen: bool = False
    replicas: int | None = None
    durable: bool = True
    auto_delete: bool = False

    @property
    def is_quorum(self) -> bool:
        return self.arguments.get("x-queue-type") == "quorum"

    @property
    def is_stream(self) -> bool:
        return self.arguments.get("x-queue-type") == "stream"

    @property
    def drops_oldest(self) -> bool:
        """What happens at a length limit. The policy wins on a quorum queue, and the argument on a classic one."""
        argument, policy = self.arguments.get("x-overflow"), self.policy.get("overflow")
        overflow = (policy or argument) if self.is_quorum else (argument or policy)
        # A quorum queue does not know reject-publish-dlx, and falls back to its default.
        return overflow != "reject-publish" and (self.is_quorum or overflow != "reject-publish-dlx")

    @property
    def delivery_limit_is_a_guess(self) -> bool:
        """With no argument, only the policy could say."""
        return self.is_quorum and not (self.policy_is_seen or "x-delivery-limit" in self.arguments)

    def dead_letter(self, field: str) -> str | None:
        """The dead-letter `exchange`, `routing-key` or `strategy`. An argument wins over a policy."""
        value: str | None = self.arguments.get(f"x-dead-letter-{field}", self.policy.get(f"dead-letter-{field}"))
        return value

    def delivery_limit(self, version: Version) -> int | None:
        """How often a message may come back before it is dropped. None if there is no limit that it could reach."""
        limit = self.limit("delivery-limit")
        if not self.is_quorum:
            return None
        if limit is None:
            return DEFAULT_DELIVERY_LIMIT if version >= (4,) else None
        if limit < 0:  # Before RabbitMQ 4 this is a limit like any other, which the first return passes.
            return None if version >= (4,) else 0
        return limit if limit < _HARMLESS_DELIVERY_LIMIT else None

    def limit(self, name: str) -> int | None:
        """The lower of the argument and the policy. A negative number counts only if the other is not set."""
        given = [each for each in (self.arguments.get(f"x-{name}"), self.policy.get(name)) if isinstance(each, int)]
        return min([each for each in given if each >= 0] or given, default=None)
