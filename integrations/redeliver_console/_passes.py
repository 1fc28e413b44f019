"""What an action does on the broker, and the account that it keeps of it."""

from __future__ import annotations

import array
import bisect
import contextlib
import logging
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from redeliver import DeadLetter, DeadLetters, PolicyError, UnreadableMessage
from redeliver._letters.careful import Report
from redeliver._letters.identity import mark_of
from redeliver._letters.redrive import MOST_REPEATED
from redeliver._letters.text import explain_safely
from redeliver._letters.view import redrive_carefully
from redeliver_console._job import Job
from redeliver_console._reader import Stopped, tries_until

log = logging.getLogger("redeliver.console")

_LOGGED_IDS = 20


class Marks:
    """Letters to take, each once. It needs 9 bytes a letter, where a set would need ten times that."""

    def __init__(self, ascending: Sequence[int]) -> None:
        self._marks = ascending
        self._taken = bytearray(len(ascending))

    def take(self, mark: int) -> bool:
        first, end = bisect.bisect_left(self._marks, mark), bisect.bisect_right(self._marks, mark)
        if (place := self._taken.find(0, first, end)) >= 0:
            self._taken[place] = 1
        return place >= 0


class Passes:
    """One job's passes over the broker."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._marks = Marks(job.own), Marks(job.foreign)
        self.chosen = array.array("q")
        self._sure = True
        self._announced = 0
        self._batch: list[str] = []
        self._batch_is_over = False
        self.saw_all = False
        self.ids: list[str] = []

    def through(self, letters: DeadLetters) -> None:
        job = self._job
        self._sure = False
        try:
            if job.careful:
                self._carefully(letters)
            else:
                self._plainly(letters)
        except Stopped:
            del self.chosen[job.done :]  # These were chosen for a batch that was never sent.
            self._sure = True
            raise
        finally:
            job.still_readable = letters.still_readable if job.kind == "purge" else None
            job.in_doubt = len(self.chosen) - job.done
            job.last_batch = self._batch if job.in_doubt else ()

    def removed(self) -> Sequence[int] | None:
        return self.chosen if self._sure and len(self.chosen) == self._job.done else None

    def _carefully(self, letters: DeadLetters) -> None:
        job = self._job

        is_outdated = False

        def show(report: Report) -> None:
            nonlocal is_outdated
            job.report = report
            with contextlib.suppress(PolicyError):  # Workers ignore a broken file too.
                if job.source.as_of_now().policy != job.source.policy:
                    is_outdated = True
                    job.stop.set()

        job.report = redrive_carefully(letters, rate=job.rate, on_report=show, stop=job.stop, **self._arguments())
        if is_outdated and job.report.state == "cancelled":
            text = f"{job.report.text} That is because the policy file changed; start it again."
            job.report = attrs.evolve(job.report, state="unsure", text=text)
        job.done = job.report.sent
        if job.report.state == "cancelled":
            raise Stopped
        self._sure = job.report.state != "done" or job.done == job.total

    def _plainly(self, letters: DeadLetters) -> None:
        job = self._job
        try:
            for _ in tries_until(job.stop, letters):
                self._pass(letters)
                if job.done and job.file:  # It can't be added to.
                    break
        except UnreadableMessage as error:  # It comes when all the other letters are saved.
            job.error = explain_safely(error)
        self._sure, self.saw_all = job.done == job.total, not letters.truncated
        if letters.truncated:
            job.error = f"The broker did not show all letters: {letters.truncated}"

    def _pass(self, letters: DeadLetters) -> None:
        job, common = self._job, self._arguments()
        if job.file is not None:
            letters.save(job.file, **common)
        elif job.download is not None:
            # Saving again spares the letters that the download could not save whole.
            with tempfile.TemporaryDirectory() as scratch:
                letters.purge(save=Path(scratch, "purged.json"), **common)
        elif job.kind == "purge":
            letters.purge(**common)
        elif (body := job.body) is not None:
            letters.redrive(edit=lambda letter: attrs.evolve(letter.message, body=body), **common)
        else:
            letters.redrive(rate=job.rate, to=job.to, **common)

    def _arguments(self) -> dict[str, Any]:
        limit = self._job.total - self._job.done
        return {"where": self._wanted, "on_progress": self._advance, "limit": limit, "include_foreign": True}

    def _wanted(self, letter: DeadLetter) -> bool:
        job = self._job
        if job.stop.is_set() and not job.careful:  # A careful redrive stops itself, and says what it knows.
            raise Stopped
        job.looked_at += 1
        if not self._marks[letter.message.source is None].take(mark := mark_of(letter)):
            return False
        self.chosen.append(mark)
        if self._batch_is_over:
            self._batch, self._batch_is_over = [], False
        if len(self._batch) < MOST_REPEATED:
            self._batch.append(letter.message.id)
        if len(self.ids) < _LOGGED_IDS:
            self.ids.append(letter.message.id)
        if len(self.chosen) > self._announced and job.kind != "download":
            self._announce()
        return True

    def _announce(self) -> None:
        """It comes before the work, so the last line is true even if the process is killed."""
        job = self._job
        self._announced = min(self._announced + math.ceil(min(job.rate or math.inf, MOST_REPEATED)), job.total)
        counts = f"{job.done:,} of {job.total:,} done, and at most {self._announced:,} by the next line"
        log.info("action %s: %s in %s: %s", job.id, job.kind, job.source, counts)

    def _advance(self, count: int) -> None:
        self._job.done += count
        self._batch_is_over = True
