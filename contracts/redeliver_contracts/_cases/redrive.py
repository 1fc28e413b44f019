"""Dead letters go back to their source, and the way there may fail."""

from typing import Any

import pytest

from redeliver import BrokerUnavailable, RedeliverError
from redeliver_contracts._behaviour import numbered, succeed, waits
from redeliver_contracts._rig import Rig
from redeliver_contracts._tap import Step


class Redrive:
    def test_a_redrive_ends_although_its_letters_fail_again(self, rig: Rig) -> None:
        queue = rig.queue(waits())
        ids = numbered("poison", 8)
        queue.bury(ids)
        queue.expect_letters(ids)
        run = queue.start()
        moved = queue.dead_letters().redrive(limit=3 * len(ids))
        rig.equal(moved, len(ids), "one redrive moves a letter once")
        run.expect_ended(ids)
        queue.expect_letters(ids)

    @pytest.mark.parametrize("failing", ["send_retries", "remove"])
    def test_an_interrupted_redrive_loses_nothing(self, rig: Rig, failing: str) -> None:
        def interrupt(step: Step) -> Any:
            if step.name == failing:
                raise BrokerUnavailable("interrupted on purpose")
            return step.proceed()

        queue = rig.queue(waits())
        ids = numbered("poison", 4)
        queue.bury(ids)
        with rig.tap(interrupt) as broker, pytest.raises(RedeliverError, match="interrupted on purpose"):
            queue.through(broker).dead_letters().redrive()
        guarantee = "an interrupted redrive loses nothing"
        # A broker may take a letter in the same step that stores its copy. Then none is left to remove.
        if failing == "send_retries":
            queue.expect_letters(ids, guarantee)
        run = queue.start(succeed)

        def missing() -> set[str]:
            queue.dead_letters().redrive()
            return set(ids).difference(run.ids("handled"))

        rig.wait(lambda: not missing(), guarantee, lambda: f"{sorted(missing())} are in neither place")
