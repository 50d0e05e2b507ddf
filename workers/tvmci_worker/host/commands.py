"""Runs external programs so that they end when tvmci does, even if it is killed."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path

from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import InfrastructureError

# Runs its arguments, and kills its whole process group if its standard input closes first.
_WATCHDOG_SCRIPT = (
    'exec 3<&0 </dev/null; (read _ <&3; kill 0) >/dev/null 2>&1 & "$@" 3<&-; code=$?; kill $!; exit $code'
)
_MAX_STDERR_LENGTH = 3_000


class CommandError(InfrastructureError):
    """An external program exited with a code other than 0."""


def wrap_with_watchdog(command: Sequence[str | Path], *, shell: str = "/bin/sh") -> list[str]:
    """Return a command line that runs `command` only for as long as its standard input stays open."""
    return [shell, "-c", _WATCHDOG_SCRIPT, "tvmci", *map(str, command)]


async def run_command(
    command: Sequence[str | Path],
    *,
    error_message: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """Run `command`, and return its stripped standard output. Cancellation terminates its process group.

    Raises `CommandError`, with `error_message` and the end of the standard error, if the command fails.
    """
    # Only this process holds the write end, so the watchdog reads EOF however this process ends.
    read_end, write_end = os.pipe()
    try:
        process = await asyncio.create_subprocess_exec(
            *wrap_with_watchdog(command),
            stdin=read_end,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        try:
            stdout, stderr = await process.communicate()
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            await process.wait()
            raise
    finally:
        os.close(read_end)
        os.close(write_end)
    if process.returncode:
        stderr_tail = strip_credentials(stderr.decode(errors="replace")).strip()[-_MAX_STDERR_LENGTH:]
        raise CommandError(f"{error_message}:\n{stderr_tail}" if stderr_tail else error_message)
    return stdout.decode(errors="replace").strip()
