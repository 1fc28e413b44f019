"""The adapter: connecting, declaring, and where each copy goes."""

from __future__ import annotations

import contextlib
import json
import logging
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from redeliver import ConfigurationError, MessageTooLarge, PublishError
from redeliver.adapter import (
    Adapter,
    Browser,
    Capabilities,
    Consumer,
    Delivery,
    Finding,
    Header,
    Outgoing,
    Route,
    Stats,
)
from redeliver_kombu._envelope import PROPERTIES
from redeliver_kombu.sqs import _checks, _names
from redeliver_kombu.sqs._browser import SQSBrowser
from redeliver_kombu.sqs._client import LARGEST, Denied
from redeliver_kombu.sqs._consumer import SQSConsumer
from redeliver_kombu.sqs._messages import Handle, size_of, unchanged
from redeliver_kombu.sqs._notes import Notes
from redeliver_kombu.sqs._queues import COUNTS, FEWEST_RECEIVES, LONGEST_RETENTION, Queue, Queues
from redeliver_kombu.sqs._records import read_record
from redeliver_kombu.sqs._sender import Sender
from redeliver_kombu.sqs._settings import Settings

_log = logging.getLogger("redeliver.sqs")

_LONGEST_UNCOUNTED_WAIT = 900


class KeptInPlace(PublishError):
    """The retry is the original, which must not be deleted."""


class SQSAdapter(Adapter):
    """`sqs://?region=eu-west-1` with AWS's usual credentials, or `sqs://KEY_ID:SECRET@host:port`.

    Beside the settings in docs/brokers/sqs.md, `connect` takes:

    - `region`: by default from the host's name or AWS's configuration.
    - `timeout`: the seconds to wait for a connection or a reply, 5 by default.
    - `queue_name_prefix`, as in kombu, and `session_token`, for a temporary key in the URL.
    - For an endpoint in the URL: `tls`, which is true except on loopback, and `ca_file`, `cert_file`, `key_file` and
      `tls_verify`, whose defaults are botocore's.
    - A Celery project's `transport_options`. These are read: `region`, `queue_name_prefix`, `predefined_queues`,
      `wait_time_seconds`, `is_secure`, `port`, `sqs-creation-attributes` and `queue_tags`. `sts_role_arn` is refused:
      name the role as `role_arn` in an AWS profile.

    Requests go to the endpoint in the broker's URL, or to AWS's for the queue's region, and never to the host in a
    queue's URL. With `plain`, a body must be text and headers text or bytes. A header that can't be an attribute goes
    inside `redeliver1_headers`.

    An empty poll can be wrong, so a listing ends only after several. That takes 1 s, or up to 7 s if SQS still counts
    letters. A listing waits up to 10 s for another to end. If they overlap, each sees a part and says so.

    A guard notices that its loop leaves out attributes only when one of its own latest 1,000 copies has no count.

    A worker gives back what slow handlers can't start, unless `maxReceiveCount` is under 10 or can't be read. Beyond
    its prefetch it holds one poll at most, which is 10 MiB. `sources()` lists the standard queues whose names do not
    end in `-dead`, and the FIFO queues that have a `-dead.fifo`.
    """

    system = "aws_sqs"

    def __init__(self, url: str, **settings: Any) -> None:
        self._settings = Settings(url, settings)
        self.capabilities = Capabilities(
            longest_delay=self._settings.longest_delay,
            counts_deliveries=True,
            typed_headers=True,
            resizes=True,
            guards=True,
            properties=frozenset() if self._settings.plain else PROPERTIES,
            # Base64 adds a third, and the envelope and JSON's escapes need room.
            max_message_size=LARGEST if self._settings.plain else 720 * 2**10,
        )
        is_aws = self._settings.endpoint is None or _names.region_in(self._settings.endpoint)
        self.counts_lag = 60.0 if is_aws else 0.0
        self._queues = Queues(self._settings)
        self._sender = Sender(self._queues, plain=self._settings.plain)
        self._own_notes: OrderedDict[str, str] = OrderedDict()
        try:
            self._queues.probe()
        except BaseException:
            self._queues.close()
            raise

    def declare(self, route: Route) -> None:
        _names.parse(route.dead_letter, self._queues.prefix)  # A bad name must not leave half of the queues made.
        source = self._queues.attach(route.source)
        if source.fifo and route.guarded:
            self._guard_fifo(route, source)
        elif source.fifo and self._queues.find(route.dead_letter) is None:  # With letters, this may be a redrive.
            raise _names.fifo_refusal(source.name)
        dead = self._queues.attach(route.dead_letter, source=route.source)
        if dead.largest < source.largest:
            _log.warning(
                "%s can't take the largest messages of %s; raise its MaximumMessageSize", dead.name, source.name
            )
        if source.retention < 2 * self.capabilities.longest_delay:
            raise ConfigurationError(
                f"the queue {source.name} deletes messages after {source.retention} s, which a waiting retry may not "
                f"outlast; raise its MessageRetentionPeriod, or set longest_delay to {source.retention // 2} or less"
            )

    def send(self, destination: str, messages: Sequence[Outgoing]) -> Sequence[Exception | None]:
        return self._sender.send(destination, messages)

    def send_retries(self, route: Route, copies: Sequence[Outgoing]) -> Sequence[Exception | None]:
        if not route.guarded:
            return self.send(route.source, copies)
        if self._queues.get(route.source).fifo:
            return [self._keep_in_place(route, copy) for copy in copies]
        results = self._sender.send(route.source, copies, guarded=True)
        for index, copy in enumerate(copies):
            if isinstance(results[index], MessageTooLarge) and not copy.headers.keys() & {Header.ERROR, Header.HISTORY}:
                results[index] = self._keep_in_place(route, copy)
        return results

    def send_dead_letters(self, route: Route, copies: Sequence[Outgoing]) -> Sequence[Exception | None]:
        return self._sender.send(route.dead_letter, copies, guarded=route.guarded, letters_of=route.source)

    def read_record(self, route: Route, record: object) -> Delivery:
        queue = self._queues.get(route.source)
        delivery = read_record(record, queue.name, self._sender.marked)
        handle: Handle = delivery.receipt.handle
        if queue.fifo:
            delivery.key = handle.group
        if handle.receives != 1 and (queue.fifo or size_of(unchanged(handle)) > queue.largest / 2):
            with contextlib.suppress(Denied):  # Then it can't have a note, since keeping one reads them too.
                delivery.headers = self._notes(route).recall(handle.id, delivery.headers)
        return delivery

    def capabilities_for(self, route: Route) -> Capabilities:
        queue = self._queues.get(route.source)
        if queue.fifo:
            raise _names.fifo_refusal(queue.name)
        has_receives_to_spare = bool(queue.attributes) and queue.most_receives >= FEWEST_RECEIVES
        return attrs.evolve(
            self.capabilities, hands_back=has_receives_to_spare, stays_while_paused=not has_receives_to_spare
        )

    def consume(self, route: Route, prefetch: int) -> Consumer:
        queue = self._queues.get(route.source)
        lease, poll, hands_back = self._settings.lease, self._settings.poll, self.capabilities_for(route).hands_back
        return SQSConsumer(queue.client, queue.url, prefetch, lease=lease, poll=poll, hands_back=hands_back)

    def browse(self, route: Route) -> Browser:
        queue = self._queues.find(route.dead_letter)
        return SQSBrowser(queue, lease=self._settings.lease, canonical_name=self.canonical_name)

    def dead_letter_name(self, source: str, subscription: str | None) -> str:
        return _names.dead_letter_name(source, self._queues.prefix)

    def canonical_name(self, destination: str) -> str:
        with contextlib.suppress(ConfigurationError):  # Another writer's letter may name anything as its source.
            return self._queues.canonical_name(destination)
        return destination

    def explain(self, route: Route) -> Mapping[str, str]:
        source, dead = self._queues.find(route.source), self._queues.find(route.dead_letter)
        days = (dead.retention if dead else LONGEST_RETENTION) / 86400
        facts = {
            "source": self._describe(route.source, source),
            "retries": f"DelaySeconds, rounded up, in hops of at most {self.capabilities.longest_delay:g} s",
            "dead letters": f"{self._describe(route.dead_letter, dead)}; SQS deletes each after {days:.3g} days",
            "after a crash": f"messages return within {self._settings.lease} s, the visibility timeout",
        }
        if source and source.fifo:
            facts["retries"] = "only with redeliver_lambda: the message stays hidden at the head of its group"
        if source and (policy := source.attributes.get("RedrivePolicy")):
            redrive = json.loads(policy)
            facts["SQS's own redrive policy"] = (
                f"moves a copy to {redrive.get('deadLetterTargetArn')} after {redrive.get('maxReceiveCount')} "
                "receives, which only crashes and restarts add to"
            )
        return facts

    def exists(self, route: Route) -> bool | None:
        try:
            return bool(self._queues.find(route.source) or self._queues.find(route.dead_letter))
        except Denied:
            return None

    def sources(self) -> Sequence[tuple[str, str | None]] | None:
        if (names := self._queues.names()) is None:
            return None
        standard = {name for name in names if not name.endswith((_names.DEAD, _names.FIFO))}
        # A FIFO queue is a source only for Lambda, which makes its dead-letter queue.
        fifo = {name for name in names if name.endswith(_names.FIFO) and self.dead_letter_name(name, None) in names}
        return [(name, None) for name in sorted(standard | fifo)]

    def letters_elsewhere(self, route: Route) -> Finding | None:
        with contextlib.suppress(Denied):
            source = self._queues.find(route.source)
            if source and (policy := source.attributes.get("RedrivePolicy")):
                target = json.loads(policy)["deadLetterTargetArn"]
                name = self.canonical_name(target)
                if name != self.canonical_name(route.dead_letter) and (counts := self._counts(target)) != [0, 0, 0]:
                    # Many queues may share that one, so it proves nothing about a source that has its own.
                    sure = counts is not None and not self._queues.find(route.dead_letter)
                    detail = f"its redrive policy sends them to {name}"
                    return Finding("dead letters", "failed" if sure else "warning", detail)
        return None

    def stats(self, route: Route) -> Stats:
        ready, in_flight, waiting = self._counts(route.source) or (None, None, None)
        dead = self._counts(route.dead_letter)
        return Stats(ready=ready, in_flight=in_flight, waiting=waiting, dead=None if dead is None else sum(dead))

    def check(self, route: Route) -> Sequence[Finding]:
        source, dead = self._queues.find(route.source), self._queues.find(route.dead_letter)
        return list(_checks.findings(source, dead, self.capabilities.longest_delay))

    def close(self) -> None:
        self._queues.close()

    def _guard_fifo(self, route: Route, source: Queue) -> None:
        """A loop deletes each record that the guard returns from, and a retry here is the record itself."""
        raise _names.fifo_refusal(source.name)

    def _notes(self, route: Route) -> Notes:
        return Notes(self._queues.get(route.dead_letter, source=route.source), self._own_notes)

    def _keep_in_place(self, route: Route, copy: Outgoing) -> KeptInPlace | None:
        """Hide the original until it is due. The result is an error, since that alone keeps a loop from deleting it."""
        assert copy.original is not None
        queue, handle = self._queues.get(route.source), copy.original.receipt.handle
        if refused := queue.client.hide(queue.url, [handle.receipt], math.ceil(copy.delay)):
            _log.warning("a retry waits for the visibility timeout: %s", refused[0])  # Its note says when it is due.
        if not self._notes(route).keep(handle.id, copy.headers, copy.delay):
            # At its first delay for ever, it would soon use up the receives of the messages behind it.
            wait = min(2 ** (handle.receives or 1), _LONGEST_UNCOUNTED_WAIT)
            if wait > copy.delay:
                queue.client.hide(queue.url, [handle.receipt], wait)
        return KeptInPlace(
            f"the message leaves no room for its attempt count, so it waits in {queue.name} for its retry; "
            "do not delete it, and keep messages 2 KiB below the queue's MaximumMessageSize",
            at_fault="message",
        )

    def _describe(self, destination: str, queue: Queue | None) -> str:
        name = _names.parse(destination, self._queues.prefix).name
        kind = "FIFO" if name.endswith(_names.FIFO) else "standard"
        return f"{kind} queue {queue.url}" if queue else f"{kind} queue {name}, which does not exist yet"

    def _counts(self, destination: str) -> list[int] | None:
        """Visible, hidden and delayed."""
        try:
            queue = self._queues.find(destination)
        except Denied:
            return None
        if queue is None:
            return [0, 0, 0]
        return [int(queue.attributes[name]) for name in COUNTS] if queue.attributes.keys() >= set(COUNTS) else None
