"""A private PostgreSQL server. It listens on a Unix socket, which every network namespace can reach."""

import contextlib
import glob
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

_SERVER_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root


def find_binaries():
    """Return the directory of PostgreSQL's server programs, or None if they are not installed."""
    debian_paths = glob.glob("/usr/lib/postgresql/*/bin/initdb")
    initdb_path = debian_paths[0] if debian_paths else shutil.which("initdb")
    return Path(initdb_path).parent if initdb_path else None


class PostgresServer:
    """A server whose data, log and socket are in `directory`."""

    def __init__(self, binaries, directory):
        self._binaries = binaries
        self._directory = directory
        self._run_program(
            "initdb", "--no-sync", "--auth=trust", "--username=tvmci", "--encoding=UTF8", "--locale=C"
        )

    def start(self):
        options = f"-k {self._directory} -c listen_addresses='' -F"
        self._run_program("pg_ctl", "start", "-w", "-l", f"{self._directory}/log", "-o", options)

    def stop(self):
        """Stop at once, as a crash would."""
        self._run_program("pg_ctl", "stop", "-m", "immediate")

    def create_database(self):
        """Create an empty database, and return its URL."""
        name = f"test{uuid.uuid4().hex}"
        with psycopg.connect(
            host=self._directory, user="tvmci", dbname="postgres", autocommit=True
        ) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"postgresql://tvmci@/{name}?host={self._directory}"

    def _run_program(self, program, *arguments):
        command = [self._binaries / program, "-D", f"{self._directory}/data", *arguments]
        subprocess.run(command, user=_SERVER_USER, cwd=self._directory, check=True, stdout=subprocess.DEVNULL)


@contextlib.contextmanager
def run_private_server(binaries):
    """Yield a running `PostgresServer` in a temporary directory."""
    with tempfile.TemporaryDirectory(prefix="tvmci-pg-") as directory:
        if _SERVER_USER:
            shutil.chown(directory, _SERVER_USER)
        server = PostgresServer(binaries, directory)
        server.start()
        try:
            yield server
        finally:
            server.stop()
