"""Reversible ways to carry headers and names that a broker would obey, damage or refuse."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from redeliver.adapter._headers import Header

_ESCAPED = f"{Header.PREFIX}escaped_"
_PACKED = f"{Header.PREFIX}packed_"
_DIGEST = 16


def escape_headers(headers: Mapping[str, Any], reserved: Collection[str], *, prefix: str = _ESCAPED) -> dict[str, Any]:
    """A copy in which each reserved name has the prefix. Users can't publish names that start with `Header.PREFIX`."""
    return {prefix + name if name in reserved else name: value for name, value in headers.items()}


def unescape_headers(stored: Mapping[str, Any], reserved: Collection[str], *, prefix: str = _ESCAPED) -> dict[str, Any]:
    """Undo `escape_headers`. What has a reserved name is the broker's own, and is left out."""
    headers = {}
    for name, value in stored.items():
        if name.startswith(prefix) and name[len(prefix) :] in reserved:
            headers[name[len(prefix) :]] = value
        elif name not in reserved:
            headers[name] = value
    return headers


def pack_headers(
    headers: Mapping[str, str], fits: Callable[[str, str], bool], *, prefix: str = _PACKED, piece: int = 4000
) -> dict[str, str]:
    """Keep each text header for which `fits(name, value)`, and carry the rest as JSON in printable ASCII.

    The JSON is cut into headers of `piece` characters, which are named by the prefix and a number from 0.
    """
    plain, rest = {}, {}
    for name, value in headers.items():
        if not name.startswith(prefix) and fits(name, value):
            plain[name] = value
        else:
            rest[name] = value
    # Brokers trim the spaces at the ends of a value, and a cut may fall next to any of them.
    whole = json.dumps(rest, separators=(",", ":")).replace("\x7f", r"\u007f") if rest else ""
    if any(" " in whole[at - 1 : at + 1] for at in range(piece, len(whole), piece)):
        whole = whole.replace(" ", r"\u0020")
    return plain | {f"{prefix}{at // piece}": whole[at : at + piece] for at in range(0, len(whole), piece)}


def unpack_headers(stored: Mapping[str, Any], *, prefix: str = _PACKED) -> dict[str, Any]:
    """Undo `pack_headers`. Pieces that can't be read stay as they are."""
    names = list(itertools.takewhile(stored.__contains__, (f"{prefix}{number}" for number in itertools.count())))
    try:
        rest = json.loads("".join(stored[name] for name in names)) if names else None
    except (RecursionError, TypeError, ValueError):
        rest = None
    headers = dict(stored)
    if isinstance(rest, dict) and all(isinstance(value, str) for value in rest.values()):
        for name in names:
            del headers[name]
        headers |= rest
    return headers


def encode_name(name: str, *, safe: str = "A-Za-z0-9-", escape: str = "_", longest: int | None = None) -> str:
    """A name of only the `safe` characters (a regular expression's class) and `escape`. Different names stay different.

    Each byte of any other character becomes `escape` and two hexadecimal digits. A result of over `longest` characters
    is cut and ends with a hash, and only such a name can't be decoded.
    """

    def spell(match: re.Match[str]) -> str:
        return "".join(f"{escape}{byte:02x}" for byte in match[0].encode(errors="surrogatepass"))

    encoded = re.sub(f"[^{safe}]|{re.escape(escape)}", spell, name)
    if longest is None or len(encoded) <= longest:
        return encoded
    ending = escape * 2 + hashlib.sha256(encoded.encode()).hexdigest()[:_DIGEST]
    if longest < len(ending):
        raise ValueError(f"longest must be at least {len(ending)}, to leave room for the hash")
    return encoded[: longest - len(ending)] + ending


def decode_name(encoded: str, *, escape: str = "_") -> str | None:
    """Undo `encode_name`. It gives `None` for a name that was cut, or whose escapes `encode_name` did not write."""
    first, *rest = encoded.split(escape)
    if not all(re.match("[0-9a-f]{2}", part) for part in rest):
        return None
    try:
        data = first.encode() + b"".join(bytes.fromhex(part[:2]) + part[2:].encode() for part in rest)
        return data.decode(errors="surrogatepass")
    except UnicodeError:
        return None
