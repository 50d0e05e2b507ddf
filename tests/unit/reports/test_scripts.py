"""Names in writing systems other than Latin."""

from tvmci.common.text import escape_unprintable
from tvmci.reports.tables import format_table


def test_columns_align_with_wide_and_combining_characters():
    rows = format_table([("name", "n"), ("模型", "1"), ("e\u0301", "2"), ("abc", "3")])[1:]
    assert rows == ["模型  1", "e\u0301     2", "abc   3"]


def test_a_name_cannot_reverse_the_text_after_it():
    assert escape_unprintable("نموذج\u202e\u2067") == "نموذج\\u202e\\u2067"
