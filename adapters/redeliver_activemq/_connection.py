"""One STOMP session: stomp.py's protocol on this package's stream and parser."""

from __future__ import annotations

import collections
import contextlib
import itertools
import logging
import os
import re
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import attrs

from redeliver import AuthenticationError, BrokerUnavailable, ConfigurationError, RedeliverError
from redeliver_activemq._frames import Frame, NotStomp, Parser
from redeliver_activemq._log import tell
from redeliver_activemq._names import Destination
from redeliver_activemq._settings import Settings
from redeliver_activemq._stomp import Outbox, agree_heartbeats
from redeliver_activemq._stream import Heartbeats, Stream

NOT_STORED = "AMQ339011"
"""Artemis's answer to a send that fails, whatever the cause."""
_ACKED = "acked"
_DENIED = re.compile(r"not authorized|password is invalid|SecurityException|Security Error|AMQ229(03[12]|213)")


class Refused(BrokerUnavailable):
    """The broker answered with an ERROR frame."""


class HungUp(BrokerUnavailable):
    """The broker closed the connection, and gave no reason."""


class Connection:
    """For one thread at a time. Its methods raise `BrokerUnavailable` or `AuthenticationError`."""

    def __init__(self, settings: Settings, address: tuple[str, int], heartbeats: Heartbeats | None) -> None:
        self.settings = settings
        self.address = address
        self.name = f"[{address[0]}]:{address[1]}" if ":" in address[0] else f"{address[0]}:{address[1]}"
        self.messages: collections.deque[Frame] = collections.deque()
        self.answers: dict[str, Frame] = {}
        """RECEIPT and ERROR frames by the receipt that they answer."""
        self.serials = itertools.count(1)
        self._parser = Parser()
        self._outbox = Outbox(address)
        self._protocol = self._outbox.protocol
        self._heartbeats = heartbeats
        self._unconfirmed_acks = 0
        self._failure: RedeliverError | None = None
        self._failure_raised = False
        self._longest_silence: float | None = None
        self._ended: collections.deque[str] = collections.deque(maxlen=100)
        """Artemis may still send a subscription's messages after it has confirmed the end, and has put them back."""
        self.artemis = False
        try:
            self.stream = Stream(*address, settings.tls, settings.connect_timeout, self._sort)
        except ssl.SSLCertVerificationError as error:
            cure = "pass its authority's certificate as ca_file, and use a host name that the certificate lists"
            raise ConfigurationError(f"{self.name} is not trusted ({error.verify_message}); {cure}") from None
        except (OSError, UnicodeError) as error:  # The latter is for a host name that IDNA can't encode.
            raise BrokerUnavailable(f"{self.name}: {getattr(error, 'strerror', None) or error}") from None
        try:
            self.server, self.session = self._log_in()
        except BaseException:
            self.abandon()
            raise
        self.scheduler: bool | None = None
        """Whether the broker was seen to run its scheduler. That can't change while the connection lasts."""
        self.artemis = self.server.startswith("ActiveMQ-Artemis/")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def subscribe(
        self, destination: str, headers: Mapping[str, str] | None = None, *, ack: str = "auto", wait: bool = True
    ) -> str:
        """Returns the subscription's id, once the broker has confirmed it. Or else it goes with the next frame."""
        subscription, receipt = str(next(self.serials)), str(next(self.serials))
        self._protocol.subscribe(destination, subscription, ack, dict(headers or {}), receipt=receipt if wait else None)
        if wait:
            self._confirm(receipt)
        return subscription

    def attach(
        self, queue: Destination, window: int, selector: str | None = None, *, priority: int = 0, wait: bool = True
    ) -> str:
        """Subscribe for messages that are acked one by one. The window is in messages, but on Artemis in bytes.

        On Classic, a subscription gets only what those of a higher `priority` have no room for.
        """
        if self.artemis:
            headers = {"subscription-type": queue.routing(), "consumer-window-size": str(window)}
        else:
            headers = {"activemq.prefetchSize": str(window)}
        if priority:
            headers["activemq.priority"] = str(priority)
        if selector:
            headers["selector"] = selector
        return self.subscribe(queue.wire(self.artemis), headers, ack="client-individual", wait=wait)

    def unsubscribe(self, subscription: str, timeout: float | None = None, *, drop_all: bool = False) -> None:
        """The subscription's unacked messages go back to the broker, those in `messages` too.

        With `drop_all` the other subscriptions are about to end as well, so their messages need not be kept.
        """
        timeout = timeout or self.settings.timeout
        # Artemis frees the subscription's groups at once, but puts its messages back only when its acks are on disk.
        # Meanwhile another worker would get a key's later messages.
        deadline = time.monotonic() + timeout
        while self._unconfirmed_acks:
            self._read_until(deadline)
        receipt = str(next(self.serials))
        self._protocol.unsubscribe(subscription, receipt=receipt)
        deadline = self._send(timeout)
        while True:
            # Dropped as they come, because a listing may have a whole queue on its way here.
            others = [each for each in self.messages if not drop_all and each.raw.get("subscription") != subscription]
            if len(others) < len(self.messages):
                deadline = time.monotonic() + timeout
            self.messages.clear()
            self.messages.extend(others)
            if receipt in self.answers:
                break
            self._read_until(deadline)
        self._ended.append(subscription)
        self._answer(receipt, deadline)

    def unsubscribe_unused(self, subscription: str) -> None:
        """End one that never had a message. That goes with the next frame, and costs no round trip."""
        self._protocol.unsubscribe(subscription)

    def request(self, command: str, headers: Mapping[str, str], body: bytes = b"") -> None:
        """Send any frame and wait for its receipt. The headers are plain text, not yet escaped."""
        receipt = str(next(self.serials))
        self._protocol.send_frame(command, {**headers, "receipt": receipt}, body)
        self._confirm(receipt)

    def encode_send(self, headers: dict[str, str], body: bytes) -> bytes:
        """A SEND frame for `write`."""
        self._protocol.send(headers["destination"], body, headers=headers)
        return self._outbox.take()

    def settle(self, frames: Iterable[Frame], *, failed: bool = False) -> None:
        """ACK these messages in one write, or NACK them."""
        # On Artemis a producer's header can replace `ack`, which is the same as the message's id.
        name = "message-id" if self.artemis else "ack"
        answer = self._protocol.nack if failed else self._protocol.ack
        ids = [frame.get(name) for frame in frames]
        for ack_id in ids[:-1]:
            answer(ack_id)
        if ids:
            answer(ids[-1], receipt=_ACKED if self.artemis else None)
            self._unconfirmed_acks += self.artemis
        self.write(self._outbox.take())

    def await_answers(self, count: int) -> None:
        """Wait until `answers` has this many, for as long as they keep coming."""
        while (have := len(self.answers)) < count:
            deadline = time.monotonic() + self.settings.timeout
            while len(self.answers) == have:
                self._read_until(deadline)

    def next_message(self, timeout: float) -> Frame | None:
        deadline = time.monotonic() + timeout
        while True:
            if self.messages:
                return self.messages.popleft()
            remaining = deadline - time.monotonic()
            if not self.read(remaining) and remaining <= 0:
                return None

    def write(self, frames: bytes) -> None:
        self._check()
        try:
            self.stream.write(frames, self.settings.timeout)
        except OSError as error:
            with contextlib.suppress(OSError):
                while self.stream.read(0):  # The broker may have sent receipts and a reason before it hung up.
                    pass
            raise self._broken(error) from None

    def read(self, timeout: float) -> bool:
        """Sort some input into `messages` and `answers`. Return False if there was none."""
        self._check()
        try:
            if self.stream.read(timeout):
                return True
        except OSError as error:
            raise self._broken(error) from None
        if not self.artemis and self._parser.wants_marker():  # With a small window, nothing else may follow it.
            marker = self._parser.marker
            self._protocol.send_frame("BEGIN", {"transaction": marker})
            self._protocol.send_frame("ABORT", {"transaction": marker, "receipt": marker})
            self.write(self._outbox.take())
        if self._longest_silence and time.monotonic() - self.stream.heard_at > self._longest_silence:
            raise self._lost(f"it sent no heartbeat for {self._longest_silence:g} s")
        return False

    def refusal(self, frame: Frame) -> RedeliverError:
        """What an ERROR frame means."""
        detail = frame.body[:2000].decode("utf-8", "replace").partition("\n")[0]
        text = frame.get("message") or detail
        denied = _DENIED.search(f"{text} {detail}")
        if text.startswith(NOT_STORED):  # The rest is a dump of the message, with its headers and without the cause.
            text = f"{NOT_STORED} the message was not stored; its address or the disk may be full: see the broker's log"
        elif text.startswith("consumer with ID"):  # The rest is a dump of the consumer.
            text = "it has closed this consumer, because its queue was deleted or an operator asked for that"
        if self.settings.password:
            text = text.replace(self.settings.password, "***")
        text = " ".join(text.split())[:400]
        if denied:
            return AuthenticationError(f"{self.name} said: {text} (check the user, the password and their permissions)")
        return Refused(f"{self.name} said: {text}")

    def close(self, *, wait: bool = True) -> None:
        """Wait briefly until the broker has read everything, and hang up. It never fails."""
        try:
            with self.leaving():
                self._check()
                self._protocol.send_frame("DISCONNECT", {"receipt": "bye"} if wait else {})
                deadline = self._send(self.settings.connect_timeout)
                if wait:
                    self._answer("bye", deadline)
        finally:
            self.abandon()

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        """Logs a failure of the last steps, unless a caller has had it already. It may be the refusal of an ack."""
        known = self._failure_raised
        try:
            yield
        except RedeliverError as error:
            if not known:
                level = logging.WARNING if isinstance(error, Refused | AuthenticationError) else logging.INFO
                tell(f"the connection to {self.name} did not end cleanly", error, level)

    def abandon(self) -> None:
        if self._failure and not self._failure_raised:
            tell(f"the connection to {self.name} ended with an error", self._failure)
        self._lost("it was closed")
        if self._heartbeats:
            self._heartbeats.discard(self.stream)
        self.stream.close()

    def _log_in(self) -> tuple[str, str]:
        settings, heartbeats = self.settings, self._heartbeats
        period = round(settings.heartbeat * 1000)
        offer = (period, period // 3) if heartbeats else (0, 0)
        self._protocol.connect(settings.username, settings.password, headers={"heart-beat": "{},{}".format(*offer)})
        welcome = self._answer("", self._send(settings.connect_timeout))
        server = welcome.get("server")
        if not server.startswith("ActiveMQ"):
            raise ConfigurationError(f"{self.name} is {server[:60]!r}, and stomp:// is for ActiveMQ Classic or Artemis")
        if agreed := re.fullmatch(r"(\d{1,12}),(\d{1,12})", welcome.get("heart-beat")):
            send, expect = agree_heartbeats(agreed.groups(), offer)
            if heartbeats:
                heartbeats.add(self.stream, min(send or period, int(agreed[2]) or period, period) / 3000)
            self._longest_silence = max(expect * 3 / 1000, settings.heartbeat) if expect else None
        return server, welcome.get("session")

    def _sort(self, data: bytes) -> None:
        try:
            frames = self._parser.feed(data)
        except NotStomp:
            raise ConnectionError("it does not speak STOMP here") from None
        for frame in frames:
            if frame.command == "MESSAGE":
                if frame.raw.get("subscription") not in self._ended:
                    self.messages.append(frame)
            elif frame.command == "ERROR" and frame.raw.get("receipt-id", _ACKED) == _ACKED:
                if self._failure:
                    tell(f"{self.name} sent several errors", self.refusal(frame), logging.INFO)
                self._failure = self._failure or self.refusal(frame)
            elif frame.raw.get("receipt-id") == _ACKED:
                self._unconfirmed_acks -= 1
            elif frame.raw.get("receipt-id") != self._parser.marker:
                self.answers[frame.raw.get("receipt-id", "")] = frame

    def _send(self, timeout: float) -> float:
        self.write(self._outbox.take())
        return time.monotonic() + timeout

    def _confirm(self, receipt: str) -> None:
        self._answer(receipt, self._send(self.settings.timeout))

    def _answer(self, receipt: str, deadline: float) -> Frame:
        while receipt not in self.answers:
            self._read_until(deadline)
        frame = self.answers.pop(receipt)
        if frame.command == "ERROR":
            refusal = self.refusal(frame)
            # Classic denies a temporary destination twice, and once without the receipt's id.
            self._failure_raised |= type(self._failure) is type(refusal) is AuthenticationError
            raise refusal
        return frame

    def _read_until(self, deadline: float) -> None:
        remaining = deadline - time.monotonic()
        if not self.read(min(remaining, self._longest_silence or remaining)) and remaining <= 0:
            raise self._lost("it did not answer in time")

    def _check(self) -> None:
        if self._failure:
            self._failure_raised = True
            raise type(self._failure)(*self._failure.args)

    def _broken(self, error: OSError) -> RedeliverError:
        kind = BrokerUnavailable if isinstance(error, TimeoutError) else HungUp
        return self._lost(error.strerror or str(error), kind)

    def _lost(self, why: str, kind: type[BrokerUnavailable] = BrokerUnavailable) -> RedeliverError:
        self._failure = self._failure or kind(f"{self.name}: {why}")
        self._failure_raised = True
        return type(self._failure)(*self._failure.args)


class Dialer:
    """Opens connections to whichever host answers, staying with one for as long as it does."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.address = settings.hosts[0]
        self.server = ""
        """The name and version of the broker that answered last."""
        self._login = settings
        self._heartbeats = Heartbeats()

    def open(self, *, heartbeats: bool = False) -> Connection:
        hosts = self.settings.hosts
        first = hosts.index(self.address)
        failures = []
        for address in hosts[first:] + hosts[:first]:
            try:
                connection = self._log_in(address, self._heartbeats if heartbeats else None)
            except BrokerUnavailable as error:
                failures.append(str(error))
            else:
                if failures:
                    tell(f"moved to the broker {connection.name}", "; ".join(failures), logging.INFO)
                self.address, self.server = address, connection.server.partition(" ")[0]
                return connection
        kind = (
            "STOMP with TLS (else use stomp://)" if self.settings.tls else "STOMP without TLS (else use stomp+ssl://)"
        )
        raise BrokerUnavailable(
            f"can't reach ActiveMQ ({'; '.join(failures)}); check that it runs and that the port serves {kind}"
        )

    def would_take(self, headers: Mapping[str, str], body: bytes = b"") -> bool:
        """Whether Artemis confirms this send. It is part of a transaction that is aborted, so nobody gets it."""
        transaction = {"transaction": os.urandom(12).hex()}
        with self.open() as connection:
            connection.request("BEGIN", transaction)
            try:
                connection.request("SEND", {**headers, **transaction}, body)
            except (Refused, HungUp) as error:
                tell("Artemis refused a trial send", error, logging.DEBUG)
                return False
            connection.request("ABORT", transaction)
        return True

    def _log_in(self, address: tuple[str, int], heartbeats: Heartbeats | None) -> Connection:
        login = self._login
        try:
            return Connection(login, address, heartbeats)
        except (AuthenticationError, HungUp):  # A busy Classic may hang up on a wrong password without a word.
            # Against the standard, Classic unescapes credentials; and a broker names itself only after the login.
            plain = self.settings
            username, password = (text and text.replace("\\", "\\\\") for text in (plain.username, plain.password))
            other = attrs.evolve(plain, username=username, password=password) if login is plain else plain
            if other == login:
                raise
        connection = Connection(other, address, heartbeats)
        self._login = other
        return connection
