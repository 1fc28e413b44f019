"""What `status` and the console's first page share: brokers' names, counts that mislead, the worst source."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from redeliver._errors import AuthenticationError, ConfigurationError, RedeliverError
from redeliver._letters.text import source_name
from redeliver._letters.view import DeadLetters
from redeliver._shared import hints
from redeliver._shared.urls import hide_password
from redeliver.adapter import Finding, Route, Stats


class _Broker(Protocol):
    @property
    def url(self) -> str: ...
    def sources(self) -> list[tuple[str, str | None]]: ...


def broker_names(urls: Iterable[str]) -> list[str]:
    """A different name for each, with no password. It has the user and the settings only if those tell two apart."""
    full = [hide_password(url) for url in urls]
    short = [re.sub(r"(?<=://)[^/;]*@", "", url.partition("?")[0]) for url in full]
    seen: Counter[str] = Counter()
    names = []
    for brief, whole in zip(short, full, strict=True):
        seen[name := brief if short.count(brief) == 1 else whole] += 1
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


def trouble(stats: Stats | None) -> tuple[int, ...]:
    """A key that sorts the worst first. `None` is a source that could not be counted, which may be the worst of all.

    Then come the most dead letters, an unknown number of them, the most retries and the longest queue.
    """
    if stats is None:
        return (0,)
    return 1, -(stats.dead or 0), stats.dead is not None, -(stats.waiting or 0), -(stats.ready or 0)


def explain_unknown(broker: _Broker, source: str, subscription: str | None) -> str:
    """What to say when `DeadLetters.exists()` is false. The counts of such a source are zeros that mean nothing."""
    known = listed(broker)
    if others := [other for name, other in known if name == source]:
        flags = [f"pass --subscription {name}" if name else "leave out --subscription" for name in others[:5]]
        cure = " or ".join(flags)
    elif nearest := hints.nearest(source, [name for name, _ in known]):
        cure = f"did you mean {nearest}?"
    else:
        cure = "check the name, and use the workers' --broker, --subscription and --policy"
    return f"the source {source_name(source, subscription)} is unknown to {broker.url}; {cure}"


def letters_elsewhere(letters: DeadLetters) -> Finding | None:
    """Why a count of 0 dead letters may be wrong. If it has "failed", the count is unknown."""
    # An adapter that wraps another need not be a subclass.
    ask: Callable[[Route], Finding | None] = getattr(letters._adapter, "letters_elsewhere", lambda route: None)
    try:
        return ask(letters._route)
    except AuthenticationError:  # A user may be allowed to count, and not to look around.
        return None
    except RedeliverError as error:
        return Finding("dead letters", "warning", f"other places could not be checked ({error})", "try again")


def explain_doubt(source: object, sign: Finding) -> str:
    cure = "to count another place, pass the workers' --app or --policy, or a policy whose dead_letter names it"
    state = "is unknown" if sign.status == "failed" else "may not be 0"
    return f"the number of dead letters of {source} {state}: {sign.detail}; {sign.cure or cure}"


def doubt_about_zero(letters: DeadLetters) -> str | None:
    """Why a page must not give the all-clear for a count of 0, if it must not."""
    sign = letters_elsewhere(letters)
    return explain_doubt(letters._route.source, sign) if sign else None


def listed(broker: _Broker) -> list[tuple[str, str | None]]:
    """Empty if the broker can't or won't list its sources."""
    try:
        return broker.sources()
    except (ConfigurationError, AuthenticationError):
        return []
