"""Makes the consumer follow the default window, and says what must go back to the broker."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from redeliver._worker.config import WorkerConfig
from redeliver._worker.crashes.quarantine import Quarantine
from redeliver._worker.job import MOST_BLOCKED, Inventory, Job, State
from redeliver._worker.scheduling.window import Window
from redeliver.adapter import Capabilities, Consumer

_SLOW = 0.5  # Work that has not drained in this long is better done elsewhere.
_GAP = 0.02  # Room that is filled this soon was only the moment between two handlers.
_ASK_AGAIN = 1.0  # A consumer may have to stay too wide for a while only.
_WIND_DOWN, _NEXT_WIND_DOWN = 2.0, 30.0


class Intake:
    """The pump owns it. With an explicit prefetch, or an adapter that can't follow, it does nothing."""

    def __init__(self, config: WorkerConfig, inventory: Inventory, quarantine: Quarantine) -> None:
        self._settings, self._ordered = config.settings, config.route.ordered
        self._inventory = inventory
        self._quarantine = quarantine
        self._window: Window | None = None
        self._capabilities = config.adapter.capabilities
        self._told = self._fitted = 0
        """The latest size, and the latest that the consumer could take."""

        self._fits, self._lanes_are_busy = True, False
        self._surplus_since = self._full_since = self._lane_free_since = math.inf
        self._reopen_from = self._room_since = -math.inf
        self._ask_at = math.inf

        self.outgrown = False
        """Take no more, and open a new consumer when the work in hand is done."""

        self.too_deep = False
        """Start no more either."""

    @property
    def deadline(self) -> float:
        if self._window is None:
            return math.inf
        slow_at = self._surplus_since if self._fits or self.too_deep else self._full_since
        look_at = self._window.deadline if self._measures else math.inf
        return min(look_at, slow_at + _SLOW, self._lane_free_since + _WIND_DOWN)

    @property
    def _measures(self) -> bool:
        """Lanes that we leave idle say nothing of the work."""
        return not self.too_deep and (self._lanes_are_busy or not self.outgrown)

    @property
    def _keeps_surplus(self) -> bool:
        """A message that went back would be taken for a crash. So the window is modest, and no consumer narrows."""
        return self._capabilities.counts_deliveries and self._settings.max_crashes == 1 and not self._ordered

    def opening(self, capabilities: Capabilities, now: float) -> int:
        """The prefetch for a new consumer."""
        settings, self._capabilities = self._settings, capabilities
        if settings.prefetch is not None or not capabilities.resizes:
            self._window, self._inventory.prefetch = None, settings.window
        elif self._window is None:
            self._window = Window(self._inventory, settings.concurrency * settings.batch_size, now)
        self._told = 0
        self._told = self._fitted = self._wanted()
        return self._told

    def measure_afresh(self, now: float) -> None:
        if self._window is not None:
            self._window.begin(now)

    def closed(self) -> None:
        if not (self.outgrown or self.too_deep):  # It was not closed for its size, so the next one starts small.
            self._window = None
        self._fits, self.outgrown, self.too_deep = True, False, False
        self._surplus_since = self._full_since = self._lane_free_since = self._ask_at = math.inf

    def arrived(self, count: int, now: float) -> None:
        if self._window is not None:
            self._window.arrived(count, now)

    def follow(self, consumer: Consumer, now: float, *, running: int, tripped: bool, may_reopen: bool) -> None:
        if self._window is None:
            return
        inventory, self._lanes_are_busy = self._inventory, running >= self._settings.concurrency
        if self._measures:
            # An open breaker looks through the messages in hand for one that it has not tried.
            self._window.look(now, at_least=self._settings.window if tripped else 0)
        if self._keeps_surplus:
            inventory.prefetch = min(inventory.prefetch, self._settings.window)
        if (wanted := self._wanted()) != self._told or now >= self._ask_at:
            self._ask_at = now + _ASK_AGAIN
            self._told, self._fits = wanted, _resize(consumer, wanted) or self._ordered
            self._fitted = wanted if self._fits else self._fitted
        has_surplus = inventory.counted > inventory.prefetch and self._capabilities.hands_back and not self._ordered
        self._surplus_since = min(self._surplus_since, now) if has_surplus else math.inf
        self._plan_reopening(now, may_reopen=may_reopen and not self._fits and now >= self._reopen_from)

    def is_slow(self, now: float) -> bool:
        return now >= self._surplus_since + _SLOW

    def take_surplus(self) -> Sequence[Job]:
        """The latest arrivals that have not started. Call `measure_afresh` when they have gone."""
        self._surplus_since = math.inf
        spare = [
            job
            for job in self._inventory.held.values()
            if job.state is State.READY and job.is_untried and self._quarantine.may_release(job, self._capabilities)
        ]
        return spare[max(len(spare) - (self._inventory.counted - self._inventory.prefetch), 0) :]

    def _wanted(self) -> int:
        """With room for what only waits. Workers that take turns on an ordered queue may all need the same size."""
        inventory = self._inventory
        waiting = len(inventory.held) - inventory.counted
        if self._ordered:
            return max(inventory.prefetch, self._settings.window) + max(waiting, MOST_BLOCKED)
        wanted = inventory.prefetch + waiting
        return min(max(wanted, self._told), self._settings.window) if self._keeps_surplus else wanted

    def _plan_reopening(self, now: float, *, may_reopen: bool) -> None:
        """One long handler must not keep the other lanes idle, so this gives up after a while."""
        has_room = self._inventory.counted < self._inventory.prefetch and not self.too_deep
        self._room_since = min(self._room_since, now) if has_room else math.inf
        is_full = now < self._room_since + _GAP
        self.outgrown = may_reopen and self._told > self._fitted
        self._full_since = min(self._full_since, now) if may_reopen and is_full and not self.outgrown else math.inf
        self.too_deep = now >= self._full_since + _SLOW
        has_free_lane = (self.outgrown or self.too_deep) and not self._lanes_are_busy
        self._lane_free_since = min(self._lane_free_since, now) if has_free_lane else math.inf
        if now >= self._lane_free_since + _WIND_DOWN:
            self._reopen_from = now + _NEXT_WIND_DOWN
            self._plan_reopening(now, may_reopen=False)


def _resize(consumer: object, size: int, outer: tuple[object, ...] = ()) -> bool:
    """An older wrapper passes on an adapter's capabilities, but not `resize`. What it wraps would stay at the least."""
    resize: Any = getattr(consumer, "resize", Consumer.resize)
    if getattr(resize, "__func__", resize) is not Consumer.resize:
        return bool(resize(size))
    names, outer = [*getattr(consumer, "__dict__", ()), *getattr(consumer, "__slots__", ())], (*outer, consumer)
    parts = (getattr(consumer, name, None) for name in names)
    return all(_resize(part, size, outer) for part in parts if isinstance(part, Consumer) and part not in outer)
