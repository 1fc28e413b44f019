"""Numbers, times and other people's text, as the pages show them."""

from __future__ import annotations

import re
import time
from datetime import UTC, datetime, timedelta

from redeliver import RedeliverError
from redeliver.adapter import hide_password

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{0,40}://\S{1,2000}")
_LOGIN = re.compile(r"""(://[^\s:/@"']{0,128}:)[^\s"']{1,256}@""")
_SETTING = re.compile(r"""((?:password|passwd|pwd|secret|token)=)[^\s&;,)"']+""", re.IGNORECASE)
_SECRET_NAME = re.compile(r"authorization|cookie|passw|secret|api.?key|(?:access|auth|session).?token", re.IGNORECASE)
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def presentable(text: str) -> str:
    """Hide passwords, and spell out the invisible characters with which one text could pass for another."""
    text = _SETTING.sub(r"\1***", _LOGIN.sub(r"\1***@", text))
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def field(name: object, value: object) -> tuple[str, str]:
    """A header or a property."""
    if _SECRET_NAME.search(str(name)):
        return str(name), "***"
    return str(name), value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def explain(error: BaseException) -> str:
    text = str(error) if isinstance(error, RedeliverError) else f"{type(error).__name__}: {error}"
    return _URL.sub(lambda url: url[0] if "***" in url[0] else hide_password(url[0]), text)


def number(count: int) -> str:
    return f"{count:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(count: int) -> str:
    if count < 1024:
        return counted(count, "byte")
    return f"{count / 2**10:.1f} KiB" if count < 2**20 else f"{count / 2**20:.1f} MiB"


def moment(seconds: float | None, layout: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    if seconds is None:
        return "unknown"
    return datetime.fromtimestamp(min(max(seconds, 0), 253_402_214_400), UTC).strftime(layout)


def span(duration: timedelta | float, parts: int = 2) -> str:
    """The largest units, as in 2h 30m."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if seconds < 60:
        return f"{seconds * 1000:.3g}ms" if 0 < seconds < 1 else f"{seconds:.3g}s"
    words, rest = [], round(seconds)
    for unit, length in [pair for pair in _UNITS if pair[1] <= rest][:parts]:
        count, rest = divmod(rest, length)
        words += [f"{count}{unit}"] * bool(count)
    return " ".join(words)


def ago(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    age = int(time.time() - seconds)
    if age < -60:
        return moment(seconds)
    return "just now" if age < 5 else f"{span(age, 1)} ago"
