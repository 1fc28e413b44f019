import json
import re
from pathlib import Path

import pytest

from tests.cli.support import Cli


def test_an_edited_letter_goes_only_to_its_subscription_under_its_id(cli):
    cli.ok("send", "orders", "x", "--id", "first", "--subscription", "audit")
    cli.restore([{"id": "a", "body": "bad", "headers": {"tenant": "acme"}}, {"id": "b"}], subscription="billing")
    assert "pass --subscription audit or pass --subscription billing" in cli.mistake("dlq", "edit", "orders", "a")
    cli.ok("dlq", "edit", "orders", "a", "--subscription", "billing", "--body-file", "-", input=b"\xffgood")
    (message,) = [message for message in cli.take(2, subscription="billing") if message.id == "a"]
    assert (message.body, message.headers, message.attempt) == (b"\xffgood", {"tenant": "acme"}, 1)
    assert message.edited_at is not None
    assert cli.dead_ids(subscription="billing") == ["b"]
    assert cli.json("status", "orders", "--subscription", "audit")["sources"][0]["ready"] == 1


def test_the_editor_decides(cli):
    cli.restore([{"id": "a", "body": '{"sku": null}'}])
    edit = ("dlq", "edit", "orders", "a")
    assert "--body-file" in cli.mistake(*edit, EDITOR="", VISUAL="")
    assert "status 1" in cli.mistake(*edit, EDITOR="false")
    assert "unchanged" in cli.mistake(*edit, EDITOR="echo >>")
    assert cli.dead_ids() == ["a"]
    cli.ok(*edit, EDITOR="sed -i.bak s/null/7/", TMPDIR=str(cli.directory))
    assert [message.body for message in cli.take(1)] == [b'{"sku": 7}']


def test_an_edit_is_kept_when_its_letter_has_gone_meanwhile(cli):
    cli.restore([{"id": "a", "body": "bad"}])
    editor = "redeliver dlq purge orders --yes >/dev/null; printf good >"
    result = cli.run("dlq", "edit", "orders", "a", EDITOR=editor, TMPDIR=str(cli.directory))
    assert result.returncode == 1
    assert Path(re.search(r"kept in (\S+);", result.stderr)[1]).read_bytes() == b"good"


def test_an_id_that_two_bodies_share_is_not_guessed_at(cli):
    cli.restore([{"id": "a", "body": "one"}, {"id": "a", "body": "two"}])
    edit = ("dlq", "edit", "orders", "a", "--body-file", "-")
    assert "different bodies" in cli.mistake(*edit, input=b"new")
    cli.ok(*edit, "--contains", "two", input=b"new")
    assert [letter["body"] for letter in cli.json("dlq", "list", "orders")["letters"]] == ["one"]


def test_saved_letters_come_back_whole_on_another_broker(cli, tmp_path):
    cli.bury({"a": KeyError("sku"), "b": ValueError("ž")}, headers={"tenant": "acme"})
    before = cli.json("dlq", "show", "orders", "--limit", "9")
    assert "They are in saved.json" in cli.ok("dlq", "purge", "orders", "--save", "saved.json", input=b"y\n")
    assert cli.dead_ids() == []
    assert json.loads((tmp_path / "saved.json").read_text())["letters"] == before["letters"]
    other = Cli(tmp_path, f"sqlite:///{tmp_path / 'other.db'}")
    assert other.json("dlq", "import", "orders", "saved.json") == {"count": 2}
    assert other.json("dlq", "show", "orders", "--limit", "9") == before


def test_a_listing_can_be_imported_too(cli):
    cli.restore([{"id": "a"}, {"id": "b"}])
    (cli.directory / "listed.json").write_text(cli.ok("dlq", "list", "orders", "--json"))
    cli.ok("dlq", "import", "refunds", "listed.json")
    assert cli.dead_ids("refunds") == ["a", "b"]


def test_an_import_does_not_make_a_subscription_by_mistake(cli):
    cli.restore([{"id": "a"}], subscription="billing")
    assert "pass --subscription billing" in cli.mistake("dlq", "import", "orders", "made-up.json")


def test_looking_at_a_mistyped_file_does_not_make_it(cli):
    assert "does not exist" in cli.mistake("dlq", "list", "orders")
    assert list(cli.directory.iterdir()) == []


@pytest.mark.parametrize(
    ("file", "says"), [("made-up.json", "exists"), ("/dev/null", "not a plain file"), ("no/such.json", "can't write")]
)
def test_nothing_is_deleted_without_a_safe_file(cli, file, says):
    cli.restore([{"id": "a"}])
    assert says in cli.mistake("dlq", "purge", "orders", "--yes", "--save", file)
    assert cli.dead_ids() == ["a"]
