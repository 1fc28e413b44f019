"""What the `dlq` commands show, hide and find."""

import base64
import gzip
import json
import subprocess


def packed(data):
    return {"body": base64.b64encode(data).decode(), "body_encoding": "base64"}


ZIPPED = gzip.compress(json.dumps({"order": "A-1042", "name": "Müller"}).encode())
LETTERS = [
    {"id": "escaped", "body": json.dumps({"name": "Müller 山田\u3000👩\u200d💻\x1b[2J"})},
    {"id": "zipped", **packed(ZIPPED)},
    {"id": "capitals", "body": "MÜLLER"},
    {"id": "zstd", "key": "7", **packed(b"\x28\xb5\x2f\xfd\x00\x58")},
    {"id": "other", "body": "Meier"},
]


def test_text_is_found_and_shown_as_it_was_meant(cli):
    cli.restore(LETTERS)
    result = cli.run("dlq", "list", "orders", "--contains", "Müller")
    assert [line.split()[0] for line in result.stdout.splitlines()[1:]] == ["escaped", "zipped"]
    assert "1 letter that would match in another case, such as capitals" in result.stderr
    assert '{"name": "Müller 山田\u3000👩\u200d💻\\u001b[2J"}' in result.stdout
    assert "left out 1 letter that could not be searched" in result.stderr
    shown = cli.ok("dlq", "show", "orders", "zipped")
    assert "gzip, shown decompressed" in shown
    assert '{"order": "A-1042", "name": "Müller"}' in shown
    assert subprocess.check_output(**cli.popen_arguments(["dlq", "show", "orders", "zipped", "--raw"])) == ZIPPED


def test_a_change_says_what_the_search_left_out(cli):
    cli.restore(LETTERS)
    asked = cli.run("dlq", "purge", "orders", "--contains", "Müller", input=b"n\n").stderr
    before = asked.partition("Delete 2 dead letters")[0]
    assert asked != before
    assert "1 letter that could not be searched" in before
    assert "1 letter that would match in another case" in before
    done = cli.json("dlq", "redrive", "orders", "--contains", "Müller")
    assert (done["count"], done["unsearched"], done["in_other_case"]) == (2, 1, 1)
    assert cli.dead_ids() == ["capitals", "other", "zstd"]
    assert ZIPPED in [message.body for message in cli.take(2)]
    assert "unsearched" not in cli.json("dlq", "list", "orders", "--contains", "Müller", "--id", "other")


def test_a_purge_is_not_misled_by_what_compressed_bytes_happen_to_spell(cli):
    wrapped = base64.b64encode(ZIPPED).decode()
    chance = wrapped[20:23]
    cli.restore([{"id": "wrapped", "body": wrapped}, {"id": "meant", "body": f"order {chance}"}])
    cli.ok("dlq", "purge", "orders", "--yes", f"--contains={chance}")
    assert cli.dead_ids() == ["wrapped"]


def test_passwords_are_hidden_from_the_eye_and_kept_in_the_data(cli):
    error, logo = "can't reach postgres://shop:sesame@db", "https://cdn.example:443/logo@2x.png"
    body = json.dumps({"password": "sesame", "logo": logo})
    headers = {"Authorization": "Basic sesame", "secretary": "Ann"}
    history = [{"attempt": 1, "at": "2026-03-02T01:00:00Z", "error_type": "OSError", "error_message": error}]
    fields = {"body": body, "headers": headers, "error_message": error, "traceback": error, "history": history}
    cli.restore([{"id": "a", **fields}])
    for command in ("summary", "list", "show"):
        result = cli.run("dlq", command, "orders")
        assert ("sesame" in result.stdout, "shop:***@db" in result.stdout) == (False, True)
        assert "*** hides what looks like a password" in result.stderr
    assert logo in result.stdout
    assert "secretary=Ann" in result.stdout

    cli.ok("dlq", "purge", "orders", "--yes", "--save", "saved.json")
    cli.ok("dlq", "import", "orders", "saved.json")
    cli.ok("dlq", "edit", "orders", "a", EDITOR="sed -i s/logo/icon/")
    (message,) = cli.take(1)
    assert (message.body.decode(), message.headers) == (body.replace("logo", "icon", 1), headers)


def test_a_terminal_gets_right_to_left_text_in_order_and_no_raw_controls(cli):
    cli.restore([{"id": "a", "body": '{"שם": "דוד בע\\"מ"}\x1b[2J'}])
    assert '{"שם\u200e": "דוד בע\\"מ\u200e"}' in cli.in_terminal("dlq", "show", "orders")
    assert "\u200e" not in cli.ok("dlq", "show", "orders")
    assert "\\x1b[2J" in cli.in_terminal("dlq", "show", "orders", "--raw")
