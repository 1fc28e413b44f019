"""A command that did not see every letter must say so, or the next step of a script deletes what it missed."""

import json
import subprocess
import threading

import pytest

import redeliver
from redeliver._letters.view import redrive_carefully
from tests.waiting import until

pytestmark = pytest.mark.slow  # Each command tries again for 3 s.
CAUSE = "the queue is over its memory limit"


@pytest.fixture(autouse=True)
def three(cli):
    cli.restore([{"id": name} for name in "abc"])


def test_a_listing_that_was_cut_short_fails_and_is_still_one_document(cli, faulty):
    result = cli.run("dlq", "list", "orders", "--json", **faulty("truncates"))
    document = json.loads(result.stdout)
    assert (result.returncode, document["count"], document["truncated"]) == (1, 2, CAUSE)
    assert f"cut this short: {CAUSE}" in result.stderr


@pytest.mark.parametrize("command", ["summary", "show", "purge --yes --save saved.json"])
def test_a_blind_pass_never_says_that_there_are_no_letters(cli, faulty, command):
    result = cli.run("dlq", *command.split(), "orders", input=b"y\n", **faulty("is blind"))
    assert result.returncode == 1
    assert "another reader holds the letters" in result.stderr
    assert "no dead letters" not in result.stdout + result.stderr
    assert cli.dead_ids() == ["a", "b", "c"]


def test_a_reader_that_soon_leaves_is_waited_for(cli, faulty):
    result = cli.run("dlq", "list", "orders", "--json", **faulty("truncates at first"))
    assert (result.returncode, result.stderr) == (0, "")
    assert [letter["id"] for letter in json.loads(result.stdout)["letters"]] == ["a", "b", "c"]
    assert cli.json("dlq", "purge", "orders", "-y", "--save", "s.json", **faulty("is blind at first"))["count"] == 3


def test_a_pass_that_reached_its_limit_is_complete(cli, faulty):
    result = cli.run("dlq", "redrive", "orders", "--limit", "2", **faulty("truncates"))
    assert (result.returncode, result.stderr) == (0, "")


def test_letters_that_the_broker_keeps_are_sent_once(cli, faulty):
    result = cli.run("dlq", "redrive", "orders", **faulty("keeps letters"))
    assert (result.returncode, "deleting is refused" in result.stderr) == (1, True)
    assert "3 may be sent and still be letters" in result.stderr
    assert [(row["ready"], row["dead"]) for row in cli.json("status")["sources"]] == [(3, 3)]


def test_letters_that_the_broker_keeps_count_towards_the_limit(cli, faulty):
    result = cli.run("dlq", "redrive", "orders", "--limit", "2", "--rate", "19", **faulty("keeps letters"))
    assert (result.returncode, "deleting is refused" in result.stderr) == (1, True)
    assert [(row["ready"], row["dead"]) for row in cli.json("status")["sources"]] == [(2, 3)]


@pytest.mark.parametrize("how", [(), ("--careful",)])
@pytest.mark.parametrize(("fault", "sent"), [("keeps letters", 3), ("keeps letters, then disconnects", 2)])
def test_all_letters_that_the_broker_keeps_may_repeat(cli, faulty, fault, sent, how):
    """At this rate a batch is one letter."""
    result = cli.run("dlq", "redrive", "orders", "--rate", "19", "--json", *how, **faulty(fault))
    assert [(row["ready"], row["dead"]) for row in cli.json("status")["sources"]] == [(sent, 3)]
    assert (result.returncode, json.loads(result.stdout).get("may_repeat")) == (1, sent)


def test_the_progress_counts_kept_letters_among_those_that_may_repeat(cli, faulty):
    cli.restore([{"id": str(number)} for number in range(397)])
    result = cli.run("dlq", "redrive", "orders", **faulty("keeps a batch"))
    assert "redrove 200 so far; a kill now may repeat up to 400" in result.stderr


def test_the_progress_warns_of_a_batch_of_which_the_broker_keeps_all(cli, faulty):
    cli.restore([{"id": str(number)} for number in range(397)])
    result = cli.run("dlq", "redrive", "orders", **faulty("keeps letters"))
    assert "redrove 0 so far; a kill now may repeat up to 600" in result.stderr


def test_a_careful_redrive_that_is_cancelled_still_tells_of_kept_letters(monkeypatch):
    def browse(route):
        def keep_one(letters):
            browser.truncated = "deleting is refused"
            stop.set()
            return len(letters) - 1

        browser = real(route)
        browser.remove = keep_one
        return browser

    stop = threading.Event()
    with redeliver.connect("memory://") as broker:
        broker.publish_many("orders", [b"a", b"b"])
        with broker.worker("orders", lambda _: 1 / 0, policy=redeliver.RedeliveryPolicy(max_attempts=1)) as worker:
            until(lambda: worker.health().dead_lettered == 2)
        real = broker._adapter.browse
        monkeypatch.setattr(broker._adapter, "browse", browse)
        report = redrive_carefully(broker.dead_letters("orders"), stop=stop)
    assert "may have kept 1 of the letters that were sent (deleting is refused)" in report.text


def test_letters_that_a_rival_took_from_a_pass_that_was_cut_short_do_not_repeat(cli, faulty):
    result = cli.run("dlq", "redrive", "orders", "--json", **faulty("has a rival, then truncates"))
    assert (result.returncode, json.loads(result.stdout).get("may_repeat")) == (1, None)


def test_a_purge_deletes_only_the_letters_that_it_counted(cli, faulty):
    purge = cli.start("dlq", "purge", "orders", stdin=subprocess.PIPE, **faulty("truncates until asked"))
    purge.wait_for("Delete 2 dead letters")
    cli.ok("dlq", "purge", "orders", "--yes", "--id", "a")
    (cli.directory / "asked").touch()
    purge.process.communicate(b"y\n", timeout=60)
    assert (purge.process.returncode, cli.dead_ids()) == (1, ["c"])


@pytest.mark.parametrize(
    ("command", "fault", "status"), [("list", "SIGINT in read", 130), ("summary", "SIGTERM in read", 143)]
)
def test_a_reading_that_a_signal_cut_short_says_so(cli, faulty, command, fault, status):
    assert "incomplete" in cli.mistake("dlq", command, "orders", status=status, **faulty(fault))


def test_a_purge_that_is_stopped_inside_its_first_removal_says_so_and_names_its_file(cli, faulty):
    result = cli.run("dlq", "purge", "orders", "--yes", "--save", "s.json", **faulty("SIGTERM in remove"))
    assert (result.returncode, cli.dead_ids()) == (143, [])
    assert ("perhaps more" in result.stdout, "s.json" in result.stdout) == (True, True)
    assert cli.json("dlq", "import", "orders", "s.json") == {"count": 3}


def test_a_letter_that_can_not_be_saved_whole_is_named_and_stays(cli, faulty):
    result = cli.run("dlq", "purge", "orders", "--save", "s.json", input=b"y\n", **faulty("can't read b"))
    assert (result.returncode, cli.dead_ids()) == (1, ["b"])
    assert result.stdout == "Purged 2 dead letters of orders. They are in s.json.\n"
    assert "b: it is a map" in result.stderr
