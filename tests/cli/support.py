"""Runs the real executable."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sysconfig
from pathlib import Path

import redeliver
from tests.waiting import until

SCRIPTS = Path(sysconfig.get_path("scripts"))
PATIENCE = 90


def environment(**changes):
    kept = {name: value for name, value in os.environ.items() if name not in ("REDELIVER_BROKER", "FORCE_COLOR")}
    kept.pop("PYTHONUNBUFFERED", None)
    return kept | {"PATH": f"{SCRIPTS}{os.pathsep}{kept['PATH']}"} | changes


def wait_until(condition, what):
    return until(condition, PATIENCE, what=what, pause=0.05)


class Background:
    def __init__(self, log, **popen):
        self._log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(**popen, stdout=output, stderr=output, start_new_session=True)

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, times=1):
        wait_until(lambda: self.output.count(text) >= times, lambda: f"{text!r} in:\n{self.output}")

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)


class Cli(contextlib.ExitStack):
    """The command in one directory, with REDELIVER_BROKER naming a SQLite file there unless another URL is given."""

    def __init__(self, directory, url=None):
        super().__init__()
        self.directory = directory
        self.url = url or f"sqlite:///{directory / 'queue.db'}"
        self._started = 0

    def popen_arguments(self, arguments, **changes):
        env = environment(**{"REDELIVER_BROKER": self.url, **changes})
        return {"args": [SCRIPTS / "redeliver", *arguments], "cwd": self.directory, "env": env}

    def run(self, *arguments, input=b"", **changes):
        popen = self.popen_arguments(arguments, **changes)
        result = subprocess.run(**popen, input=input, capture_output=True, timeout=PATIENCE)
        result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        return result

    def ok(self, *arguments, **keywords):
        result = self.run(*arguments, **keywords)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def json(self, *arguments, **keywords):
        return json.loads(self.ok(*arguments, "--json", **keywords))

    def mistake(self, *arguments, status=1, **keywords):
        """The one line that the command fails with."""
        result = self.run(*arguments, **keywords)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        (line,) = result.stderr.splitlines()
        assert line.startswith("error: ")
        return line

    def start(self, *arguments, stdin=subprocess.DEVNULL, **changes):
        self._started += 1
        log = self.directory / f"{self._started}.log"
        started = Background(log, **self.popen_arguments(arguments, **changes), stdin=stdin)
        self.callback(_end_group, started.process)
        return started

    def in_terminal(self, *arguments, typed=b""):
        ours, theirs = pty.openpty()
        popen = self.popen_arguments(arguments, TERM="xterm", COLUMNS="100")
        process = subprocess.Popen(**popen, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
        self.callback(_end_group, process)
        os.close(theirs)
        shown = b""
        with open(ours, "r+b", buffering=0) as screen, contextlib.suppress(OSError):  # Linux ends it with EIO.
            screen.write(typed)
            while chunk := screen.read(65536):
                shown += chunk
        assert process.wait(PATIENCE) == 0, shown
        return shown.decode()

    def bury(self, errors, source="orders", headers=None, **route):
        """Make a dead letter of each `{id: exception}`, with the id as its body, through a real worker."""

        def fail(message):
            raise errors[message.id]

        route.setdefault("policy", redeliver.RedeliveryPolicy(max_attempts=1))
        with redeliver.connect(self.url) as broker, broker.worker(source, fail, **route) as worker:
            broker.publish_many(source, [redeliver.Message(id.encode(), id=id) for id in errors], headers=headers)
            wait_until(lambda: worker.health().dead_lettered == len(errors), "the dead letters")

    def restore(self, records, source="orders", **route):
        """Make dead letters with just these fields."""
        file = self.directory / "made-up.json"
        file.write_text(json.dumps([{"source": source, "body": "", **record} for record in records]))
        with redeliver.connect(self.url) as broker:
            broker.dead_letters(source, **route).restore(file)

    def dead_ids(self, source="orders", **route):
        with redeliver.connect(self.url) as broker:
            return sorted(letter.message.id for letter in broker.dead_letters(source, **route))

    def take(self, count, source="orders", **route):
        """Handle the source's messages until `count` have come, and return them."""
        messages = []
        with redeliver.connect(self.url) as broker, broker.worker(source, messages.append, **route):
            wait_until(lambda: len(messages) >= count, lambda: f"{count} messages, with {len(messages)} so far")
        return messages


def _end_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
