import socket
import threading
from contextlib import closing

import pytest

from redeliver.adapter import Waker


@pytest.mark.parametrize("has_eventfd", [True, False])
def test_a_wait_ends_with_a_wake_or_with_data(has_eventfd, monkeypatch):
    if not has_eventfd:
        monkeypatch.delattr("os.eventfd", raising=False)
    near, far = socket.socketpair()
    with near, far, closing(Waker()) as waker:
        waker.wake()
        assert not waker.wait(3600, near)
        threading.Timer(0.01, waker.wake).start()
        assert not waker.wait(3600)
        assert waker.wait(3600, near, writing=True)
        threading.Timer(0.05, far.send, [b"!"]).start()
        assert waker.wait(3600, near)  # The earlier wakes are used up.
        for _ in range(2000):  # More than the socket holds.
            waker.wake()
    waker.wake()
