"""Aligns rows of text into a table for a terminal."""

import unicodedata
from collections.abc import Sequence

from tvmci.reports.styles import strip_styles, style_text

_ZERO_WIDTH_CATEGORIES = ("Mn", "Me", "Cf")  # combining marks and format characters
_DOUBLE_WIDTH_CLASSES = ("W", "F")  # East Asian wide and fullwidth characters


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one line for each of `rows`, whose first is the heading.

    A column that is empty below its heading is omitted.
    """
    columns = [_pad_cells(column) for column in zip(*rows, strict=True) if any(column[1:])]
    heading, *body = ("  ".join(row).rstrip() for row in zip(*columns, strict=True))
    return [style_text(heading, bold=True), *body]


def _pad_cells(column: Sequence[str]) -> list[str]:
    widths = [_measure_width(strip_styles(cell)) for cell in column]
    max_width = max(widths)
    return [cell + " " * (max_width - width) for cell, width in zip(column, widths, strict=True)]


def _measure_width(text: str) -> int:
    """Return the number of terminal cells that `text` occupies."""
    if text.isascii():
        return len(text)
    width = 0
    for character in text:
        if unicodedata.category(character) in _ZERO_WIDTH_CATEGORIES:
            continue
        width += 2 if unicodedata.east_asian_width(character) in _DOUBLE_WIDTH_CLASSES else 1
    return width
