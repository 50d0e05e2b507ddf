"""Sizes, durations and text, as users type and read them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvmci.common.errors import suggest_name
from tvmci.common.text import format_count, join_names, to_single_line
from tvmci.common.units import format_bytes, format_seconds, parse_bytes


@given(st.integers(1, 2**42))
def test_a_formatted_size_parses_back(byte_count):
    assert parse_bytes(format_bytes(byte_count)) == pytest.approx(byte_count, rel=1e-3)


@pytest.mark.parametrize("text", ["4", "0G", "-1G", "G", "1.5 parsecs"])
def test_an_ambiguous_or_empty_size_is_refused(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_bytes(text)


@pytest.mark.parametrize(
    ("duration_s", "text"), [(100, "1 min 40 s"), (0.9996, "1 s"), (0.0125, "12.5 ms"), (3e-8, "30 ns")]
)
def test_durations(duration_s, text):
    assert format_seconds(duration_s) == text


@given(st.text(st.characters(exclude_categories=())), st.integers(4, 50))
def test_a_single_line_is_short_encodable_and_free_of_control_characters(text, max_length):
    line = to_single_line(text, max_length)
    assert len(line) <= max_length
    assert not any(byte < 0x20 or byte == 0x7F for byte in line.encode())


def test_counts_and_lists():
    assert format_count(1, "job") == "1 job"
    assert format_count(2_000, "pass") == "2,000 passes"
    assert join_names(list("abcd"), 2) == "a, b and 2 more"


def test_an_unknown_name_gets_the_nearest_or_a_short_list():
    assert suggest_name("fusd", ["fused", "nhwc"]) == "; the nearest is 'fused'"
    assert suggest_name("x", ["fused", "nhwc"]) == "; there are: fused, nhwc"
    assert suggest_name("x", ["fused", "nhwc"], list_all=False) == ""
