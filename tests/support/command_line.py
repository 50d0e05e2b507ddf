"""Runs the `tvmci` executable as a user does."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

REPOSITORY_ROOT = Path(__file__).parents[2]
TVMCI_EXECUTABLE = Path(sys.executable).with_name("tvmci")
_COMMAND_TIMEOUT_S = 600


@dataclass
class CommandResult:
    """A finished command. The properties read the JSON report on its standard output."""

    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)

    @property
    def results(self):
        return self.json["results"]

    @property
    def statuses(self):
        return {result["workload"]: result["status"] for result in self.results}

    def __getitem__(self, workload):
        """Return the only result of `workload`."""
        [result] = [result for result in self.results if result["workload"] == workload]
        return result


class TvmciCommand:
    """Starts `tvmci` after the words of `prefix`. Keyword arguments are environment variables."""

    def __init__(self, prefix=(), **env):
        self.prefix = prefix
        self.env = env
        self._processes = []

    def start_process(self, *arguments, **env):
        process = subprocess.Popen(
            [*self.prefix, TVMCI_EXECUTABLE, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | self.env | env,
        )
        self._processes.append(process)
        return process

    def __call__(self, *arguments, **env):
        return wait_for_command(self.start_process(*arguments, **env))

    def run(self, *arguments, **env):
        """Call `tvmci run` without timing, with the JSON report on standard output."""
        slot_flags = [] if self.prefix else ["-j1"]  # one sandbox starts sooner than two
        return self("run", *slot_flags, *arguments, "--no-measure", "--json", "-", **env)

    def kill_processes(self):
        for process in self._processes:
            process.kill()
            process.wait()


def wait_for_command(process):
    """Wait for `process`, and fail if tvmci itself printed a traceback."""
    stdout, stderr = process.communicate(timeout=_COMMAND_TIMEOUT_S)
    shows_job_traceback = "\nTraceback\n" in stderr  # the heading in `tvmci show RESULT`
    if not shows_job_traceback:
        assert "Traceback (most recent call last)" not in stderr, stderr
    return CommandResult(process.returncode, stdout, stderr)


def wait_until(condition, timeout_s=180):
    """Poll `condition`, and return its first true value."""
    deadline = time.monotonic() + timeout_s
    while True:
        value = condition()
        if value:
            return value
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.05)


def is_alive(process):
    """Return whether the psutil `process` is running, and not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
