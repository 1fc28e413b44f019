"""A body as formatted JSON, text or hex, the way back from the editor, and a stack trace in parts."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

SHOWN = 64 * 2**10
_SHOWN_AS_HEX = 8 * 2**10
_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*")(\s*:)?|\{\s*\}|\[\s*\]|[{}\[\],]|[^\s{}\[\],]+')
_DEEPEST = 24
_FRAME = re.compile(r'[ |]*File "(.*)", line (\d+), in (.*)')


def as_text(body: bytes) -> str | None:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return None
    return None if re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", text) else text


def json_mistake(body: bytes) -> str | None:
    try:
        json.loads(body.decode(), parse_int=str, parse_float=str)
    except (ValueError, RecursionError) as error:
        return str(error)
    return None


def views_of(body: bytes) -> list[str]:
    """The ways to show this body, the best first."""
    if as_text(body) is None:
        return ["hex", "text"]
    return ["json", "text", "hex"] if len(body) <= SHOWN and json_mistake(body) is None else ["text", "hex"]


def pieces(body: bytes, view: str) -> tuple[list[tuple[str, str]], int]:
    """Each piece's style and text, and how many of the bytes they cover."""
    if view == "json":
        return list(_json(body.decode())), len(body)
    if view == "hex":
        return list(_hex(body[:_SHOWN_AS_HEX])), min(len(body), _SHOWN_AS_HEX)
    return [("", body[:SHOWN].decode(errors="backslashreplace").replace("\r\n", "\n"))], min(len(body), SHOWN)


def _json(text: str) -> Iterator[tuple[str, str]]:
    """Only white space changes. Parsing and printing would round numbers and drop repeated keys."""
    depth = 0
    for match in _TOKEN.finditer(text):
        token = match[0]
        if match[2]:
            yield "key", match[1]
            yield "", ": "
        elif token in ("{", "[", ",", "]", "}"):
            depth += (token in "{[") - (token in "]}")
            line = "\n" + "  " * min(depth, _DEEPEST)
            yield "", line + token if token in "]}" else token + line
        elif token[0] in "{[":
            yield "", token[0] + token[-1]
        else:
            yield "string" if match[1] else "literal", token


def _hex(body: bytes) -> Iterator[tuple[str, str]]:
    for offset in range(0, len(body), 16):
        row = body[offset : offset + 16]
        yield "faint", f"{offset:06x}  "
        yield "", f"{row.hex(' '):<49}"
        yield "string", "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row) + "\n"


def editable(body: bytes) -> tuple[str, str]:
    """The editor's mode and text. A browser rewrites line ends, so a body with mixed ones is edited as hex."""
    text = as_text(body)
    if text is not None and "\r" not in text:
        return "text", text
    if text is not None and text.count("\r") == text.count("\n") == text.count("\r\n"):
        return "crlf", text
    return "hex", "\n".join(body[offset : offset + 16].hex(" ") for offset in range(0, len(body), 16))


def from_editor(mode: str, text: str) -> bytes:
    """Raises `ValueError` for what is not hex."""
    if mode == "hex":
        return bytes.fromhex(text)
    return text.replace("\r\n", "\n").replace("\n", "\r\n" if mode == "crlf" else "\n").encode()


def frames(traceback: str, call_site: str | None) -> list[tuple[str, str]]:
    """The trace in parts, each with its style. The last frame at the call site is the marked one."""
    parts: list[tuple[str, str]] = []
    marked = None
    for line in traceback.splitlines():
        if frame := _FRAME.fullmatch(line):
            if f"{frame[1]}:{frame[2]} in {frame[3]}" == call_site:
                marked = len(parts)
            parts.append(("frame", line))
        elif parts and parts[-1][0] == "frame" and re.match(r"[ |]*    ", line):
            parts[-1] = ("frame", f"{parts[-1][1]}\n{line}")
        else:
            parts.append(("", line))
    if marked is not None:
        parts[marked] = ("site", parts[marked][1])
    return parts
