"""Guesses the header names that a broker obeys. An adapter's own source is the best clue: it sets them for delays."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from redeliver.adapter import Header

_MOST_FROM_SOURCE = 1200
_STEMS = (
    "ack attempts bcc cc content-encoding content-length content-type correlation-id count dedup dedup-id "
    "deduplication-id delay deliver-after deliver-at deliver-at-time deliveries delivery-count destination due "
    "expiration expire expires expires-at expiry group group-id id key max-deliveries message-id msg-id not-before "
    "partition persistent priority queue receipt redelivered reply-to retries route routing-key schedule "
    "scheduled-time subscription timestamp topic ttl type visible-at"
)
_OF_KNOWN_BROKERS = (
    "AMQ_SCHEDULED_CRON AMQ_SCHEDULED_DELAY AMQ_SCHEDULED_REPEAT AWS.TraceHeader BCC CC DELAY DELAY_TIME JMSExpiration "
    "JMSPriority JMSXDeliveryCount JMSXGroupID KEYS Nats-Expected-Stream Nats-Msg-Id Nats-Rollup Nats-Schedule "
    "Nats-TTL REAL_TOPIC RECONSUMETIMES ScheduledEnqueueTimeUtc TAGS TimeToLive _AMQ_DUPL_ID _AMQ_LVQ_NAME "
    "_AMQ_SCHED_DELIVERY googclient_deliveryattempt x-death x-deduplication-header x-message-ttl "
    "x-opt-scheduled-enqueue-time"
)


def suspicious_names(factory: object) -> list[str]:
    names = _OF_KNOWN_BROKERS.split()
    for stem in _STEMS.split():
        names += (stem, f"x-{stem}", f"X-{stem.title()}", stem.replace("-", "_"))
    # Names with punctuation look most like headers, so they come first.
    found = sorted(set(_words_in_source(factory)), key=lambda word: (not re.search("[-.$]", word), word))
    names += found[:_MOST_FROM_SOURCE]
    return [name for name in dict.fromkeys(names) if not name.startswith(Header.PREFIX)]


def _words_in_source(factory: object) -> Iterator[str]:
    for path in _files_of(factory):
        with suppress(OSError, SyntaxError, ValueError):
            for node in ast.walk(ast.parse(Path(path).read_bytes())):
                if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
                    text = node.value if isinstance(node.value, str) else node.value.decode("latin-1")
                    if len(text.split()) <= 4:  # Anything longer is prose.
                        for word in re.findall(r"[A-Za-z_$@][\w.$-]{1,60}", text, re.ASCII):
                            yield f"{word}a" if word[-1] in "-_." else word


def _files_of(factory: object) -> set[str]:
    """The modules that define the adapter and its bases, and the loaded ones beside them in a package."""
    modules = {
        getattr(part, "__module__", "") for part in getattr(factory, "__mro__", [getattr(factory, "func", factory)])
    }
    modules = {name for name in modules if name.partition(".")[0] not in ("redeliver", *sys.stdlib_module_names)}
    packages = tuple(
        f"{package}." for name in modules if (package := getattr(sys.modules.get(name), "__package__", ""))
    )
    return {
        file
        for name, module in sys.modules.copy().items()
        if (name in modules or name.startswith(packages)) and (file := getattr(module, "__file__", None))
    }
