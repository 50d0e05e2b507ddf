"""Locates and loads suite files. Unlike `suite_file`, this module is quick to import."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tvmci.planning import known_failures

if TYPE_CHECKING:
    from tvmci.planning.suite_file import Suite

SUITE_FILE_NAME = "tvmci.toml"


def find_project_suite(paths: Sequence[str]) -> Path | None:
    """Return the suite file whose targets and defaults also apply to workloads outside any suite.

    That is the first of `paths` that is or directly contains one, or else the one in the working directory.
    """
    candidates = [Path(path) if path.endswith(".toml") else Path(path, SUITE_FILE_NAME) for path in paths]
    candidates.append(Path(SUITE_FILE_NAME))
    return next((candidate for candidate in candidates if os.path.isfile(candidate)), None)


def load_suite(path: Path) -> Suite:
    """Read and validate the suite file at `path`. Raises `UsageError` if it is wrong."""
    from tvmci.planning.suite_file import read_suite  # pydantic is slow to import

    return read_suite(path)


def get_known_failures_path(suite: Suite, suite_path: Path) -> Path:
    """Return the path of the suite's known-failures file, which need not exist."""
    return suite_path.parent / (suite.known_failures or known_failures.DEFAULT_FILE_NAME)
