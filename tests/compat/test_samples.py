"""Whatever a release stored opens whole."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import attrs
import psycopg
import pytest

import redeliver
from redeliver._policy.policy_file import PolicyFile
from redeliver.adapter import Outgoing, Stats, find_adapter
from tests.compat import scenario
from tests.compat.scenario import IN_ORDER, SOURCE
from tests.compat.stores import STORES
from tests.kafka.support import Native
from tests.waiting import until

SAMPLES = Path(__file__).with_name("samples")
FILE = "sqlite:///shop.db"
ERROR = "ValueError: café is closed"
SLOW = {"kafka", "kafka-logs", "pulsar", "rabbitmq", "sqs"}
"""These take seconds each, so without --everywhere only the oldest releases' are opened."""

OLDEST = {"0.1.0", "a4dfc40"}


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def releases_with(sample):
    folders = sorted(path.parent for path in SAMPLES.glob(f"*/{sample}"))
    assert folders, sample
    return folders


def for_each(sample):
    return pytest.mark.parametrize("samples", releases_with(sample), ids=lambda folder: folder.name)


def on_brokers(names, suffix=""):
    """Each of these brokers, with each release's sample of it."""
    cases = []
    for name in names:
        for folder in releases_with(f"{name}{suffix}.json"):
            marks = [pytest.mark.broker(name)]
            if name + suffix in SLOW and folder.name not in OLDEST:
                marks.append(pytest.mark.everywhere)
            cases.append(pytest.param(folder, name, marks=marks, id=f"{folder.name}-{name}"))
    return pytest.mark.parametrize(("samples", "name"), cases)


def load(path, source=SOURCE):
    return json.loads(path.read_text().replace(SOURCE, source))


def assert_whole(message, name, *, attempt=1, last_error=None):
    assert (message.body, message.key) == (scenario.BODY + name.encode(), f"key of {name}")
    assert (message.content_type, message.attempt, message.last_error) == ("x/sample", attempt, last_error)
    assert message.headers.items() >= scenario.HEADERS.items()


def assert_the_only_letter(letters, recorded):
    """A later release's letters have more fields."""
    (letter,) = map(scenario.plain_letter, letters)
    assert {name: letter[name] for name in recorded} == recorded


def assert_opens_whole(url, source, recorded_letter, **route):
    with redeliver.connect(url) as broker:
        letters = broker.dead_letters(source, **route)
        assert_the_only_letter(letters, recorded_letter)

        seen = scenario.handle(broker, source, 2, reject="waiting", **route)
        assert seen.keys() == {"ready", "waiting"}
        assert_whole(seen["ready"], "ready")
        assert_whole(seen["waiting"], "waiting", attempt=2, last_error=ERROR)
        (history,) = (letter.history for letter in letters if letter.message.id == "waiting")
        stored = [(1, "ValueError")] if "history" in recorded_letter else []
        assert [(each.attempt, each.error_type) for each in history] == [*stored, (2, "redeliver.Reject")]

        letters.redrive()
        assert_whole(scenario.handle(broker, source, 2, **route)["dead"], "dead")
        assert list(letters) == []


def assert_goes_on_from_its_note(url, source, last_error=ERROR, state_dir="an empty folder"):
    with redeliver.connect(url) as broker:
        (message,) = scenario.handle(broker, source, 1, ordered=True, state_dir=state_dir).values()
    assert_whole(message, "waiting", attempt=2, last_error=last_error)


@for_each("headers.json")
def test_the_headers_of_a_retry_and_a_dead_letter(samples):
    sample = load(samples / "headers.json")
    with contextlib.closing(find_adapter("sqlite")(FILE)) as adapter:
        for each in sample["stored"]:
            # The native fields are left empty, so that all must come from the headers.
            message = Outgoing(each["body"].encode("latin-1"), each["headers"], "")
            assert list(adapter.send(each["to"], [message])) == [None]
    assert_opens_whole(FILE, SOURCE, sample["letter"])


@for_each("shop.db")
def test_the_sqlite_file(samples):
    shutil.copy(samples / "shop.db", ".")
    sample = load(samples / "sqlite.json")
    assert_opens_whole(FILE, SOURCE, sample["letter"], subscription="billing")
    if "noted" in sample:
        assert_goes_on_from_its_note(FILE, sample["noted"])
    with redeliver.connect(FILE) as broker:
        untouched = scenario.handle(broker, SOURCE, 3, subscription="audit")
        assert untouched.keys() == {"dead", "waiting", "ready"}
        for name, message in untouched.items():
            assert_whole(message, name)
        assert broker.stats(SOURCE, subscription="billing").waiting == 1  # the one that is not due


@pytest.mark.broker("postgres")
@for_each("postgres.json")
def test_postgresqls_tables(samples, broker_url):
    sample, schema = load(samples / "postgres.json"), f"sample_{os.urandom(4).hex()}"
    with psycopg.connect(broker_url) as database:
        database.execute(re.sub(r"(?<=[ '])redeliver(?=[.;])", schema, "\n".join(sample["sql"])))
        database.execute(f"UPDATE {schema}.messages SET due = least(due, now())")  # The writer's clock may be ahead.
    url = f"{broker_url}?schema={schema}"
    assert_opens_whole(url, SOURCE, sample["letter"], subscription="billing")
    assert_goes_on_from_its_note(url, sample["noted"])
    with redeliver.connect(url) as broker:
        assert scenario.handle(broker, SOURCE, 3, subscription="audit").keys() == {"dead", "waiting", "ready"}


def put_back(path, name, url):
    source = f"sample-{os.urandom(4).hex()}"
    sample = load(path, source)
    with contextlib.closing(STORES[name](url)) as store:
        store.write(sample["stored"])
    return source, sample


@on_brokers(STORES)
def test_a_brokers_names_keys_and_messages(samples, name, broker_url):
    source, sample = put_back(samples / f"{name}.json", name, broker_url)
    assert_opens_whole(broker_url, source, sample["letter"])


@on_brokers(["kafka", "redis"], "-notes")
def test_a_note_on_the_broker(samples, name, broker_url):
    source, _ = put_back(samples / f"{name}-notes.json", name, broker_url)
    assert_goes_on_from_its_note(broker_url, source, None if name == "kafka" else ERROR)  # A commit has little room.


@on_brokers(["sqs"], "-fifo")
def test_the_tag_that_counts_a_fifo_messages_attempts(samples, name, broker_url):
    source, _ = put_back(samples / "sqs-fifo.json", name, broker_url)
    with contextlib.closing(STORES[name](broker_url)) as store:  # As the attempt that failed did.
        queue = store.client.get_queue_url(QueueName=f"{source}.fifo")["QueueUrl"]
        assert store.client.receive_message(QueueUrl=queue, VisibilityTimeout=0)["Messages"]
    seen = []
    with scenario.lambda_on(broker_url, f"{source}.fifo", seen.append) as call:
        until(lambda: call() and seen)
    assert [(message.body, message.attempt) for message in seen] == [(b"waiting", 2)]


@on_brokers(["kafka"], "-logs")
def test_kafkas_removal_marks_and_acks_past_a_gap(samples, name, broker_url):
    source, sample = put_back(samples / "kafka-logs.json", name, broker_url)
    (foreign,) = (each for each in sample["stored"]["topics"][source]["records"] if not each["headers"])
    with redeliver.connect(broker_url) as broker:
        letters = broker.dead_letters(source)
        assert_the_only_letter(letters, sample["letter"])
        assert letters.redrive() == 1
        assert Native(broker_url.partition("://")[2]).stored(f"{source}-dlt") == 0

        seen = scenario.handle(broker, source, 6)
        (retried,) = (seen.pop(each) for each in list(seen) if each.startswith(source))
        stored_ids = re.findall(rf'"({source}:0:4:{foreign["timestamp"]}[^"]*)"', json.dumps(sample))
        assert {retried.id} == set(stored_ids)
        assert (retried.body, retried.attempt, retried.properties["raw_key"]) == (b"another producer's", 2, b"\xff")
        assert seen.keys() == {"unfinished", "unfinished too", "delayed", "dead", "dead and redriven"}
        for identity, message in seen.items():
            assert_whole(message, identity)
        assert broker.stats(source) == Stats(ready=0, waiting=0, dead=0)


@pytest.mark.parametrize(("max_crashes", "condemned"), [(3, ["killer"]), (4, [])])
@for_each("journal")
def test_the_journal_counts_exactly_its_three_crashes(samples, max_crashes, condemned):
    # A new database has counted no deliveries, so only the journal knows. A copy has a new date, so it has not expired.
    shutil.copytree(samples / "journal", "journal", copy_function=shutil.copy)
    handled = []
    with redeliver.connect(FILE) as broker:
        for name in ("killer", "innocent"):
            scenario.publish(broker, SOURCE, name)
        with broker.worker(SOURCE, handled.append, state_dir="journal", max_crashes=max_crashes) as worker:
            until(lambda: worker.health().handled + worker.health().dead_lettered == 2)
        letters = [(letter.message.id, letter.reason) for letter in broker.dead_letters(SOURCE)]
    assert letters == [(name, "crashed") for name in condemned]
    assert {message.id for message in handled} == {"killer", "innocent"} - set(condemned)


@for_each("state")
def test_a_note_and_an_open_breaker_on_disk(samples):
    shutil.copytree(samples / "state", "state", copy_function=shutil.copy)
    events = []
    with redeliver.connect(FILE) as broker:
        scenario.publish(broker, IN_ORDER, "waiting")
        with broker.worker(SOURCE, print, breaker=scenario.BREAKER, state_dir="state", on_event=events.append):
            until(lambda: "paused" in (event.kind for event in events))
    assert_goes_on_from_its_note(FILE, IN_ORDER, state_dir="state")


@for_each("saved-letters-mean.json")
def test_a_saved_letter_with_its_history(samples):
    with redeliver.connect("memory://") as broker:
        letters = broker.dead_letters(SOURCE)
        assert letters.restore(samples / "saved-letters.json") == 1
        assert_the_only_letter(letters, load(samples / "saved-letters-mean.json")["letter"])


@for_each("policies.json")
def test_policy_files(samples):
    recorded = load(samples / "policies.json")
    assert len(recorded) >= 6
    for each in recorded:
        assert scenario.plain_policy(samples / each["file"], each["name"]) == each["means"], each["file"]


@pytest.mark.parametrize("file", ["policy.toml", "policy.json"])
def test_where_causes_and_discard_in_a_policy_file(file):
    policy = redeliver.RedeliveryPolicy.load(SAMPLES / "0.2.0" / file)

    def action(code, name):
        error = RuntimeError()
        error.__cause__ = OSError(code, "no", Path(name))
        return policy.decide(error, attempt=1).action

    assert [action(2, "a.csv"), action(13, "a.csv")] == ["discard", "discard"]
    assert [action(5, "a.csv"), action(2, "a.txt")] == ["retry", "retry"]


@pytest.mark.parametrize(
    ("file", "sources"),
    [
        ("policy.toml", {"payments": ("payments", 5, True), "shop.audit": ("audit", 2, False)}),
        ("policy.json", {"payments": ("payments", 5, True)}),
        ("shared/pyproject.toml", {"orders": (None, None, True)}),
    ],
)
def test_the_sources_of_a_policy_file(file, sources):
    read = PolicyFile.load(path := SAMPLES / "0.2.0" / file)
    assert {name: attrs.astuple(table)[:3] for name, table in read.sources.items()} == sources
    for source, (policy, *_) in sources.items():
        assert read.policy_for(source) == redeliver.RedeliveryPolicy.load(path, policy)
