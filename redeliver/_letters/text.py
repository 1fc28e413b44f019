"""Makes other people's text safe to show, in a terminal or on a page."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections.abc import Callable

from redeliver._errors import RedeliverError
from redeliver._letters.masking import Mask
from redeliver._shared.urls import hide_password

RIGHT_TO_LEFT = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"

# Python calls these unprintable. A joiner or a mark is at home only beside the scripts that need it.
_PART_OF_WRITING = re.compile(
    "([\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]"  # Spaces.
    "|(?<=[^\x00-\u058f\u2000-\u206f])[\u200b-\u200d]"
    f"|(?<={RIGHT_TO_LEFT})[\u061c\u200e\u200f]|[\u061c\u200e\u200f](?={RIGHT_TO_LEFT})"
    "|\U0001f3f4[\U000e0061-\U000e007a]{4,6}\U000e007f"  # The flag of a region.
    "|[\U0001f300-\U0001faff\U00020000-\U0003fffd])"  # Emoji and ideographs that are newer than this Python.
)
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,40}://\S+")
_CREDENTIALS = re.compile(r"[^\s:@]*:.*@", re.DOTALL)


def _as_python_does(char: str) -> str:
    return ascii(char)[1:-1]


def plain(text: str, *, keep: str = "", spell: Callable[[str], str] = _as_python_does) -> str:
    """Spell out what could drive a terminal, reorder a line or hide in it, except the characters in `keep`."""
    if text.isprintable():
        return text
    parts = _PART_OF_WRITING.split(text)
    parts[::2] = [exact(part, keep=keep, spell=spell) for part in parts[::2]]
    return "".join(parts)


def exact(text: str, *, keep: str = "", spell: Callable[[str], str] = _as_python_does) -> str:
    """Spell out all that can't be seen, even a no-break space."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else spell(char) for char in text)


def conceal(text: str, *urls: str) -> str:
    """Hide the password in any URL. Those that the user gave are found whole, even with spaces or with no scheme."""
    for given in (*urls, os.environ.get("REDELIVER_BROKER", ""), *sys.argv[1:]):
        if given.startswith("-"):
            given = given.partition("=")[2]
        if "://" in given or _CREDENTIALS.match(given):
            hidden = hide_password(given)
            for spelling in (given, repr(given)[1:-1], given.replace("//", "/")):  # The last is what Path makes of it.
                if hidden != given:
                    text = text.replace(spelling, hidden)
    return _URL.sub(lambda url: url[0] if "***" in url[0] else hide_password(url[0]), text)


def presentable(text: str, mask: Mask | None = None) -> str:
    """A letter's own text, with its passwords hidden."""
    return plain((mask or Mask())(text), keep="\n\t")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def source_name(source: str, subscription: str | None) -> str:
    return source if subscription is None else f"{source} (subscription {subscription})"


def explain_safely(error: BaseException) -> str:
    return conceal(explain_error(error))


def explain_error(error: BaseException) -> str:
    """One line for an error. The library's own name the cause and the cure; any other needs its type."""
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    text = str(error) if isinstance(error, RedeliverError) else f"{type(error).__name__}: {error}"
    return re.sub(r"\s*\n\s*", " ", text).removesuffix(": ")


class SafeFormatter(logging.Formatter):
    """Log lines quote messages and errors too."""

    def __init__(self, layout: str, *urls: str, tracebacks: bool) -> None:
        super().__init__(layout)
        self._urls = urls
        self._tracebacks = tracebacks

    def format(self, record: logging.LogRecord) -> str:
        record.message = record.getMessage()
        record.asctime = self.formatTime(record)
        text = self.formatMessage(record)
        if self._tracebacks and (record.exc_info or record.exc_text):
            text += "\n" + (record.exc_text or self.formatException(record.exc_info or (None, None, None)))
        # Further lines are indented, so that none can pass for a record of its own.
        return plain(conceal(text, *self._urls), keep="\n").replace("\n", "\n    ")
