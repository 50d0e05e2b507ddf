"""Databases with the tables of an earlier schema revision, and one that tvmci filled at revision 0005."""

import contextlib
import gzip
import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from tvmci.common.home import get_home
from tvmci.store.database import upgrade_schema

SCHEMA_0005_DIRECTORY = Path(__file__).parents[1] / "data" / "schema_0005"


class MigratingDatabase:
    """A database that is migrated only on request, and whose tables are used as they then are."""

    def __init__(self, connection):
        self.connection = connection
        self._metadata = sa.MetaData()

    @property
    def tables(self):
        """Each table follows those that it refers to."""
        return self._metadata.sorted_tables

    def upgrade_to(self, revision):
        upgrade_schema(self.connection, revision)
        self._metadata = sa.MetaData()
        self._metadata.reflect(self.connection)

    def insert_row(self, table_name, **columns):
        self.connection.execute(self._metadata.tables[table_name].insert(), columns)

    def read_columns(self, table_name, *column_names):
        """Return a tuple for each row, in order of the primary key."""
        table = self._metadata.tables[table_name]
        query = sa.select(*table.c[column_names]).order_by(*table.primary_key)
        return [tuple(row) for row in self.connection.execute(query)]


@contextlib.contextmanager
def open_at_revision(location, revision):
    """Create the tables of `revision` in the empty database at the path or URL `location`."""
    url = (
        location.replace("postgresql:", "postgresql+psycopg:")
        if "://" in location
        else f"sqlite:///{location}"
    )
    engine = sa.create_engine(url)
    try:
        with engine.begin() as connection:
            database = MigratingDatabase(connection)
            database.upgrade_to(revision)
            yield database
    finally:
        engine.dispose()


def read_schema_0005_rows(table_name):
    """Return the rows of one table as JSON, without their NULL columns."""
    path = SCHEMA_0005_DIRECTORY / "tables" / f"{table_name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def restore_schema_0005(location):
    """Fill the empty database at `location` from tests/data/schema_0005, and put its spool in the home."""
    with open_at_revision(location, "0005") as database:
        for table in database.tables:
            if table.name == "tvmci_version":
                continue
            for row in read_schema_0005_rows(table.name):
                database.insert_row(
                    table.name, **{name: _decode_value(table.c[name], row[name]) for name in row}
                )
        if database.connection.dialect.name == "postgresql":
            for name in ("runs", "alerts"):
                database.connection.exec_driver_sql(f"SELECT setval('{name}_id_seq', max(id)) FROM {name}")
    shutil.copytree(SCHEMA_0005_DIRECTORY / "spool", get_home() / "spool")


def _decode_value(column, value):
    if isinstance(column.type, sa.DateTime):
        return datetime.fromisoformat(value).replace(tzinfo=UTC)
    if isinstance(column.type, sa.LargeBinary):  # a plan's jobs
        return gzip.compress("".join(json.dumps(job) + "\n" for job in value).encode())
    return value
