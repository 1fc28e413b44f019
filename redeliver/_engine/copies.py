"""Builds the retry or the dead letter for a job, with the error cut to fit the broker."""

from __future__ import annotations

import functools
import socket

from redeliver import _wire
from redeliver._engine.job import Job
from redeliver._engine.outcomes import Copied, GiveUp, RetryLater, Wait
from redeliver._error_text import clean
from redeliver.adapter import Capabilities, Header, Outgoing, Route

MOST_SHRINKS = 2
_SLACK = 1024  # For the broker's framing and the adapter's own properties.

_host = functools.cache(socket.gethostname)


def make_copy(
    job: Job, outcome: Copied, route: Route, capabilities: Capabilities, *, shrink: int, trace_retries: bool
) -> Outgoing:
    """`shrink` is how often the broker has found this copy too large."""
    message, before = job.message, job.delivery.headers
    copy = _wire.copy_of(job.delivery, message)
    headers = copy.headers
    if Header.REDRIVE in before:
        headers[Header.REDRIVE] = clean(_wire.text(before[Header.REDRIVE]) or "", 64)
    failures = message.attempt - 1 if isinstance(outcome, Wait) else message.attempt
    since = job.failing_since() if isinstance(outcome, Wait) else outcome.first_failed_at
    if failures:
        headers[Header.FAILURES] = str(failures)
    if since is not None:
        headers[Header.FIRST_FAILED_AT] = _wire.millis(since)
    texts: dict[str, str | None]
    match outcome:
        case Wait():
            if (deferred_at := outcome.deferred_at or job.deferred_since()) is not None:
                headers[Header.DEFERRED_AT] = _wire.millis(deferred_at)
            if outcome.flag:
                headers[Header.SUSPECT] = _wire.millis(outcome.at)
            trace = _wire.text(before.get(Header.TRACEBACK)) if failures else None
            texts = {Header.ERROR: message.last_error, Header.TRACEBACK: trace}
        case RetryLater(error=error):
            texts = {Header.ERROR: error.summary, Header.TRACEBACK: error.traceback if trace_retries else None}
        case GiveUp(error=error):
            headers[Header.SOURCE] = route.source
            if route.subscription is not None:
                headers[Header.SUBSCRIPTION] = route.subscription
            headers[Header.REASON] = outcome.reason
            headers[Header.FAILED_AT] = _wire.millis(outcome.at)
            headers[Header.ERROR_TYPE] = error.type
            texts = {
                Header.HOST: _host(),
                Header.CALL_SITE: error.call_site,
                Header.ERROR_MESSAGE: error.message,
                Header.ERROR: error.summary,
                Header.TRACEBACK: error.traceback,
            }
    if not isinstance(outcome, GiveUp):
        longest = capabilities.longest_delay if capabilities.delays else 0.0
        _wire.set_delay(copy, outcome.delay.total_seconds(), outcome.at, longest)
    _add_what_fits(copy, texts, capabilities, shrink)
    return copy


def _add_what_fits(copy: Outgoing, texts: dict[str, str | None], capabilities: Capabilities, shrink: int) -> None:
    if shrink >= MOST_SHRINKS:
        return
    room = min(capabilities.max_headers_size, capabilities.max_message_size - len(copy.body))
    room -= _wire.headers_size(copy.headers) + _SLACK
    if shrink:
        room = min(room, 1024)
    wanted = [(name, text) for name, text in texts.items() if text is not None]
    for index, (name, text) in enumerate(wanted):
        share = room // (len(wanted) - index) - len(name)
        if share > 0:
            copy.headers[name] = fitted = clean(text, min(share, capabilities.max_header_size))
            room -= len(name) + _wire.size_of(fitted)
