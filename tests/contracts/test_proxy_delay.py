import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from redeliver_contracts import Proxy


def test_a_round_trip_delays_each_direction_and_keeps_the_stream_whole():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        Proxy(f"x://127.0.0.1:{server.getsockname()[1]}", round_trip=0.2) as proxy,
        socket.create_connection(("127.0.0.1", proxy.port)) as near,
        server.accept()[0] as far,
    ):
        for sender, receiver in ((near, far), (far, near)):
            before = time.monotonic()
            sender.send(b"!")
            assert receiver.recv(1) == b"!"
            assert time.monotonic() - before >= 0.099
        data = random.Random(0).randbytes(2**22)
        with ThreadPoolExecutor(1) as thread, far.makefile("rb") as stream:
            received = thread.submit(stream.read)
            near.sendall(data)
            near.shutdown(socket.SHUT_WR)
            assert received.result() == data
