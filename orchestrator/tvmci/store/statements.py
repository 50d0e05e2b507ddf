"""SQL statements and conditions that several modules need, written once for both databases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tvmci_worker.protocol.json_codec import JsonObject

type Condition = sa.ColumnElement[bool]
type Row = sa.Row[*tuple[Any, ...]]


@dataclass(frozen=True)
class Matches[T]:
    """One page of a search's matches, and how many there are on all pages."""

    items: list[T]
    total_count: int


def create_conflict_aware_insert(connection: sa.Connection, table: sa.Table) -> Any:
    """Create the dialect's own INSERT into `table`, which has the `on_conflict_*` methods."""
    # The engine has imported its own dialect. Importing the other would slow every command's start.
    dialect_module = getattr(sa.dialects, connection.dialect.name)
    return dialect_module.insert(table)


def insert_missing_rows(connection: sa.Connection, table: sa.Table, rows: Sequence[JsonObject]) -> None:
    """Insert those of `rows` whose primary key is not yet in `table`."""
    if rows:
        connection.execute(create_conflict_aware_insert(connection, table).on_conflict_do_nothing(), rows)


def upsert_rows(connection: sa.Connection, table: sa.Table, rows: Sequence[JsonObject]) -> None:
    """Insert `rows`, overwriting any with the same primary key. All of `rows` must have the same columns."""
    if not rows:
        return
    insert = create_conflict_aware_insert(connection, table)
    new_values = {name: insert.excluded[name] for name in rows[0] if not table.c[name].primary_key}
    connection.execute(insert.on_conflict_do_update(index_elements=table.primary_key, set_=new_values), rows)


def list_rows_by_id(rows_by_id: Mapping[int, JsonObject]) -> list[JsonObject]:
    """Give each row its `id`, and sort them by it: two drivers that insert in one order cannot deadlock."""
    return [{"id": row_id, **rows_by_id[row_id]} for row_id in sorted(rows_by_id)]


def count_rows(connection: sa.Connection, table: sa.Table, *conditions: Condition) -> int:
    """Count the rows of `table` that meet all `conditions`."""
    return connection.execute(sa.select(sa.func.count()).select_from(table).where(*conditions)).scalar_one()


def has_rows(connection: sa.Connection, *conditions: Condition) -> bool:
    """Return whether any row meets all `conditions`."""
    return bool(connection.scalar(sa.select(sa.exists().where(*conditions))))


def match_substring(text: str, *columns: sa.ColumnElement[Any]) -> Condition:
    """Build the condition that one of `columns` contains `text`, in any case. An empty `text` matches all."""
    if not text:
        return sa.true()
    return sa.or_(*(column.icontains(text, autoescape=True) for column in columns))
