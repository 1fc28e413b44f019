"""Choosing letters: by their fields, and by a search for text."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

import attrs

from redeliver._letters.bodies import Body
from redeliver._letters.groups import Grouping, cause_of, group_name
from redeliver._letters.identity import earlier_id, mark_of
from redeliver._letters.json_form import readable
from redeliver._letters.search import find
from redeliver._message.records import DeadLetter


@attrs.define
class Misses:
    """The marks of letters that only `contains` kept out, and that the user may have meant."""

    unsearched: set[int] = attrs.Factory(set)
    in_other_case: set[int] = attrs.Factory(set)
    example: str | None = None
    """The id of one that is in another case."""


@attrs.frozen(kw_only=True)
class Filter:
    """All that is set must hold. A letter whose time is unknown matches no age."""

    ids: frozenset[str] = frozenset()
    earlier_ids: bool = True
    """Whether `ids` may be what earlier releases called the letters."""

    keys: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    error_types: Sequence[str] = ()
    reasons: frozenset[str] = frozenset()
    call_sites: Sequence[str] = ()
    contains: Sequence[str] = ()
    """Case matters, so that a listing shows just what a purge would take, and TEST leaves "latest" alone."""

    headers: Mapping[str, str | None] = attrs.Factory(dict)
    """With `None` any value will do."""

    before: datetime | None = None
    after: datetime | None = None

    def for_one_pass(self, misses: Misses | None = None) -> Callable[[DeadLetter], bool]:
        grouping, noted = Grouping(), misses or Misses()

        def is_in_a_group(letter: DeadLetter) -> bool:
            return not self.groups.isdisjoint((group_name(cause_of(letter)), group_name(grouping(letter))))

        def allows(letter: DeadLetter) -> bool:
            return (
                self._allows(letter)
                and (not self.groups or is_in_a_group(letter))
                and (not self.contains or self._has_texts(letter, noted))
            )

        return allows

    def _has_texts(self, letter: DeadLetter, misses: Misses) -> bool:
        body, error = Body.read(letter.message.body), letter.error_message or ""
        wanted = [text for text in self.contains if text.encode(errors="surrogateescape") not in body.data]
        found = {find(text, error, body) for text in wanted}
        if False in found:
            return False
        if None in found:
            misses.unsearched.add(mark_of(letter))
            return False
        if not all(find(text, error, body, match_case=True) for text in wanted):
            misses.in_other_case.add(mark_of(letter))
            misses.example = misses.example or letter.message.id
            return False
        return True

    def _allows(self, letter: DeadLetter) -> bool:
        message = letter.message
        if self.ids and message.id not in self.ids and not (self.earlier_ids and earlier_id(message) in self.ids):
            return False
        if self.keys and message.key not in self.keys:
            return False
        if self.reasons and letter.reason not in self.reasons:
            return False
        name = f".{letter.error_type}" if letter.error_type else ""
        if self.error_types and not any(name.endswith(f".{wanted}") for wanted in self.error_types):
            return False
        if self.call_sites and not any(_whole_words(site).search(letter.call_site or "") for site in self.call_sites):
            return False
        if not all(_has_header(letter, *header) for header in self.headers.items()):
            return False
        if letter.failed_at is None:
            return self.before is None and self.after is None
        return (self.before is None or letter.failed_at <= self.before) and (
            self.after is None or letter.failed_at >= self.after
        )


@functools.cache
def _whole_words(text: str) -> re.Pattern[str]:
    """So that bank.py:41 is neither bank.py:410 nor piggybank.py:41."""
    start = r"(?<!\w)" if re.match(r"[\w/]", text) else ""
    end = r"(?!\w)" if re.match(r"\w", text[-1]) else ""
    return re.compile(start + re.escape(text) + end)


def _has_header(letter: DeadLetter, name: str, wanted: str | None) -> bool:
    if name not in letter.message.headers:
        return False
    value = readable(letter.message.headers[name])
    return wanted in (None, str(value)) or (isinstance(value, bool) and wanted == str(value).lower())
