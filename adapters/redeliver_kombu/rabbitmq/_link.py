"""One connection, with one channel in use.

py-amqp speaks the methods. Messages and confirms bypass it, because its reader fails on a property that it can't
decode, and its writer changes the types of headers.
"""

from __future__ import annotations

import contextlib
import logging
import math
import re
import ssl
import struct
import threading
import time
from collections import deque
from types import TracebackType
from typing import Any

import amqp
from amqp.exceptions import AMQPError, ChannelError

from redeliver import AuthenticationError, BrokerUnavailable, ConfigurationError, RedeliverError
from redeliver_kombu.rabbitmq import _client
from redeliver_kombu.rabbitmq._settings import Node, Settings
from redeliver_kombu.rabbitmq._transport import Transport

log = logging.getLogger("redeliver.rabbitmq")

Content = tuple[bytes, bytes, bytes]
"""A message as it arrived: the payloads of its method frame and its header frame, and its body."""

MOST_BYTES, LONGEST_PAUSE, BREATH = 8 * 2**20, 1.0, 0.05
"""A consumer reads no more at a time, for no longer, and waits so long for the next part."""

_FRAME = struct.Struct(">BHI").unpack_from
_METHOD = struct.Struct(">HH").unpack_from
_CONFIRM = struct.Struct(">4xQB").unpack_from
_BODY_SIZE = struct.Struct(">4xQ").unpack_from
_HEARTBEAT = b"\x08\x00\x00\x00\x00\x00\x00\xce"
_WITH_CONTENT = frozenset([amqp.spec.Basic.Deliver, amqp.spec.Basic.GetOk, amqp.spec.Basic.Return])
_CONFIRMS = {amqp.spec.Basic.Ack: True, amqp.spec.Basic.Nack: False}
_SELDOM_AWAITED = (amqp.spec.Basic.QosOk, amqp.spec.Basic.ConsumeOk, amqp.spec.Basic.CancelOk)
_CLOSE_TIMEOUT = 2.0
_LONGEST_TICK = 7.5


class Link:
    """Use it inside `with`, which locks it, starts the time limit, and turns errors into the library's.

    An error that leaves the block ends the link. py-amqp would reopen the channel with its tags starting again at 1,
    and an old tag would then ack somebody else's message.
    """

    def __init__(self, settings: Settings, node: Node, role: str) -> None:
        self.inbox: deque[Content] = deque()
        self.confirms: list[tuple[int, bool, bool]] = []
        """Each has the number of a publish, whether it covers those before, and whether the broker took them."""
        self.started = self.cancelled = ""
        """The highest tags whose consume and whose cancel the broker has answered."""
        self.heard_at = -math.inf
        """When more than a heartbeat last arrived."""
        self.blocked: str | None = None
        """Why the broker has stopped reading from this connection."""
        self.found_empty = False
        """Whether a get has found its queue empty."""
        self.failure: RedeliverError | None = None
        self.timed_out = False
        self.transport = Transport(node, settings.connect_timeout)
        self._settings = settings
        self.node = node
        self._role = role
        self._lock = threading.RLock()  # It knows its owner, so a thread that is interrupted can let go of it.
        self._methods: deque[tuple[int, tuple[int, int], bytes]] = deque()
        self._unparsed = b""
        self._partial: tuple[bytes, bytes, int] = (b"", b"", 0)
        self._chunks: list[bytes] = []
        self._pings = 0
        self._open = False
        self._heartbeat = math.inf
        self.tick = _LONGEST_TICK
        """Seconds after which an idle link needs a call to `alive` or `poll`."""
        with self:
            self.allow(settings.connect_timeout)
            self._log_in(role)
            self.channel = self._connection.channel()
        self._open = True
        self._heartbeat = self._connection.heartbeat or math.inf
        self.tick = min(self._heartbeat / 4, _LONGEST_TICK)
        self.frame_max: int = self._connection.frame_max
        self.version = tuple(map(int, re.findall(r"\d+", str(self._connection.server_properties.get("version")))[:3]))

    def __enter__(self) -> Link:
        try:
            self._lock.acquire()
            if self.failure:
                raise type(self.failure)(*self.failure.args)
            self.allow(self._settings.confirm_timeout)
        except BaseException:
            self._unlock()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is not None:
                failure = self._fail(error)
                if isinstance(error, OSError | AMQPError | UnicodeError):  # The last is an impossible host name.
                    raise failure from None
        finally:
            self._lock.release()

    def allow(self, seconds: float) -> None:
        """Start the time limit for py-amqp's calls and for `wait` afresh."""
        self._allowed = seconds
        self._deadline = time.monotonic() + seconds

    def renew(self) -> None:
        """Start the same time limit again, after progress."""
        self.allow(self._allowed)

    def switch_channel(self) -> Any | None:
        """Go on with a new channel, if the broker allows another. Return the old one, which must stay quiet."""
        if len(self._connection.channels) > self._connection.channel_max:
            return None
        old, self.channel = self.channel, self._connection.channel()
        return old

    def poll(self, timeout: float) -> None:
        """Write, read, and wait up to `timeout` if there was nothing to read."""
        self._pump(timeout)
        while self._methods:
            _client.dispatch(self._connection, *self._methods.popleft())

    def flush(self) -> None:
        """Return when the socket has taken all that was written."""
        self.transport.flush()
        while self.transport.unsent:
            self.poll(0.01)

    def wait(self) -> None:
        """As `poll`, until the time limit."""
        self.poll(self._time_left())

    def inbox_size(self) -> int:
        return sum([len(body) for _, _, body in self.inbox])

    def catch_up(self) -> None:
        """Wait until the broker has dealt with all that was sent, unless many messages come before its answer."""
        until, most = time.monotonic() + LONGEST_PAUSE, self.transport.received + MOST_BYTES - self.inbox_size()
        _client.ping(self.channel)
        self._pings += 1
        while self._pings and self.transport.received < most and time.monotonic() < until:
            self.poll(BREATH)

    def alive(self) -> bool:
        """Catch up with the broker and send a heartbeat if one is due. A link that is in use does that by itself."""
        try:
            if self._lock.acquire(blocking=False) and not self.failure:
                self.allow(_CLOSE_TIMEOUT)
                self.poll(0)
                self.poll(0)  # The end of the stream shows only once the data before it is read.
        except (OSError, AMQPError) as error:
            log.warning("an idle connection (%s) has ended: %s", self._role, self._fail(error))
        finally:
            self._unlock()
        return not self.failure

    def close(self) -> None:
        with contextlib.suppress(RedeliverError), self:
            if not self.blocked:
                self.allow(_CLOSE_TIMEOUT)
                self._connection.close()
            raise BrokerUnavailable("the connection to RabbitMQ is closed")

    def _unlock(self) -> None:
        with contextlib.suppress(RuntimeError):  # This thread did not get it.
            self._lock.release()

    def _log_in(self, role: str) -> None:
        try:
            self._connection = _client.log_in(self._settings, self.node, role, self.transport, self._drain)
        except (OSError, UnicodeError):
            raise
        except (AttributeError, TypeError, ValueError, struct.error) as error:
            raise ConfigurationError(f"py-amqp can't use ssl or transport_options as given: {error}") from None

    def _time_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError(f"no answer in {self._allowed:g} s")
        return left

    def _drain(self, connection: Any) -> None:
        while not self._methods:
            self._pump(self._time_left())
        _client.dispatch(connection, *self._methods.popleft())

    def _pump(self, timeout: float) -> None:
        transport = self.transport
        heartbeat = self._heartbeat
        now = time.monotonic()
        if not transport.unsent and now - transport.last_write >= heartbeat / 4:
            transport.write(_HEARTBEAT)
        transport.flush()
        data = transport.read()
        if not data:
            if now - transport.last_read > 2 * heartbeat:
                raise TimeoutError(f"no heartbeat for {2 * heartbeat} s")
            if timeout > 0:
                transport.wait(min(timeout, self.tick))
                data = transport.read()
        if data:
            if data != _HEARTBEAT:
                self.heard_at = transport.last_read
            self._parse(self._unparsed + data)

    def _parse(self, data: bytes) -> None:
        position, size = 0, len(data)
        method, header, missing = self._partial
        chunks, deliver = self._chunks, self.inbox.append
        while position + 7 <= size:
            kind, channel, length = _FRAME(data, position)
            end = position + 7 + length
            if not 0 < kind <= 8 or (end < size and data[end] != 0xCE):
                raise ConnectionAbortedError("the answer is not AMQP 0-9-1")
            if end >= size:
                break
            payload = data[position + 7 : end]
            position = end + 1
            if kind == 3:
                missing -= length
                if missing:
                    chunks.append(payload)
                elif chunks:
                    deliver((method, header, b"".join([*chunks, payload])))
                    chunks.clear()
                else:
                    deliver((method, header, payload))
            elif kind == 2:
                header = payload
                (missing,) = _BODY_SIZE(payload)
                if not missing:
                    deliver((method, header, b""))
            elif kind == 1:
                name = _METHOD(payload)
                if name in _WITH_CONTENT:
                    method = payload
                else:
                    self._note(channel, name, payload)
        self._partial = (method, header, missing)
        self._unparsed = data[position:]

    def _note(self, channel: int, name: tuple[int, int], payload: bytes) -> None:
        if name in _CONFIRMS:
            number, flags = _CONFIRM(payload)
            self.confirms.append((number, bool(flags & 1), _CONFIRMS[name]))
        elif name == amqp.spec.Channel.FlowOk:
            self._pings -= 1
        elif name == amqp.spec.Basic.GetEmpty:
            self.found_empty = True
        elif name == amqp.spec.Connection.Blocked:
            self.blocked = payload[5:].decode(errors="replace")
            log.warning("RabbitMQ at %s blocks publishers, because it is %s", self.node, self.blocked)
        elif name == amqp.spec.Connection.Unblocked:
            log.info("RabbitMQ at %s takes messages again", self.node)
            self.blocked = None
        elif name not in _SELDOM_AWAITED or not self.channel.is_closing:  # Or py-amqp would log a warning.
            if name == amqp.spec.Basic.ConsumeOk:
                self.started = max(self.started, payload[5:].decode())
            elif name == amqp.spec.Basic.CancelOk:
                # The answer for a tag that has no consumer can overtake an earlier one.
                self.cancelled = max(self.cancelled, payload[5:].decode())
            self._methods.append((channel, name, payload))

    def _fail(self, error: BaseException) -> RedeliverError:
        self.timed_out = isinstance(error, TimeoutError)
        self.failure = self._translate(error)
        self.transport.close()
        self.inbox.clear()
        return self.failure

    def _translate(self, error: BaseException) -> RedeliverError:
        settings = self._settings
        broker = f"RabbitMQ at {self.node}"
        code = error.reply_code if isinstance(error, AMQPError) else None
        text = describe(error)
        if isinstance(error, amqp.ConsumerCancelled):
            return BrokerUnavailable(
                f"{broker} cancelled the consumer: its queue was deleted, its node is down, or it timed out"
            )
        if self._open:
            if code == 403:
                return AuthenticationError(f"{broker} said: {text}; grant the permission with rabbitmqctl")
            verb = "closed the channel" if isinstance(error, ChannelError) else "is out of reach"
            return BrokerUnavailable(f"{broker} {verb}: {text}")
        if code == 403 or "appropriate auth mechanism" in text:
            return AuthenticationError(
                f"{broker} refused the login of user {self.node.user!r}; check the credentials and auth_mechanism"
            )
        if code == 530 and "refused for user" in text:
            return AuthenticationError(f"{broker} said: {text}; grant it with rabbitmqctl set_permissions")
        if code == 530 and "not found" in text:
            return ConfigurationError(f"{broker} has no virtual host {settings.virtual_host!r}; check the URL's path")
        if isinstance(error, ssl.SSLCertVerificationError):
            return ConfigurationError(
                f"the certificate of {broker} is not trusted ({error.verify_message}); "
                "check the host name, or name its authority with ca_file"
            )
        if isinstance(error, ssl.SSLError) and re.search(r"ALERT_(\w*CERTIFICATE|UNKNOWN_CA)", text):
            return AuthenticationError(f"{broker} refused the client's certificate ({text}); check cert_file")
        scheme = "amqps" if settings.tls else "amqp"
        return BrokerUnavailable(f"can't connect to {broker} ({text}); check that it runs and serves {scheme}:// there")


def describe(error: BaseException) -> str:
    return str(getattr(error, "reply_text", None) or error) or type(error).__name__
