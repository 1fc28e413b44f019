import subprocess
import sys

import pytest

import testbed


@pytest.mark.parametrize(
    ("arguments", "status", "says"),
    [
        ("dlq lsit orders", 2, "No such command 'lsit'"),
        ("dlq list", 2, "redeliver dlq list --help"),
        ("dlq list orders --limit many", 2, "--limit"),
        ("run json:loads", 1, "--source"),
        ("dlq purge orders --older-than soon", 1, "--older-than must be a duration"),
        ("dlq list orders --older-than 2h --newer-than 1h", 1, "swap the two"),
        ("dlq redrive orders --rate nan", 1, "--rate must be"),
        ("dlq list orders --policy-name fast", 1, "pass --policy FILE too"),
        ("dlq list orders --option a=1", 1, "sqlite:// has no options"),
        ("dlq purge orders --contains=", 1, "--contains takes some text"),
        ("dlq list orders --reason tired", 1, "one of exhausted, expired"),
        ("send orders x --header tenant", 1, "--header takes NAME=VALUE"),
        ("send orders x --lines", 1, "leave out BODY"),
        ("send orders x --broker pigeon://localhost", 1, "no adapter handles pigeon://"),
        ("explain absent.toml", 1, "absent.toml: can't read"),
    ],
)
def test_a_mistake_is_one_line(cli, arguments, status, says):
    assert says in cli.mistake(*arguments.split(), status=status)


def test_without_a_broker_both_ways_to_name_one_are_given(cli):
    assert "--broker URL or set REDELIVER_BROKER" in cli.mistake("dlq", "list", "orders", REDELIVER_BROKER="")


@pytest.mark.parametrize(
    "arguments",
    [
        ["dlq", "list", "orders", "amqp://ann:open sesame@127.0.0.1:{port}"],
        ["dlq", "list", "orders", "--limit=redis://127.0.0.1:{port}?password=sesame"],
        ["explain", "amqp://ann:sesame@127.0.0.1:{port}"],
        ["doctor", "--json", "--broker", "ann:sesame@127.0.0.1:{port}"],
        ["doctor", "--broker", "redis://ann:sesame@127.0.0.1:{port}"],
        ["run", "os:getenv", "--source", "orders", "--broker", "redis://ann:sesame@127.0.0.1:{port}"],
    ],
)
def test_no_password_is_printed(cli, arguments):
    port = testbed.free_port()
    result = cli.run(*(argument.format(port=port) for argument in arguments), REDELIVER_DEBUG="1")
    assert result.returncode
    assert "error: " in result.stderr
    assert "sesame" not in result.stdout + result.stderr


def test_a_careless_adapter_gives_away_neither_a_traceback_nor_a_password(cli, faulty):
    line = cli.mistake("send", "orders", "x", "--broker", "faulty://ann:open sesame@host", **faulty("careless"))
    assert line == "error: RuntimeError: can't reach faulty://ann:***@host at all"


def test_options_take_their_fields_types(cli, faulty):
    options = ["--option", "label=123", "--option", "lanes=4", "--option", 'producer={"batch": true}']
    shown = cli.json("explain", *options, **faulty())["broker"]["options"]
    assert shown == "Options(label='123', lanes=4, producer={'batch': True})"
    assert "did you mean lanes?" in cli.mistake("explain", "--option", "lane=4", **faulty())
    assert "'lanes' must be" in cli.mistake("explain", "--option", "lanes=many", **faulty())


def test_python_dash_m_and_a_bare_command_give_help():
    result = subprocess.run([sys.executable, "-m", "redeliver"], capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Usage: redeliver ")


def test_only_the_help_of_export_looks_for_its_targets(cli):
    program = (
        "import importlib.metadata as m; m.entry_points = None\n"
        "import runpy; runpy.run_module('redeliver', run_name='__main__')"
    )
    subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, check=True)
    assert "One of activemq, activemq-jms, artemis" in cli.ok("export", "--help")


def test_closed_and_full_streams(cli):
    def shell(script):
        result = subprocess.run(**{**cli.popen_arguments([]), "args": ["sh", "-c", script]}, capture_output=True)
        return result.returncode, result.stderr.decode()

    assert shell("redeliver send orders x >&-") == (0, "")
    assert shell("redeliver send orders <&-") == (1, "error: standard input is closed; pass the body as an argument\n")
    assert shell("redeliver explain >/dev/full") == (1, "error: OSError: [Errno 28] No space left on device\n")
