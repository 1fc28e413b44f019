"""A process with a connection forks."""

import os

import pytest

from redeliver_contracts._guarantees import DELIVERED
from redeliver_contracts._processes import Process
from redeliver_contracts._rig import Rig
from redeliver_contracts._tap import id_of

_needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")


class ProcessForks:
    @_needs_fork
    def test_parent_and_children_publish_side_by_side(self, rig: Rig) -> None:
        rig.needs("durable")
        queue = rig.queue()
        guarantee = (
            "after a fork a new adapter shares no connection with the parent's, "
            "or usable_after_fork raises ConfigurationError"
        )
        parent = Process(queue, {}, short_lease=False, task="fork and publish")
        parent.expect(lambda: parent.entries("done"), guarantee, "the parent or a child hangs")
        rig.equal(parent.ids("failed"), [], guarantee)
        for delivery in queue.drain(parent.ids("published"), guarantee):
            rig.equal(delivery.body.rstrip(b".").decode(errors="replace"), id_of(delivery), guarantee)

    @_needs_fork
    def test_a_handlers_child_does_not_keep_a_dead_workers_message(self, rig: Rig) -> None:
        rig.needs("durable")
        queue = rig.queue()
        queue.publish("held")
        child_lives = rig.folder / "child-lives"
        child_lives.touch()
        rig.cleanup.callback(child_lives.unlink)
        worker = Process(queue, {}, die_at="in handler", fork_in_handler=True, gate=child_lives)
        worker.expect(lambda: worker.died, DELIVERED, "the handler was not called")
        guarantee = "a dead worker's message returns although its forked child lives; mark sockets with drop_after_fork"
        queue.start().expect_ended(["held"], guarantee, extra=rig.hooks.lease)
