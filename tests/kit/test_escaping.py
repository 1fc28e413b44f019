import re

from hypothesis import given, settings
from hypothesis import strategies as st

from redeliver.adapter import decode_name, encode_name, escape_headers, pack_headers, unescape_headers, unpack_headers

quick = settings(max_examples=100, derandomize=True, deadline=None)
text = st.text(" aZ_2f.\0\n\x7fé😀", max_size=12)


def test_a_reserved_header_travels_under_another_name_and_the_brokers_own_is_dropped():
    stored = escape_headers({"CC": "mine", "other": 1}, {"CC"})
    assert stored == {"redeliver1_escaped_CC": "mine", "other": 1}
    assert unescape_headers(stored | {"CC": "the broker's"}, {"CC"}) == {"CC": "mine", "other": 1}


@quick
@given(st.dictionaries(text, text), st.integers(1, 40))
def test_packed_headers_are_plain_and_come_back_whole(headers, piece):
    stored = pack_headers(
        headers, lambda name, value: bool(re.fullmatch("[a-z]+:[a-z]", f"{name}:{value}")), piece=piece
    )
    assert all(re.fullmatch("[ -~]+", value) and value == value.strip() for value in stored.values())
    assert max(map(len, stored.values()), default=0) <= piece
    assert unpack_headers(stored) == headers


def test_the_packed_format_and_a_damaged_one():
    assert pack_headers({"a b": "c d"}, lambda *_: False) == {"redeliver1_packed_0": '{"a b":"c d"}'}
    for damaged in ("{", "[1]", '{"a":1}', 7):
        assert unpack_headers({"redeliver1_packed_0": damaged}) == {"redeliver1_packed_0": damaged}


@quick
@given(text)
def test_an_encoded_name_is_safe_and_comes_back(name):
    encoded = encode_name(name, safe=r"\x2ea-z_")
    assert re.fullmatch("[.a-z0-9_]*", encoded)
    assert decode_name(encoded) == name


def test_long_names_stay_apart():
    first, second = (encode_name("é" * 100 + end, longest=40) for end in "ab")
    assert first != second
    assert (len(first), decode_name(first)) == (40, None)
