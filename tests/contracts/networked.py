"""A broker behind a TCP port, and an adapter for it that uses none of the kit, as a stranger's might not.

The server passes each call to the memory adapter. A consumer or a browser lasts as long as its connection.
"""

import itertools
import pickle
import socket
import socketserver
import threading
import uuid
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import attrs

from redeliver import AuthenticationError, BrokerUnavailable, PublishUnknown
from redeliver.adapter import Adapter, Browser, Capabilities, Consumer, Delivery, Outgoing, find_adapter

PASSWORD = "the-right-password"


class _Session(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.receipts, self.serials = {}, itertools.count()
        target = adapter = self.server.adapter
        with suppress(OSError, EOFError, pickle.UnpicklingError):
            while True:
                name, arguments = pickle.load(self.rfile)
                if name == "login":
                    result = arguments == (PASSWORD,)
                elif name in ("consume", "browse"):
                    target, result = getattr(adapter, name)(*arguments), None
                else:
                    result = self.outward(getattr(target, name)(*map(self.inward, arguments)))
                self.wfile.write(pickle.dumps(result))
        if target is not adapter:
            target.close()

    def outward(self, value):
        if isinstance(value, Delivery):
            self.receipts[serial := next(self.serials)] = value
            return attrs.evolve(value, receipt=serial)
        return list(map(self.outward, value)) if isinstance(value, list) else value

    def inward(self, value):
        if isinstance(value, Delivery):
            return self.receipts[value.receipt]
        if isinstance(value, Outgoing):
            return attrs.evolve(value, original=None)
        return list(map(self.inward, value)) if isinstance(value, list | tuple) else value


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 100


@contextmanager
def serving(scheme):
    with _Server(("127.0.0.1", 0), _Session) as server:
        server.adapter = find_adapter("memory")(f"memory://{uuid.uuid4().hex}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{scheme}://user:{PASSWORD}@127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


class NoAnswer(BrokerUnavailable):
    pass


class Link:
    def __init__(self, url, timeout):
        self.parts, self.timeout = urlsplit(url), timeout
        self.lock, self.socket = threading.Lock(), None

    def open(self):
        self.socket = socket.create_connection((self.parts.hostname, self.parts.port), self.timeout)
        self.stream = self.socket.makefile("rb")
        if not self.exchange("login", (self.parts.password,)):
            self.close()
            raise AuthenticationError("the login was refused; check the password")

    def exchange(self, name, arguments):
        self.socket.sendall(pickle.dumps((name, arguments)))
        return pickle.load(self.stream)

    def call(self, name, *arguments, reconnect=False):
        with self.lock:
            kind = BrokerUnavailable
            try:
                if self.socket is None:
                    if not reconnect:
                        raise BrokerUnavailable("the connection was lost")
                    self.open()
                kind = NoAnswer
                return self.exchange(name, arguments)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                self.close()
                raise kind(f"the connection failed ({error})") from None

    def close(self):
        if self.socket is not None:
            self.stream.close()
            self.socket.close()
            self.socket = None


class Remote(Consumer, Browser):
    def __init__(self, link):
        self.link = link

    def receive(self, limit, timeout):
        return self.link.call("receive", limit, min(timeout, 0.5))

    def ack(self, deliveries):
        self.link.call("ack", deliveries)

    def release(self, deliveries):
        self.link.call("release", deliveries)

    def read(self, limit):
        return self.link.call("read", limit)

    def remove(self, letters):
        return self.link.call("remove", letters)

    def close(self):
        self.link.close()


class Networked(Adapter):
    capabilities = Capabilities(subscriptions=True, ordering=True, max_message_size=2**20)
    Remote = Remote

    def __init__(self, url, timeout=30):
        self.url, self.timeout = url, timeout
        self.link = Link(url, timeout)
        self.call("canonical_name", "hello")

    def call(self, *request):
        return self.link.call(*request, reconnect=True)

    def store(self, name, where, messages):
        try:
            return self.call(name, where, messages)
        except NoAnswer as error:
            return [PublishUnknown(str(error)) for _ in messages]

    def attach(self, *request):
        link = Link(self.url, self.timeout)
        link.call(*request, reconnect=True)
        return self.Remote(link)

    def declare(self, route):
        self.call("declare", route)

    def send(self, destination, messages):
        return self.store("send", destination, messages)

    def send_retries(self, route, copies):
        return self.store("send_retries", route, copies)

    def consume(self, route, prefetch):
        return self.attach("consume", route, prefetch)

    def browse(self, route):
        return self.attach("browse", route)

    def stats(self, route):
        return self.call("stats", route)

    def close(self):
        self.link.close()
