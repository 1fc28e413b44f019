"""The parsers that the project wrote give a value or a clear refusal, whatever they are fed."""

import contextlib
import json
from datetime import timedelta
from urllib.parse import quote

from hypothesis import given, settings
from hypothesis import strategies as st

import redeliver
from redeliver import ConfigurationError, PolicyError, RedeliveryPolicy
from redeliver._message.error_text import clean
from redeliver._shared.durations import format_duration, to_timedelta
from redeliver.adapter import Header, hide_password
from redeliver.testing import VirtualClock
from tests.core.helpers import Recorder, send_raw
from tests.core.test_policy_files import TOML

any_text = st.text(st.characters())
numeric_text = st.text("0123456789.-+e_ ²٣", max_size=25) | st.integers().map(str)
duration_text = st.text("0123456789. msdhwuµ-e", max_size=120)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | any_text | numeric_text | duration_text
KEYS = ["initial_delay", "multiplier", "max_attempts", "dead_letter", "max_delay"]
KEYS += ["jitter", "delays", "max_age", "rules", "on", "policies", "default", "tool", "redeliver", "version"]
documents = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner), max_leaves=8
)
HEADERS = [value for name, value in vars(Header).items() if name.isupper()]


@settings(max_examples=500)
@given(any_text | duration_text)
def test_durations(text):
    with contextlib.suppress(PolicyError):
        assert RedeliveryPolicy(max_age=text).max_age >= timedelta(0)


@given(st.timedeltas(timedelta(0), timedelta(days=30)))
def test_a_formatted_duration_reads_back(duration):
    assert to_timedelta(format_duration(duration)) == duration


def loads_or_refuses(path, data):
    path.write_bytes(data)
    try:
        assert RedeliveryPolicy.load(path).describe()
    except PolicyError as error:
        assert str(path) in str(error)


@settings(max_examples=400)
@given(document=st.dictionaries(st.sampled_from(KEYS), documents, max_size=3))
def test_json_files(tmp_path_factory, document):
    loads_or_refuses(tmp_path_factory.getbasetemp() / "fuzz.json", json.dumps(document).encode())


@settings(max_examples=400)
@given(at=st.integers(0, len(TOML)), cut=st.integers(0, 12), noise=st.binary(max_size=4))
def test_damaged_toml_files(tmp_path_factory, at, cut, noise):
    data = TOML.encode()
    loads_or_refuses(tmp_path_factory.getbasetemp() / "fuzz.toml", data[:at] + noise + data[at + cut :])


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(HEADERS), scalars | st.binary() | st.lists(st.integers(), max_size=1)))
def test_garbled_headers_neither_crash_nor_loop(headers):
    clock = VirtualClock()
    with redeliver.connect("memory://", clock=clock) as broker:
        handler = Recorder(clock)
        send_raw(broker, "q", headers)
        send_raw(broker, "elsewhere.dead", headers)
        clock.run(broker.worker("q", handler))
        assert 1 <= len(handler.messages) <= 4
        assert clock.elapsed <= timedelta(days=30, seconds=32).total_seconds()
        assert [letter.message.body for letter in broker.dead_letters("q")] == [b"raw"]
        assert len(list(broker.dead_letters("elsewhere"))) <= 1


def test_failures_whose_error_is_not_text_are_left_out_of_a_history():
    large = dict.fromkeys(range(500))  # From Python 3.12, a slice of it is a KeyError.
    rows = [[1, 1, large, "no"], [2, 2, "OSError", large], [3, 3, "OSError", "no"]]
    clock = VirtualClock()
    with redeliver.connect("memory://", clock=clock) as broker:
        send_raw(broker, "q", {Header.HISTORY: json.dumps(rows)})
        clock.run(broker.worker("q", Recorder(clock), policy=RedeliveryPolicy(max_attempts=1)))
        (letter,) = broker.dead_letters("q")
    assert [failure.error_type for failure in letter.history] == ["OSError", "ValueError"]


@given(any_text, st.integers(0, 60))
def test_cleaned_text_is_storable(text, limit):
    data = clean(text, limit).encode()
    assert len(data) <= limit
    assert b"\0" not in data


@settings(max_examples=300)
@given(
    st.text("@/?#&=:;% \\\nkeypas", max_size=12),
    st.sampled_from(["x://user:{}@host:1/v", "x://:{}@host", "x://host?token={}", "x://u:p@h?a=1&tls_key_password={}"]),
)
def test_a_password_never_shows(noise, shape):
    for password in (f"SECRET{noise}SECRET", quote(f"SECRET{noise}SECRET")):
        url = shape.format(password)
        assert "SECRET" not in hide_password(url)
        try:
            redeliver.connect(url)
        except ConfigurationError as error:
            assert "SECRET" not in str(error)
