"""`python -m benchmarks`: starts one broker at a time, and runs its cases' contestants in turns."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import testbed
from benchmarks.speed import report
from benchmarks.speed.case import Case
from benchmarks.speed.cases import all_cases


@contextlib.contextmanager
def _running(broker: str, settings: Mapping[str, Any]) -> Iterator[str]:
    if broker == "memory":
        yield "memory://"
    elif broker == "sqlite":
        with tempfile.TemporaryDirectory() as directory:
            yield f"sqlite:///{directory}/broker.db"
    elif url := os.environ.get(testbed.variable(broker)):
        yield url
    else:
        with testbed.start(broker, full_jit=True, **settings) as server:
            yield server.url


def _measure(case: Case, url: str, rounds: int, scale: float) -> None:
    names = list(case.trials)
    rounds = max(1, round(rounds * case.rounds))
    # A JVM compiles as it goes, so whoever came first on a cold one would lose.
    warm_up = case.broker in testbed.NAMES and testbed.on_jvm(case.broker) and "rate" in case.metrics
    for turn in range(-warm_up, rounds):
        for name in names if turn % 2 == 0 else reversed(names):
            trial = case.trials[name]
            count = max(2, round(trial.count * scale))
            sample = replace(trial, url=url, queue=f"bench-{os.urandom(4).hex()}", count=count).run()
            figures = ", ".join(f"{sample[metric]:,.1f} {report.unit(case, metric)}" for metric in case.metrics)
            print(f"{case.broker}, {case.name}, {name}: {figures}", file=sys.stderr)
            if turn >= 0:
                case.samples.setdefault(name, []).append(sample)


def main() -> None:
    cases = all_cases()
    brokers = list(dict.fromkeys(case.broker for case in cases))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure redeliver beside its peers.")
    parser.add_argument("brokers", nargs="*", metavar="BROKER", help=f"of {', '.join(brokers)} (default: all)")
    parser.add_argument("--case", action="append", choices=sorted({case.name for case in cases}), help="only these")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each contestant (default: 3)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the message counts")
    parser.add_argument("--output", type=Path, default=Path("dist/benchmarks"), help="keeps each case's latest run")
    arguments = parser.parse_args()
    if unknown := set(arguments.brokers) - set(brokers):
        parser.error(f"there is no broker {', '.join(unknown)}; choose from {', '.join(brokers)}")

    arguments.output.mkdir(parents=True, exist_ok=True)
    files = [arguments.output / f"{case.broker}-{case.name}.json" for case in cases]
    for broker in arguments.brokers or brokers:
        chosen = [
            (case, file)
            for case, file in zip(cases, files, strict=True)
            if case.broker == broker and case.name in (arguments.case or [case.name])
        ]
        for settings, alike in itertools.groupby(chosen, lambda pair: pair[0].server_settings):
            with _running(broker, settings) as url:
                for case, file in alike:
                    _measure(case, url, arguments.rounds, arguments.scale)
                    file.write_text(json.dumps(case.samples))

    done = [
        replace(case, samples=json.loads(f.read_text())) for case, f in zip(cases, files, strict=True) if f.exists()
    ]
    print(tables := report.tables(done))
    (arguments.output / "results.md").write_text(tables)
    report.plot(done, arguments.output / "results.png")
