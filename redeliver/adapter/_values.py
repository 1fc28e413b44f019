"""The values that pass between the engine and an adapter."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from redeliver._policy.policy import RedeliveryPolicy


@attrs.frozen(kw_only=True)
class Capabilities:
    """What a broker can do. The guarantees (no loss, exact budget, never early) hold whatever is declared here."""

    delays: bool = True
    """The broker holds a delayed message. If not, the copy comes back at once and waits, unacked, in the worker,
    which makes room for 10,000 of those beside the prefetch: the consumer must let fresh messages pass them."""

    longest_delay: float = math.inf
    """The longest `Outgoing.delay`, in seconds. The engine covers a longer wait in several hops."""

    early: float = 0.0
    """How many seconds early the broker may deliver. The worker waits those out; an earlier copy goes round again."""

    subscriptions: bool = False
    """A source can fan out to named subscriptions."""

    ordering: bool = False
    """An ordered route gets each key's messages in the order of publishing, also after a release.

    No consumer may get a key's next message while another holds an earlier one. So use one active consumer, or give
    each key to one consumer.
    """

    durable: bool = True
    """Messages live outside the process, so they outlast it and other processes see them."""

    counts_deliveries: bool = False
    """`Delivery.redeliveries` is a true count, not only a flag. A release may count or not; a death must."""

    typed_headers: bool = False
    """Header values may be other than text."""

    broker_retries: bool = False
    """The broker applies the policy itself: the engine calls `Consumer.reject` in place of sending a retry."""

    resizes: bool = False
    """The consumer follows a prefetch that changes: see `Consumer.resize`.

    If not, the default prefetch is fixed at 32, or twice what can run at once.
    """

    hands_back: bool = False
    """The engine may `release` what it can't start soon, while the consumer goes on, and other consumers get it.

    Don't declare it if a higher count of deliveries can make the broker drop a message.
    """

    stays_while_paused: bool = False
    """A paused worker keeps its consumer and its messages, because the broker could drop those that go back."""

    needs_consumer: bool = False
    """The broker could delete a source that has no consumer. So a paused worker stays too, and even subscribes."""

    guards: bool = False
    """The adapter serves a `Route.guarded`, and has `Adapter.read_record`."""

    guard_consumes: bool = False
    """A guard must run a consumer for retries to come back. That consumer takes nothing from the source."""

    properties: frozenset[str] = frozenset()
    """The names that the broker has fields for, in `Outgoing.properties`. The core puts the others in a header."""

    max_message_size: int = 16 * 2**20
    """Bytes of body and headers together."""

    max_headers_size: int = 64 * 2**10
    """Bytes of all header names and values together, as UTF-8."""

    max_header_size: int = 64 * 2**10
    """Bytes of one header value, as UTF-8."""


@attrs.frozen(kw_only=True)
class Route:
    """One source as one subscription sees it. It is hashable, so an adapter can cache by it."""

    source: str
    subscription: str | None = None
    """With `None` the source is a queue, and its consumers compete."""

    dead_letter: str
    """The dead-letter destination, with the policy's placeholders or the adapter's default filled in."""

    policy: RedeliveryPolicy = attrs.field(factory=RedeliveryPolicy)
    options: Any = None
    """The adapter's own options: an instance of `Adapter.options_type`, or `None`."""

    ordered: bool = False
    """The worker keeps each key in order. `declare` must refuse this where the broker would break that order."""

    guarded: bool = False
    """Another client reads the source. Copies must keep the form that their producer gave them."""


@attrs.define
class Delivery:
    """A message that the broker handed over and that is not yet acked or released."""

    body: bytes
    headers: dict[str, Any]
    """The user's headers and the library's; none of the broker's own. The engine does not change them."""

    receipt: Any = None
    """The adapter's own handle, for the ack and for native properties that a copy must keep."""

    id: str | None = None
    """The broker's id, the same on every delivery and in every pass. If it has none such, leave this out.

    No other message or dead letter of the source may ever have it. A delivery tag, a digest of the body and a row
    number that is used again all break this. If ids can repeat, as in a new cluster, use `refine_id`.
    """

    key: str | None = None
    content_type: str | None = None
    """The library's headers win over the broker's own id, key and content type."""

    redeliveries: int = 0
    """How often the broker handed this same copy over before; 1 where it only has a flag."""

    unreadable: str | None = None
    """Why the adapter can't read this message. The engine reports it and dead-letters it with no handler call."""

    properties: Mapping[str, Any] | None = None
    """The broker's own fields that are set, for `message.properties`. Use these names where they fit: `correlation_id`,
    `reply_to` and `type` (text), `priority` (a whole number) and `timestamp` (an aware `datetime`)."""

    decode: Callable[[], object] | None = None
    """Gives `message.value` where the broker knows the schema. A handler's thread calls it, unless the listener has a
    `decode` of its own. If it raises, the message is dead-lettered as `undecodable`."""


@attrs.define
class Outgoing:
    """A message to store durably. Storing `body` and `headers` is enough: the rest is repeated in the headers."""

    body: bytes
    headers: dict[str, Any]
    id: str
    """Never use it as the broker's deduplication id: a retry has its original's id, and would be dropped."""

    key: str | None = None
    content_type: str | None = None
    delay: float = 0.0
    """Seconds for the broker to hold the message. Round up. A short delay must not wait behind a long one."""

    original: Delivery | None = None
    """For a retry, dead letter or redrive: the delivery that this copies, still unacked. Keep its native fields, but
    send this message's `body` and `headers`: an operator may have edited them. An imported letter has none."""

    properties: Mapping[str, Any] | None = None
    """Native fields to set. It has only names from `Capabilities.properties`."""

    keep_original: bool = attrs.field(default=False, kw_only=True)
    """The original must stay, to be acked later."""

    replaced: bool = attrs.field(default=False, kw_only=True)
    """Set this if the step that stored the copy also removed its consumed original. The engine then does not ack that.

    A crash can't leave both, so do it where the broker can, unless `keep_original` is set.
    """


@attrs.frozen(kw_only=True)
class Stats:
    """How many messages a subscription has in each state. A count that the broker can't give is `None`."""

    ready: int | None = None
    """Waiting for a worker."""

    in_flight: int | None = None
    """Handed to a worker, and not yet acked."""

    waiting: int | None = None
    """Retries and delayed messages that are not due yet."""

    dead: int | None = None
    """Dead letters."""


@attrs.frozen(kw_only=True)
class Backlog:
    """The work that waits for one consumer, as the broker sees it."""

    ready: int | None
    """How many messages the broker should be giving to this consumer now; 1 where it only knows that there are some.

    Leave out what is not due, and what only another consumer may have. It is 0 for a standby whose leader is alive.
    With `None` nothing can be known, so an idle consumer is opened again every 20 s.
    """

    position: object = None
    """Anything that changes when some of that work is taken, such as the oldest message's id. Without it, the work
    counts as moving only while `ready` falls."""

    broken: str | None = None
    """Why this consumer will never get a message, for example that the broker has forgotten it. It is opened again."""

    held_back: str | None = None
    """The limit that keeps this consumer from taking more, and the cure. It stays open, and the worker is not ready."""


@attrs.frozen
class Finding:
    """One line of `redeliver doctor`. Each that is not ok has a cure."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    cure: str | None = None
