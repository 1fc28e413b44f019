"""One short pass of the commands on each real broker."""

import itertools
import json
import uuid

import pytest

import redeliver
from tests.cli.support import Cli, wait_until
from tests.console.support import console_on, dead_ids, ids_on

NAMES = ("pulsar", "kafka", "activemq", "artemis", "rabbitmq", "redis", "sqs")


def on_each_broker(*, in_ci=NAMES):
    marks = {name: [pytest.mark.broker(name)] + [pytest.mark.everywhere] * (name not in in_ci) for name in NAMES}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks[name]) for name in NAMES])


@on_each_broker()
def test_the_commands(name, broker_url, tmp_path):
    with Cli(tmp_path, broker_url) as cli:
        # These two mostly wait, so they run beside the rest.
        demo, doctor = cli.start("demo"), cli.start("doctor", "--json")
        _triage(cli, f"cli-{uuid.uuid4().hex[:12]}")

        assert demo.process.wait(120) == 0, demo.output
        assert demo.output.count("retry in") == 4
        assert "ValueError: the card has expired; dead-lettered" in demo.output
        assert doctor.process.wait(120) == 0, doctor.output
        statuses = {check["check"]: check["status"] for check in json.loads(doctor.output)["checks"]}
        assert statuses["purge"] == "ok"


def _triage(cli, source):
    (cli.directory / "policy.toml").write_text("max_attempts = 1")
    policy = redeliver.RedeliveryPolicy.load(cli.directory / "policy.toml")
    route = (source, "--policy", "policy.toml")
    assert any(source in value for value in cli.json("explain", "--source", *route)["broker"].values())

    first, second = cli.ok("send", *route, "--lines", input=b"one\ntwo\n").split()
    with redeliver.connect(cli.url) as broker, broker.worker(source, lambda message: 1 / 0, policy=policy) as worker:
        wait_until(lambda: worker.health().dead_lettered == 2, "the dead letters")
    letters = cli.json("dlq", "list", *route)["letters"]
    assert {letter["id"]: letter["body"] for letter in letters} == {first: "one", second: "two"}

    before = cli.json("dlq", "show", *route, "--id", second)["letters"]
    assert cli.json("dlq", "purge", *route, "--yes", "--id", second, "--save", "saved.json")["count"] == 1
    assert cli.json("dlq", "import", *route, "saved.json")["count"] == 1
    assert list(map(_portable, cli.json("dlq", "show", *route, "--id", second)["letters"])) == [_portable(*before)]

    assert cli.json("dlq", "edit", *route, first, "--body-file", "-", input=b"mended")["count"] == 1
    assert cli.json("dlq", "redrive", *route)["count"] == 1
    messages = cli.take(2, source, policy=policy)
    assert {message.id: (message.body, message.attempt, bool(message.edited_at)) for message in messages} == {
        first: (b"mended", 1, True),
        second: (b"two", 1, False),
    }
    assert cli.dead_ids(source, policy=policy) == []
    assert [row["source"] for row in cli.json("status", *route)["sources"]] == [source]
    assert "is unknown" in cli.mistake("dlq", "summary", f"{source}-typo")


def _portable(record):
    """A broker's own fields say where and when this copy was stored."""
    return {name: value for name, value in record.items() if "properties" not in name}


@on_each_broker(in_ci=("rabbitmq", "kafka", "redis"))
def test_the_console_and_a_redrive_to_another_source(name, broker_url):
    source, other = (f"cli-{uuid.uuid4().hex[:12]}" for _ in range(2))
    policy = redeliver.RedeliveryPolicy(max_attempts=1)
    with redeliver.connect(broker_url) as broker, console_on(broker, source, policy=policy) as visitor:
        with broker.worker(source, lambda message: 1 / 0, policy=policy) as worker:
            broker.publish_many(source, [redeliver.Message(id.encode(), id=id) for id in "abc"])
            wait_until(lambda: worker.health().dead_lettered == 3, "the dead letters")
        assert sorted(ids_on(visitor.read("/letters", source=source))) == dead_ids(broker, source) == ["a", "b", "c"]
        question = visitor.submit(visitor.read("/letter", source=source, id="a"), "purge:", do="purge:selected")
        assert "Deleted 1 dead letter" in visitor.finish(visitor.submit(question, "/start")).text
        editor = visitor.read("/edit", source=source, id="b")
        assert "Edited and redrove 1" in visitor.finish(visitor.submit(editor, "editor", body="mended")).text

        assert broker.dead_letters(source, policy=policy).redrive(to=other) == 1
        got = []
        with broker.worker(source, got.append, policy=policy), broker.worker(other, got.append, policy=policy):
            wait_until(lambda: len(got) >= 2, "both messages")
    assert sorted((message.id, message.source, message.body) for message in got) == [
        ("b", source, b"mended"),
        ("c", other, b"c"),
    ]


@pytest.mark.broker("rabbitmq")
def test_a_listing_fails_while_another_reader_holds_the_letters(broker_url, tmp_path):
    source = f"cli-{uuid.uuid4().hex[:12]}"
    with Cli(tmp_path, broker_url) as cli, redeliver.connect(broker_url) as broker:
        cli.restore([{"id": str(number)} for number in range(300)], source)
        holder = iter(broker.dead_letters(source))
        assert len(list(itertools.islice(holder, 300))) == 300
        result = cli.run("dlq", "list", source, "--json")
        holder.close()
        assert (result.returncode, bool(json.loads(result.stdout)["truncated"])) == (1, True)
        result = cli.run("dlq", "list", source, "--json")
        assert (result.returncode, result.stderr, json.loads(result.stdout)["count"]) == (0, "", 300)
