"""What an operator's action sends: a redriven letter, an edited one, or one from a file."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any

import attrs

from redeliver._errors import ConfigurationError, MessageTooLarge
from redeliver._letters.identity import is_unnamed, name_of
from redeliver._letters.json_form import readable
from redeliver._letters.saved_file import Saved
from redeliver._message import properties as _properties
from redeliver._message import wire
from redeliver._message.copies import what_fits
from redeliver._message.error_text import clean
from redeliver._message.records import DeadLetter, Message
from redeliver._shared import outgoing
from redeliver.adapter import Capabilities, Delivery, Header, Outgoing, Route

_CORE_HEADERS = {value for name, value in vars(Header).items() if name.isupper()}


def read(delivery: Delivery) -> DeadLetter:
    """A letter with no id is named after its content, so that the next pass knows it by the same name."""
    letter = wire.read_dead_letter(delivery)
    if letter.message.id_is_stable or wire.text(delivery.headers.get(Header.ID)):
        return letter
    name = name_of(letter, adapter_headers(delivery.headers))
    return attrs.evolve(letter, message=attrs.evolve(letter.message, id=name))


def _identity(message: Message) -> str:
    """Equal contents share a name but are different messages, and a handler must not take one for a repeat."""
    return wire.new_id() if not message.id or is_unnamed(message) else message.id


def redriven(delivery: Delivery, letter: DeadLetter) -> Outgoing:
    message = letter.message
    copy = wire.copy_of(delivery, message if message.id_is_stable else attrs.evolve(message, id=_identity(message)))
    copy.headers[Header.REDRIVES] = str(letter.redrives + 1)
    if letter.history:  # There is room, since the letter had its error too.
        copy.headers[Header.HISTORY] = wire.history_header(wire.history_of(letter))
    return copy


def edited(delivery: Delivery, letter: DeadLetter, new: object, capabilities: Capabilities, now: float) -> Outgoing:
    if not isinstance(new, Message):
        raise ConfigurationError(
            f"edit must return a Message, not {type(new).__name__}; use attrs.evolve(letter.message, body=...)"
        )
    old, copy = read(delivery).message, redriven(delivery, letter)  # Read again: `edit` may change headers in place.
    # Only what changed is checked, since another producer's message may hold what `publish` would refuse.
    headers = {name: value for name, value in new.headers.items() if (name, value) not in old.headers.items()}
    fields = {name: value for name, value in new.properties.items() if (name, value) not in old.properties.items()}
    key = None if new.key == old.key else new.key
    content_type = None if new.content_type == old.content_type else new.content_type
    if fields:
        fields = _properties.writable(old.properties, capabilities.properties) | fields
    checked = outgoing.prepare(capabilities, new.body, headers, key, None, content_type, fields or None)
    same = (checked.body, new.headers, new.key, new.content_type) == (old.body, old.headers, old.key, old.content_type)
    if same and not fields:
        return copy

    dropped = {name for name in old.headers if name not in new.headers}
    dropped |= {
        name for name, value in ((Header.KEY, new.key), (Header.CONTENT_TYPE, new.content_type)) if value is None
    }
    merged = {name: value for name, value in copy.headers.items() if name not in dropped} | checked.headers
    merged |= {Header.ID: copy.id, Header.EDITED_AT: wire.millis(now)}
    if wire.room_beside(checked.body, merged, capabilities) < 0:
        merged.pop(Header.HISTORY, None)
    return Outgoing(checked.body, merged, copy.id, new.key, new.content_type, 0.0, delivery, checked.properties)


def adapter_headers(headers: Mapping[Any, Any]) -> dict[str, str]:
    own = (name for name in headers if str(name).startswith(Header.PREFIX) and name not in _CORE_HEADERS)
    return {name: _as_text(headers[name]) for name in own}


def restored(saved: Saved, route: Route, capabilities: Capabilities) -> Outgoing:
    """The letter as a worker of this route would have stored it. One that named no source still names none."""
    letter, message = saved.letter, saved.letter.message
    headers = wire.user_headers(message.headers) | adapter_headers(saved.adapter_headers)
    if not capabilities.typed_headers:
        headers = {name: _as_text(value) for name, value in headers.items()}
    native, other = _properties.split(
        _properties.writable(message.properties, capabilities.properties), capabilities.properties
    )
    times = {
        Header.FIRST_FAILED_AT: letter.first_failed_at,
        Header.FAILED_AT: letter.failed_at,
        Header.EDITED_AT: message.edited_at,
    }
    facts = {
        Header.MADE_UP_ID: None if message.id_is_stable and message.id else "1",
        Header.KEY: message.key,
        Header.CONTENT_TYPE: message.content_type,
        Header.PROPERTIES: other,
        Header.SOURCE: None if message.source is None else route.source,
        Header.SUBSCRIPTION: None if message.source is None else route.subscription,
        Header.REASON: None if letter.reason == "unknown" else letter.reason,
        Header.FAILURES: None if letter.attempts is None else str(letter.attempts),
        Header.REDRIVES: str(letter.redrives) if letter.redrives else None,
        **{name: str(round(time.timestamp() * 1000)) for name, time in times.items() if time is not None},
    }
    headers |= {name: clean(value, 8192) for name, value in facts.items() if value is not None}
    headers |= wire.id_headers(_identity(message))

    room = wire.room_beside(message.body, headers, capabilities)
    if room < -wire.FRAMING or any(wire.size_of(value) > capabilities.max_header_size for value in headers.values()):
        raise MessageTooLarge(
            f"the letter {message.id} is over this broker's size limits; take it out of the file, and lower its count"
        )
    texts = {
        Header.ERROR_TYPE: letter.error_type,
        Header.HOST: letter.host,
        Header.CALL_SITE: letter.call_site,
        Header.ERROR_MESSAGE: letter.error_message,
        Header.ERROR: message.last_error,
        Header.TRACEBACK: letter.traceback,
    }
    headers |= what_fits(texts, wire.history_of(letter), room, capabilities)
    return Outgoing(message.body, headers, headers[Header.ID], message.key, message.content_type, properties=native)


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    shown = readable(value)
    return shown if isinstance(shown, str) else json.dumps(shown)
