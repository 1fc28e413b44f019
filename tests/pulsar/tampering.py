"""A proxy that reads Pulsar's frames, and makes the broker and a consumer disagree while their connection stays up."""

import contextlib
import math
import socket
import struct
import threading
from urllib.parse import urlsplit

_SUBSCRIBE, _SEND, _SEND_ERROR, _MESSAGE, _ACK, _FLOW, _CLOSE_CONSUMER = 4, 6, 8, 9, 10, 11, 16


def _number(data, at):
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _fields(data):
    """Of a protobuf message that has only integers and strings."""
    fields, at = {}, 0
    while at < len(data):
        key, at = _number(data, at)
        value, at = _number(data, at)
        if key & 7 == 2:
            value, at = data[at : at + value], at + value
        fields[key >> 3] = value
    return fields


def _frame(command):
    return struct.pack(">II", len(command) + 4, len(command)) + command


class Tamperer:
    """Each fault hits the latest consumer of one topic, and spares any later one."""

    def __init__(self, url):
        self._target = (urlsplit(url).hostname, urlsplit(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"pulsar://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._consumers, self._lost = [self._listener], {}, set()
        self.send_error = None
        """If set, every send is rejected with these words, as by a broker whose bookies fail."""

        self.sends_left = math.inf
        """Later ones are dropped, as if the producer had died."""

        self.breaks_at_an_ack = False
        """The next ack is lost with its connection, which unsets this."""

        self._writing = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def forget(self, topic):
        broker, number = self._consumers[topic]
        assert number < 128
        command = bytes([8, _CLOSE_CONSUMER, 0x82, 1, 6, 8, number, 16, 0xFF, 0xFF, 0x7F])
        with self._writing:
            broker.sendall(_frame(command))

    def lose_permits(self, topic):
        self._lost.add((_FLOW, *self._consumers[topic]))

    def lose_deliveries(self, topic):
        self._lost.add((_MESSAGE, *self._consumers[topic]))

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, broker = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [client, broker]
                for ends in ((client, broker), (broker, client)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=(*ends, broker), daemon=True).start()

    def _pass_on(self, source, sink, broker):
        with contextlib.suppress(OSError), source.makefile("rb") as stream:
            while (size := stream.read(4)) and (frame := stream.read(int.from_bytes(size))):
                command = _fields(frame[4 : 4 + int.from_bytes(frame[:4])])
                kind = command[1]
                fields = _fields(command[kind]) if kind in (_SUBSCRIBE, _MESSAGE, _FLOW) else {}
                if kind == _SUBSCRIBE:
                    self._consumers[fields[1].decode().rpartition("/")[2]] = (broker, fields[4])
                if kind == _ACK and self.breaks_at_an_ack:
                    source.shutdown(socket.SHUT_RDWR)
                    self.breaks_at_an_ack = False
                    break
                self.sends_left -= kind == _SEND
                if kind == _SEND and self.sends_left < 0:
                    continue
                if kind == _SEND and self.send_error:
                    error = bytes([8, 0, 16, 0, 24, 2, 34, len(self.send_error)]) + self.send_error
                    source.sendall(_frame(bytes([8, _SEND_ERROR, 0x42, len(error)]) + error))
                elif (kind, broker, fields.get(1)) not in self._lost:
                    with self._writing:
                        sink.sendall(size + frame)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
