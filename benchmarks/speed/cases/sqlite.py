from collections.abc import Iterator

from benchmarks.speed.case import Case
from benchmarks.speed.cases._common import on_every_broker


def cases() -> Iterator[Case]:
    return on_every_broker("sqlite")
