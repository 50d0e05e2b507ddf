"""Locates the suites that ship with tvmci. One that has a generator script is generated on first use."""

import asyncio
import importlib.metadata
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tvmci.common.errors import suggest_name
from tvmci.common.home import get_home
from tvmci_worker.host.commands import run_command
from tvmci_worker.host.locks import hold_file_lock
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import compute_fingerprint

SUITES_DIRECTORY = Path(__file__).parents[1] / "suites"
_GENERATOR_NAME = "_generate.py"
_PARTIAL_PREFIX = "partial"


def get_builtin_directory(name: str) -> Path:
    """Return the directory of the suite `builtin:NAME`, blocking while it is generated.

    Raises `UsageError` if there is no such suite, and `InfrastructureError` if its generator fails.
    """
    suite_names = sorted(path.name for path in SUITES_DIRECTORY.iterdir() if path.name[0] not in "._")
    if name not in suite_names:
        raise UsageError(f"there is no builtin:{name}{suggest_name(name, suite_names)}")
    source_directory = SUITES_DIRECTORY / name
    if not (source_directory / _GENERATOR_NAME).exists():
        return source_directory

    source_paths = sorted(path for path in source_directory.iterdir() if path.is_file())
    source_texts = [path.read_text() for path in source_paths]
    cache_key = compute_fingerprint(source_texts, importlib.metadata.version("onnx"))
    output_directory = get_home() / "builtin" / cache_key[:12] / name
    if not output_directory.exists():
        # In the caller's thread, `asyncio.run` could meet a running event loop or replace a signal handler.
        with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(max_workers=1) as thread:
            generation = loop.create_task(_generate_suite(source_directory, source_paths, output_directory))
            try:
                thread.submit(loop.run_until_complete, generation).result()
            finally:
                loop.call_soon_threadsafe(generation.cancel)  # after Ctrl-C, so that the thread ends at once
    return output_directory


async def _generate_suite(source_directory: Path, source_paths: list[Path], output_directory: Path) -> None:
    """Create `output_directory` atomically. The generator is a subprocess, so the driver stays small."""
    parent_directory = output_directory.parent
    async with hold_file_lock(output_directory.with_suffix(".lock"), f"builtin:{source_directory.name}"):
        if output_directory.exists():  # another process held the lock and generated it
            return
        for abandoned_directory in parent_directory.glob(f"{_PARTIAL_PREFIX}*"):
            shutil.rmtree(abandoned_directory, ignore_errors=True)
        partial_directory = Path(tempfile.mkdtemp(prefix=_PARTIAL_PREFIX, dir=parent_directory))
        for path in source_paths:
            shutil.copyfile(path, partial_directory / path.name)
        await run_command(
            [sys.executable, source_directory / _GENERATOR_NAME, partial_directory],
            error_message=f"cannot write {output_directory}",
        )
        partial_directory.rename(output_directory)
