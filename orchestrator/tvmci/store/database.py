"""Opens a database, migrates its tables, and turns its errors into `InfrastructureError`."""

import contextlib
import fcntl
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import sqlalchemy as sa

from tvmci.common.home import get_home
from tvmci.store.row_ids import compute_content_id
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

# The newest migration. Knowing it here spares most commands the import of Alembic.
SCHEMA_REVISION = "0006"
MIGRATIONS_DIRECTORY = Path(__file__).with_name("migrations")
VERSION_TABLE_NAME = "tvmci_version"

_MIGRATION_LOCK_KEY = 0x74766D6369  # "tvmci"
# With these, a server that has gone away is noticed in about half a minute.
_POSTGRESQL_TIMEOUTS = {"connect_timeout": 10, "tcp_user_timeout": 30_000, "keepalives_idle": 15}
_PRIMARY_ERROR_CODE_MASK = 0xFF  # the other bits of SQLite's error code are detail
_ADVICE_BY_SQLITE_ERROR_CODE = {
    sqlite3.SQLITE_BUSY: "; another process is writing to it, so end that or wait for it",
    sqlite3.SQLITE_FULL: "; free some space on its disk",
    sqlite3.SQLITE_IOERR: "; see whether its disk is full",
}


class Database:
    """A SQLite or PostgreSQL database whose tables are up to date. Any thread may use it.

    Attributes:
        url: How to open it again. It may hold a password.
        name: Its path, or its URL without secrets, for messages.
    """

    def __init__(self, location: str | None, *, must_exist: bool = False, busy_timeout_s: float = 30) -> None:
        """Open the path or URL `location`; by default `TVMCI_DB`, or else the file in the home directory.

        A SQLite file is created unless `must_exist` is set, and its write lock is awaited for
        `busy_timeout_s`.

        Raises `UsageError` for a bad `location` or a database of a newer tvmci, and `InfrastructureError` if
        the database does not answer.
        """
        url = _parse_location(location)
        self.url = url.render_as_string(hide_password=False)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        if self.is_sqlite:
            self.name = str(url.database)
            if must_exist and not os.path.exists(self.name):
                raise UsageError(f"there is no database at {self.name}")
            self._engine = sa.create_engine(url, connect_args={"timeout": busy_timeout_s})
            sa.event.listen(self._engine, "connect", _configure_sqlite)
        else:
            self.name = url.set(query={}).render_as_string()
            self._engine = sa.create_engine(url, pool_pre_ping=True, connect_args=_POSTGRESQL_TIMEOUTS)
        try:
            if self._read_schema_revision() != SCHEMA_REVISION:
                self._migrate_schema()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the idle connections."""
        self._engine.dispose()

    @contextlib.contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sa.Connection]:
        """Begin a transaction, which commits unless the block raises. Set `write` if it may write.

        Raises `InfrastructureError` for any error of the database.
        """
        with self._translate_errors(), self._engine.begin() as connection:
            if self.is_sqlite:
                # A reader that starts to write fails at once if the file is locked, and does not wait.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            yield connection

    def try_lock(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Try to take the lock `name` among all users of the database, and yield whether that succeeded.

        The lock is also released if this process dies.
        """
        key = compute_content_id(name)
        return self._try_file_lock(key) if self.is_sqlite else self._try_advisory_lock(key)

    def reclaim_space(self) -> None:
        """Shrink a SQLite file after rows were deleted. PostgreSQL reuses the space by itself."""
        if self.is_sqlite:
            with self._translate_errors(), self._engine.connect() as connection:
                connection.exec_driver_sql("VACUUM")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextlib.contextmanager
    def _try_file_lock(self, key: int) -> Iterator[bool]:
        with open(f"{self.name}-{key:x}.lock", "a") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_acquired = True
            except BlockingIOError:
                is_acquired = False
            yield is_acquired

    @contextlib.contextmanager
    def _try_advisory_lock(self, key: int) -> Iterator[bool]:
        with self._translate_errors(), self._engine.connect() as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            try:
                yield bool(connection.scalar(sa.select(sa.func.pg_try_advisory_lock(key))))
            finally:
                # Closing the connection releases the lock too, but only a moment later.
                with contextlib.suppress(sa.exc.DBAPIError):
                    connection.execute(sa.select(sa.func.pg_advisory_unlock_all()))
                connection.invalidate()

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            error_code = getattr(error.orig, "sqlite_errorcode", 0) & _PRIMARY_ERROR_CODE_MASK
            advice = _ADVICE_BY_SQLITE_ERROR_CODE.get(error_code, "")
            raise InfrastructureError(
                f"the database {self.name}: {str(error.orig).strip()}{advice}"
            ) from error

    def _read_schema_revision(self) -> str | None:
        with self.transaction() as connection:
            if not sa.inspect(connection).has_table(VERSION_TABLE_NAME):
                return None
            revision: str | None = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE_NAME}"))
            return revision

    def _migrate_schema(self) -> None:
        """Apply the missing migrations in one transaction, while other processes that need them wait."""
        import alembic.util

        with self.transaction(write=True) as connection:
            if not self.is_sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK_KEY)))
            try:
                upgrade_schema(connection, SCHEMA_REVISION)
            except alembic.util.CommandError:
                raise UsageError(f"a newer tvmci wrote the database {self.name}; upgrade this one") from None


# Alembic keeps the migration that is going in module globals, which all threads share.
_ALEMBIC_LOCK = threading.Lock()


def upgrade_schema(connection: sa.Connection, revision: str) -> None:
    """Apply the migrations up to `revision`, within the transaction of `connection`.

    Raises Alembic's `CommandError` if the database is at a revision that this tvmci does not know.
    """
    import alembic.command
    import alembic.config

    config = alembic.config.Config()
    config.set_main_option("script_location", str(MIGRATIONS_DIRECTORY).replace("%", "%%"))
    config.attributes["connection"] = connection
    with _ALEMBIC_LOCK:
        alembic.command.upgrade(config, revision)


def _parse_location(location: str | None) -> sa.URL:
    """Turn `location` into a URL with a driver, and create the directory of a SQLite file."""
    location = location or os.environ.get("TVMCI_DB") or str(get_home() / "tvmci.db")
    try:
        url = sa.make_url(location) if "://" in location else sa.URL.create("sqlite", database=location)
    except sa.exc.ArgumentError, ValueError:  # their messages may hold a password
        raise UsageError("the database URL is malformed; it looks like postgresql://user@host/name") from None
    if "@" in (url.host or ""):
        raise UsageError("the database URL has two @; write one in a password as %40")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise UsageError("the database must be a file's path, sqlite:///PATH or postgresql://user@host/name")
    path = Path(str(url.database)).expanduser().absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    return url.set(drivername="sqlite", database=str(path))


def _configure_sqlite(connection: sqlite3.Connection, pool_record: object) -> None:
    connection.isolation_level = None  # `Database.transaction` decides when and how to begin
    (journal_mode,) = connection.execute("PRAGMA journal_mode").fetchone()
    if journal_mode != "wal":
        _enable_write_ahead_log(connection)
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA foreign_keys = ON")


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Switch under a lock: two processes that switch at once get SQLITE_BUSY, whatever their timeout."""
    _, _, path = connection.execute("PRAGMA database_list").fetchone()
    directory_descriptor = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        fcntl.flock(directory_descriptor, fcntl.LOCK_EX)
        connection.execute("PRAGMA journal_mode = WAL")
    finally:
        os.close(directory_descriptor)
