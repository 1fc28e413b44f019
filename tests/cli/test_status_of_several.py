"""A repeated --broker, and counts that would mislead."""

import contextlib
import json
import re
import socket
import uuid
from urllib.parse import urlsplit

import boto3
import kombu
import pytest
import stomp

import redeliver
from redeliver._cli import status
from redeliver._letters.overview import broker_names, doubt_about_zero
from redeliver_sqlite import SQLiteAdapter
from tests.cli.support import Cli
from tests.rabbitmq.support import manage
from tests.waiting import until


@pytest.fixture
def two(cli, tmp_path):
    """The flags for two brokers. The second has the most dead letters."""
    (tmp_path / "far away").mkdir()
    other = Cli(tmp_path / "far away")
    cli.restore([{"id": "a"}], "orders")
    other.restore([{"id": "b"}, {"id": "c"}], "payments")
    with redeliver.connect(other.url) as broker:
        broker.declare("idle")
        broker.publish("late", b"", delay="1h")
    return ["--broker", cli.url, "--broker", other.url]


@pytest.fixture
def silent():
    """It takes a connection, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"redis://ann:sesame@127.0.0.1:{server.getsockname()[1]}?socket_timeout=600"


def test_the_worst_source_of_all_brokers_comes_first(cli, two):
    rows = cli.json("status", *two)["sources"]
    assert [row["source"] for row in rows] == ["payments", "orders", "late", "idle"]
    assert [row["broker"] for row in rows[:2]] == [two[3], two[1]]
    lines = cli.ok("status", REDELIVER_BROKER=two[3]).splitlines()  # It has a space, and is still one URL.
    assert [line.split()[0] for line in lines] == ["SOURCE", "payments", "late", "idle"]


def test_a_named_source_must_be_on_one_of_them(cli, two):
    assert [row["dead"] for row in cli.json("status", "orders", "--max-dead", "1", *two)["sources"]] == [1]
    result = cli.run("status", "ordres", *two)
    assert (result.returncode, "did you mean orders?" in result.stderr) == (1, True)


def test_a_policy_from_a_pipe_is_for_all_of_them(cli, two):
    found = cli.json("status", "--policy", "/dev/stdin", *two, input=b"max_attempts = 2")
    assert len(found["sources"]) == 4


def test_a_broker_that_fails_hides_no_other(cli, two):
    result = cli.run("status", "--broker", "sqlite:///typo.db", *two, "--json")
    found = json.loads(result.stdout)
    assert (result.returncode, len(found["sources"])) == (1, 4)
    assert [bool(each["error"]) for each in found["brokers"]] == [True, False, False]
    assert not (cli.directory / "typo.db").exists()


def test_the_others_are_shown_while_one_is_silent(cli, two, silent):
    running = cli.start("status", "--broker", silent, *two)
    running.wait_for("waiting for redis://127.0.0.1")
    running.wait_for("payments")
    assert "sesame" not in running.output


def test_a_silent_broker_counts_as_down_in_the_end(silent, monkeypatch):
    monkeypatch.setattr(status, "_LATE", 0)
    monkeypatch.setattr(status, "_SILENT", 0.2)
    with pytest.raises(redeliver.RedeliverError, match=r"redis://127.0.0.1:\d+: there was no answer"):
        status.status(broker=[silent, "memory://"])


def test_brokers_have_different_names_and_no_passwords():
    urls = ["amqp://a:sesame@mq/x?heartbeat=5", "redis://a:sesame@db", "redis://b:sesame@db", "redis://b:other@db"]
    assert broker_names(urls) == ["amqp://mq/x", "redis://a:***@db", "redis://b:***@db", "redis://b:***@db (2)"]


@pytest.mark.parametrize("command", ["dlq purge orders --yes", "send orders hello"])
def test_other_commands_refuse_a_second_broker(cli, two, command):
    assert "more than once" in cli.mistake(*command.split(), *two, status=2)


def test_one_broker_may_be_named_twice(cli, two):
    assert cli.json("dlq", "list", "orders", *two[:2], f"--broker={two[1]}")["count"] == 1


def test_a_subscription_that_no_broker_has_is_not_covered_by_another(cli, two):
    listeners = [f"app.listen('orders', subscription={name!r})(print)" for name in (None, "audit")]
    (cli.directory / "shop.py").write_text("\n".join(["import redeliver", "app = redeliver.App()", *listeners]))
    result = cli.run("status", "--app", "shop:app", "--max-dead", "5", *two)
    assert (result.returncode, "orders (subscription audit) is unknown" in result.stderr) == (1, True)


def test_explain_makes_no_file(cli):
    assert "does not exist yet" in cli.json("explain")["broker"]["file"]
    assert list(cli.directory.iterdir()) == []


def test_status_does_not_say_0_of_letters_that_are_elsewhere(cli):
    cli.restore([{"id": "a", "reason": "exhausted"}], policy=redeliver.RedeliveryPolicy(dead_letter="graveyard"))
    result = cli.run("status", "--max-dead", "0")
    assert (result.returncode, result.stdout.split()[-1]) == (1, "unknown")
    assert "some are in graveyard" in result.stderr


def monitor(capsys, url, source):
    """Whether `--max-dead 0` passes, and what stands under DEAD."""
    passes = False
    with contextlib.suppress(redeliver.RedeliverError):
        status.status([source], [url], max_dead=0)
        passes = True
    return passes, capsys.readouterr().out.split()[-1]


@pytest.mark.parametrize(
    ("error", "shown"), [(redeliver.BrokerUnavailable, "0?"), (redeliver.AuthenticationError, "0")]
)
def test_a_look_around_that_fails_does_not_fail_a_monitor(cli, capsys, monkeypatch, error, shown):
    def refuse(adapter, route):
        raise error("no")

    with redeliver.connect(cli.url) as broker:
        broker.declare("orders")
    monkeypatch.setattr(SQLiteAdapter, "letters_elsewhere", refuse)
    assert monitor(capsys, cli.url, "orders") == (True, shown)


def fresh():
    return f"doubt-{uuid.uuid4().hex[:12]}"


def with_admin(server):
    return f"{server.url}{'&' if '?' in server.url else '?'}admin_url=http://127.0.0.1:{server.ports['http']}"


def on(name, *, in_ci=False):
    return pytest.param(name, marks=[pytest.mark.broker(name)] + [pytest.mark.everywhere] * (not in_ci))


@pytest.mark.parametrize(
    "name", ["memory", "sqlite", on("postgres", in_ci=True), *map(on, ("redis", "rabbitmq", "kafka", "pulsar"))]
)
def test_letters_under_a_policy_that_was_not_given(name, request, cli, capsys):
    url = {"memory": "memory://", "sqlite": cli.url}.get(name) or request.getfixturevalue("broker_url")
    url = with_admin(request.getfixturevalue("server")) if name == "pulsar" else url
    source, healthy = fresh(), fresh()
    policy = redeliver.RedeliveryPolicy(max_attempts=1, dead_letter=fresh())
    with redeliver.connect(url) as broker, broker.worker(source, lambda message: 1 / 0, policy=policy) as worker:
        broker.declare(healthy)
        if name != "memory":
            assert monitor(capsys, url, source)[0]
            assert monitor(capsys, url, healthy) == (True, "0")
        broker.publish(source, b"x")
        until(lambda: worker.health().dead_lettered)
        assert broker.stats(source).dead == 0
        assert doubt_about_zero(broker.dead_letters(source))
        assert doubt_about_zero(broker.dead_letters(source, policy=policy)) is None
        assert doubt_about_zero(broker.dead_letters(healthy)) is None
        assert broker.dead_letters(f"{source}x").exists() is False


@pytest.mark.broker("rabbitmq")
def test_letters_behind_a_dead_letter_exchange(server, capsys):
    source, letters = fresh(), fresh()
    with kombu.Connection(server.url) as connection, connection.channel() as channel:
        channel.exchange_declare(letters, "fanout")
        arguments = {"x-dead-letter-exchange": letters, "x-message-ttl": 0}
        channel.queue_declare(letters, durable=True, auto_delete=False)
        channel.queue_declare(source, durable=True, auto_delete=False, arguments=arguments)
        channel.queue_bind(letters, letters)
        kombu.Producer(channel).publish("x", routing_key=source)
    assert monitor(capsys, server.url, source) == (False, "unknown")
    assert monitor(capsys, server.url, letters) == (True, "0?")  # A policy's exchange would not show.
    with redeliver.connect(with_admin(server)) as broker:
        until(lambda: f"leads to {letters}" in (doubt_about_zero(broker.dead_letters(source)) or ""), pause=0.2)
        broker.publish(letters, b"", delay="1h")  # That makes a delay queue, as a worker does.
        assert monitor(capsys, with_admin(server), letters)[0]
        assert monitor(capsys, with_admin(server), source) == (False, "unknown")
        broker.declare(source)  # Its workers have a queue for their letters, and the other may be anybody's.
        assert monitor(capsys, with_admin(server), source) == (True, "0?")
        assert monitor(capsys, server.url, source) == (True, "0")


@pytest.mark.broker("rabbitmq")
@pytest.mark.everywhere
def test_a_monitor_that_may_only_read(server, capsys):
    ours, theirs, user = fresh(), fresh(), fresh()
    with redeliver.connect(server.url) as broker:
        broker.declare(ours)
        broker.publish(theirs, b"")
    manage(server, "PUT", f"users/{user}", password="sesame", tags="")
    try:
        manage(server, "PUT", f"permissions/%2F/{user}", configure="", write="", read=".*")
        for url in (server.url, with_admin(server)):
            url = re.sub("//(.*?@)?", f"//{user}:sesame@", url, count=1)
            assert monitor(capsys, url, ours) == (True, "0")
            assert monitor(capsys, url, theirs) == (True, "0?")
    finally:
        manage(server, "DELETE", f"users/{user}")


@pytest.mark.broker("sqs")
def test_letters_behind_a_redrive_policy(server, capsys):
    source, letters = fresh(), fresh()
    keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing", "region_name": "us-east-1"}
    sqs = boto3.client("sqs", endpoint_url=f"http://127.0.0.1:{urlsplit(server.url).port}", **keys)
    url = sqs.create_queue(QueueName=letters)["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    redrive = json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": 5})
    sqs.create_queue(QueueName=source, Attributes={"RedrivePolicy": redrive})
    with redeliver.connect(server.url) as broker:
        assert doubt_about_zero(broker.dead_letters(source)) is None
        sqs.send_message(QueueUrl=url, MessageBody="x")
        assert letters in doubt_about_zero(broker.dead_letters(source))
        named = redeliver.RedeliveryPolicy(dead_letter=letters)
        assert doubt_about_zero(broker.dead_letters(source, policy=named)) is None
        assert monitor(capsys, server.url, source) == (False, "unknown")
        broker.declare(source)
        assert monitor(capsys, server.url, source) == (True, "0?")


@pytest.mark.broker("kafka")
@pytest.mark.everywhere
def test_letters_in_the_topic_of_an_older_spring(server, capsys):
    source = fresh()
    with redeliver.connect(server.url) as broker:
        broker.publish(source, b"")
        assert monitor(capsys, server.url, source) == (True, "0")
        broker.publish(f"{source}.DLT", b"")
        assert monitor(capsys, server.url, source) == (False, "unknown")
        broker.declare(source)
        assert monitor(capsys, server.url, source) == (True, "0?")


@pytest.mark.broker("activemq")
@pytest.mark.everywhere
def test_letters_in_a_queue_that_classic_keeps_for_one_source(server):
    source, named = fresh(), redeliver.RedeliveryPolicy(dead_letter=fresh())
    client = stomp.Connection12([("127.0.0.1", urlsplit(server.url).port)])
    client.connect(wait=True)
    client.send(f"/queue/DLQ.{source}", "x", headers={"original-destination": f"/queue/{source}"})
    client.disconnect()
    with redeliver.connect(server.url) as broker:
        letters = broker.dead_letters(source, policy=named)
        until(lambda: f"DLQ.{source}" in (doubt_about_zero(letters) or ""), pause=0.2)


@pytest.mark.broker("activemq")
@pytest.mark.everywhere
def test_letters_in_the_shared_queue_of_classic(server):
    source, healthy = fresh(), fresh()
    client = stomp.Connection12([("127.0.0.1", urlsplit(server.url).port)])
    client.connect(wait=True)
    client.send(f"/queue/{source}", "x", headers={"persistent": "true", "expires": "1"})
    client.disconnect()
    with redeliver.connect(server.url) as broker:
        assert "ActiveMQ.DLQ" in until(lambda: doubt_about_zero(broker.dead_letters(source)), pause=0.2)
        assert doubt_about_zero(broker.dead_letters(healthy)) is None
        assert broker.dead_letters(source).purge(include_foreign=True) == 1
