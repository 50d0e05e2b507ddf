"""Opening, migrating and locking a database."""

import contextlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

from tvmci.store import schema
from tvmci.store.database import MIGRATIONS_DIRECTORY, SCHEMA_REVISION, VERSION_TABLE_NAME, Database
from tvmci.store.runs import list_runs
from tvmci_worker.protocol.errors import InfrastructureError, UsageError


def test_the_migrations_produce_the_schema(database):
    assert ScriptDirectory(MIGRATIONS_DIRECTORY).get_current_head() == SCHEMA_REVISION
    with database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE_NAME})
        assert compare_metadata(context, schema.metadata) == []


def test_a_database_of_a_newer_tvmci_is_refused(database, database_url):
    with database.transaction(write=True) as connection:
        connection.execute(sa.text(f"UPDATE {VERSION_TABLE_NAME} SET version_num = '9999'"))
    with pytest.raises(UsageError, match="newer tvmci"):
        Database(database_url)


def test_threads_can_create_different_databases_at_once():
    def create_and_list(index):
        with Database(f"{index}.db") as database:
            return list_runs(database, 1)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(create_and_list, range(4))) == [[]] * 4


def test_a_lock_excludes_other_users_until_it_is_released(database, database_url):
    with Database(database_url) as other_database:
        with database.try_lock("a") as is_acquired:
            assert is_acquired
            with other_database.try_lock("a") as is_acquired_twice:
                assert not is_acquired_twice
            with other_database.try_lock("b") as is_other_lock_acquired:
                assert is_other_lock_acquired
        with other_database.try_lock("a") as is_acquired_after_release:
            assert is_acquired_after_release


def test_the_error_for_a_locked_file_says_what_to_do():
    with contextlib.closing(sqlite3.connect("locked.db")) as other_connection:
        other_connection.execute("BEGIN EXCLUSIVE")
        with pytest.raises(InfrastructureError, match="is locked; another process"):
            Database("locked.db", busy_timeout_s=0)


@pytest.mark.parametrize(
    ("location", "expected_message"),
    [
        ("postgresql://user:secret@host:port/name", "malformed"),
        ("postgresql://user:sec@ret@host/name", "two @"),
        ("mysql://user:secret@host/name", "must be a file's path"),
        (":memory:", "must be a file's path"),
    ],
)
def test_a_bad_location_is_refused_without_showing_its_password(location, expected_message):
    with pytest.raises(UsageError, match=expected_message) as error:
        Database(location)
    assert "secret" not in str(error.value)
