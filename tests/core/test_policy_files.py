import json
import sys

import pytest

from redeliver import PolicyError, RedeliveryPolicy, Rule

TOML = """\
version = 1
initial_delay = "5 s"  # café
multiplier = 2
max_attempts = 5
max_delay = "1m30s"
max_age = "1d"
jitter = 0.1
dead_letter = "{source}.dead"

[[rules]]
on = "httpx.TimeoutException"
delays = [1, "250ms"]
"""
FIELDS = {"initial_delay": 5, "multiplier": 2, "max_attempts": 5, "max_delay": 90, "max_age": 86400, "jitter": 0.1}
FIELDS["dead_letter"] = "{source}.dead"
RULE = {"on": "httpx.TimeoutException", "delays": [1, 0.25]}
EXPECTED = RedeliveryPolicy(**FIELDS, rules=[Rule(**RULE)])
NAMED = "jitter = 0.5\n[policies.payments]\nmax_attempts = 9\n[policies.e-mail]\ndelays = [1, 2]\n"


@pytest.fixture
def load(tmp_path):
    def load(content, name=None, file="policy.toml"):
        (tmp_path / file).write_bytes(content if isinstance(content, bytes) else content.encode())
        return RedeliveryPolicy.load(tmp_path / file, name)

    return load


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("policy.toml", TOML),
        ("policy.toml", TOML.encode("utf-8-sig")),
        ("policy.toml", TOML.encode("utf-16")),
        ("POLICY.TOML", TOML.replace("\n", "\r\n")),
        ("policy.toml", TOML.replace("max_", "max-").replace("= 5\n", '= "5"\n').replace("= 1\n", '= "1"\n')),
        ("policy.json", json.dumps({**FIELDS, "max_attempts": 5.0, "rules": [RULE]}).encode("utf-8-sig")),
        ("policy.txt", json.dumps({**FIELDS, "delays": None, "rules": [RULE]})),
        (
            "pyproject.toml",
            '[project]\nname = "x"\n[tool.redeliver]\n' + TOML.replace("[[rules", "[[tool.redeliver.rules"),
        ),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "typed", "json", "sniffed", "pyproject"],
)
def test_files_as_people_save_them(load, file, content):
    assert load(content, file=file) == EXPECTED


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("p.toml", "max_atempts = 3", "'max_atempts'; did you mean 'max_attempts'"),
        ("p.toml", "max_retries = 3", "counts the first"),
        ("p.toml", "[[rules]]\non = 'KeyError'\ndelay = [1]", r"rules\[0\].*did you mean 'delays'"),
        ("p.toml", "[[rules]]\non = 'KeyError'\ndead_letter = 'x'", "move it above"),
        ("p.toml", "[[rules]]\nmax_attempts = 1", "needs the exception"),
        ("p.toml", "[rules]\non = 'KeyError'", r"\[\[rules\]\]"),
        ("p.toml", "initial_delay = 5s", "not valid TOML.*line 1"),
        ("p.toml", "initial_delay = '1,5 s'", "initial_delay must be a duration"),
        ("p.toml", "# café".encode("cp1252"), "line 1 is not UTF-8"),
        ("p.toml", "", "sets nothing"),
        ("p.toml", "version = 2", "upgrade"),
        ("p.toml", "#" * 300_000, "256 KiB"),
        ("p.toml", "a = " + "[" * 100_000, "nests"),
        ("p.toml", "a." * 100_000 + "b = 1", "nests"),
        ("p.toml", "x = {" + "a." * 100_000 + "b = 1}", "nests"),
        ("p.json", "[" * 100_000, "nests"),
        ("p.json", '{"jitter": 0, "jitter": 1}', "twice"),
        ("p.json", '{"multiplier": NaN}', "multiplier"),
        ("p.json", "[]", "an object"),
        ("pyproject.toml", "[project]", r"\[tool.redeliver\]"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_names_the_file_and_the_cure(load, file, content, complaint):
    with pytest.raises(PolicyError, match=f"{file}: .*{complaint}"):
        load(content, file=file)


def test_a_missing_file(tmp_path):
    with pytest.raises(PolicyError, match=r"nope.toml.*check the path"):
        RedeliveryPolicy.load(tmp_path / "nope.toml")


def test_named_policies_share_the_top_level_fields(load):
    assert load(NAMED, "payments") == RedeliveryPolicy(jitter=0.5, max_attempts=9)
    assert load(NAMED, "e-mail") == RedeliveryPolicy(jitter=0.5, delays=[1, 2])
    assert load(NAMED) == RedeliveryPolicy(jitter=0.5)
    with pytest.raises(PolicyError, match="'payments', 'e-mail'"):
        load(NAMED, "other")
    with pytest.raises(PolicyError, match="give the name"):
        load(NAMED.removeprefix("jitter = 0.5"))


def test_the_environment_overrides_a_field(load, monkeypatch):
    monkeypatch.setenv("REDELIVER_POLICY_JITTER", "0.25")
    monkeypatch.setenv("REDELIVER_POLICY_MAX_ATTEMPTS", "2")
    monkeypatch.setenv("REDELIVER_POLICY_PAYMENTS_DELAYS", "1s, 2m, 3h")
    assert load(NAMED, "e-mail") == RedeliveryPolicy(jitter=0.25, delays=[1])
    assert load(NAMED, "payments") == RedeliveryPolicy(jitter=0.25, delays=[1, 120, 10800])


@pytest.mark.parametrize(("variable", "complaint"), [("MAX_ATTEMPTS", "whole number"), ("MAX_ATEMPTS", "did you mean")])
def test_a_bad_override_names_its_variable(load, monkeypatch, variable, complaint):
    monkeypatch.setenv(f"REDELIVER_POLICY_{variable}", "lots")
    with pytest.raises(PolicyError, match=f"REDELIVER_POLICY_{variable}.*{complaint}"):
        load(TOML)


def test_loading_imports_nothing(load, tmp_path, monkeypatch):
    (tmp_path / "tripwire.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    assert load("[[rules]]\non = 'tripwire.Error'").rules[0].on == ("tripwire.Error",)
    assert "tripwire" not in sys.modules


def test_a_file_whose_rules_and_delays_multiply_is_refused_with_the_limit(tmp_path):
    file = tmp_path / "policy.json"
    file.write_text(json.dumps({"delays": [1] * 10_000, "rules": [{"on": "E"}] * 15_000}, separators=(",", ":")))
    with pytest.raises(PolicyError, match="1,000,000 at most"):
        RedeliveryPolicy.load(file)


@pytest.mark.parametrize("value", [-1, 0, "unlimited", None])
def test_a_wish_for_endless_attempts_gets_the_cure(tmp_path, value):
    file = tmp_path / "policy.toml"
    file.write_text(f"max_attempts = {'inf' if value is None else json.dumps(value)}")
    with pytest.raises(PolicyError, match="set max_age"):
        RedeliveryPolicy.load(file)
