"""CSV files, and the filters of templates."""

import csv
import io
from dataclasses import dataclass
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_clock import START_TIME
from tvmci.dashboard.csv_export import format_csv
from tvmci.dashboard.rendering import (
    abbreviate_toolchain,
    build_url,
    format_relative_time,
    render_badge,
    render_state_badge,
)


@dataclass
class Row:
    name: object
    counts: object = None


def parse_csv(items):
    return list(csv.reader(io.StringIO(format_csv(items, Row))))


def test_a_nested_object_gives_a_column_for_each_key_of_any_row():
    assert parse_csv([Row(["a", "b"], {"pass": 1}), Row(-2, {"crash": 3})]) == [
        ["name", "counts.pass", "counts.crash"],
        ["a to b", "1", ""],
        ["-2", "", "3"],
    ]


def test_a_file_without_rows_has_a_header():
    assert parse_csv([]) == [["name", "counts"]]


@given(st.text(" \t\r\n=+-@a\0"))
def test_no_text_becomes_a_formula(text):
    _, [cell, _] = parse_csv([Row(text)])
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))


@pytest.mark.parametrize(
    ("age", "expected_text"),
    [
        (timedelta(seconds=-5), "just now"),
        (timedelta(seconds=59), "just now"),
        (timedelta(seconds=60), "1 minute ago"),
        (timedelta(hours=23, minutes=59), "23 hours ago"),
        (timedelta(days=14), "14 days ago"),
        (timedelta(days=15), START_TIME.date().isoformat()),
    ],
)
def test_a_time_is_relative_for_two_weeks(age, expected_text):
    assert format_relative_time(START_TIME, START_TIME + age) == expected_text


def test_a_badge_escapes_its_text():
    assert "&lt;b&gt; a b" in render_badge("crash", "<b> a_b")


def test_invalid_is_a_failure_as_a_status_but_not_as_a_mark():
    assert "badge bad" in render_badge("invalid")
    assert "badge plain" in render_state_badge("invalid")


def test_a_url_has_no_empty_parameters():
    assert build_url("/runs", q="a&b", path="c", kind="", offset=None) == "/runs?q=a%26b&path=c"


def test_a_git_toolchain_is_abbreviated_to_its_commit():
    assert abbreviate_toolchain(f"git:ssh://git@example.org/tvm@{'ab' * 20}") == "ababababab"
    assert abbreviate_toolchain(f"fork@{'ab' * 20}") == "fork@ababababab"
    assert abbreviate_toolchain("0.26.0") == "0.26.0"
