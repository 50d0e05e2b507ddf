"""Writes a view's rows as CSV."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from tvmci.common.text import escape_unprintable
from tvmci_worker.protocol.json_codec import JsonObject

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def format_csv(items: Sequence[Any], item_type: type[Any]) -> str:
    """Format the response dataclasses `items`. A nested object gives columns such as `revision.name`.

    Without any items, the header has the fields of `item_type`.
    """
    rows = [_flatten_object(asdict(item)) for item in items]
    if rows:
        column_names = list(dict.fromkeys(name for row in rows for name in row))
    else:
        column_names = [field.name for field in fields(item_type)]
    output = io.StringIO()
    writer = csv.DictWriter(output, column_names)
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def _flatten_object(values: JsonObject, prefix: str = "") -> JsonObject:
    row: JsonObject = {}
    for name, value in values.items():
        if isinstance(value, dict):
            row.update(_flatten_object(value, f"{prefix}{name}."))
        elif isinstance(value, list):  # the only list in a row is a comparison's two sides
            row[prefix + name] = _escape_text(" to ".join(value))
        elif isinstance(value, str):
            row[prefix + name] = _escape_text(value)
        else:
            row[prefix + name] = value
    return row


def _escape_text(text: str) -> str:
    """A spreadsheet runs a cell that looks like a formula, unless it starts with an apostrophe."""
    escaped = escape_unprintable(text)
    return f"'{escaped}" if escaped.lstrip().startswith(_FORMULA_PREFIXES) else escaped
