"""The sweep must not blame an adapter for a Ctrl-C that no program can survive."""

import contextlib
import sqlite3
import sys
import threading
from types import SimpleNamespace

from redeliver_contracts._sweep import BETWEEN, Interrupt, Pass, interrupt


class Careful:
    def __init__(self, database):
        self.lock, self.database = threading.Lock(), database

    def send(self):
        with self.lock, self.database:
            self.database.execute("SELECT 1")


class Careless(Careful):
    def send(self):
        self.lock.acquire()
        self.database.execute("SELECT 1")
        self.lock.release()


def leaves_its_lock_held(kind):
    """The answer for Ctrl-C at each point of `send`."""

    def send(*fault):
        with contextlib.closing(sqlite3.connect(":memory:")) as database, contextlib.suppress(Interrupt):
            adapter = kind(database)
            one = Pass(SimpleNamespace(rig=SimpleNamespace(adapter=adapter)), *fault)
            sys.setprofile(one._visit)
            try:
                adapter.send()
            finally:
                sys.setprofile(None)
        assert one.struck == bool(fault)
        return one, adapter.lock.locked()

    plain, _ = send()
    return [send(point, interrupt)[1] for point in plain.spread(BETWEEN, 100)]


def test_a_with_block_never_keeps_its_lock():
    assert leaves_its_lock_held(Careful) == [False] * 4  # The start, the statement, and the two exits.


def test_a_lock_that_is_taken_by_hand_is_still_caught():
    assert leaves_its_lock_held(Careless) == [False, True, True, False]
