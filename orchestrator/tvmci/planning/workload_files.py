"""Lists and hashes files by path, glob and the layout of an ONNX test case."""

import glob
import hashlib
import json
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.workload import DataSetFiles

_LFS_POINTER_PREFIX = b"version https://git-lfs"


@dataclass(frozen=True)
class CaseTolerances:
    """The tolerances in a test case's data.json. None means that it gives none."""

    rtol: float | None = None
    atol: float | None = None


def compute_file_digest(path: str) -> str:
    """Return the file's SHA-256. Raises `OSError`, or `ValueError` if the file is a git-lfs pointer."""
    with open(path, "rb", buffering=0) as file:
        if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
            raise ValueError(f"{path} is a git-lfs pointer; run `git lfs pull`")
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_matching_files(pattern: str, base_directory: Path) -> list[str]:
    """Return the absolute paths of the files that `pattern`, a file, directory or glob, stands for.

    Raises `UsageError` if there are none.
    """
    literal_path = base_directory / pattern
    if literal_path.is_dir():
        pattern = os.path.join(glob.escape(pattern), "**")
    elif literal_path.exists():
        pattern = glob.escape(pattern)
    matches = sorted(glob.glob(pattern, root_dir=base_directory, recursive=True))
    paths = [os.path.abspath(base_directory / match) for match in matches]
    file_paths = [path for path in paths if os.path.isfile(path) and "/__pycache__/" not in path]
    if not file_paths:
        raise UsageError(f"no file matches {pattern!r}")
    return file_paths


def list_data_sets(case_directory: str) -> list[DataSetFiles]:
    """Return the data sets of an ONNX test case, with the sets and their files in numeric order."""
    data_sets = []
    for set_name in _sort_by_number(os.listdir(case_directory), r"test_data_set_(\d+)"):
        file_names = os.listdir(f"{case_directory}/{set_name}")
        input_names = _sort_by_number(file_names, r"input_(\d+)\.pb")
        output_names = _sort_by_number(file_names, r"output_(\d+)\.pb")
        data_sets.append(
            DataSetFiles(
                name=set_name,
                inputs=[f"{set_name}/{name}" for name in input_names],
                outputs=[f"{set_name}/{name}" for name in output_names],
            )
        )
    return data_sets


def read_case_tolerances(case_directory: str) -> CaseTolerances:
    """Read the test case's data.json, if it has one. Raises `OSError`, or `ValueError` if it is malformed."""
    path = f"{case_directory}/data.json"
    if not os.path.exists(path):
        return CaseTolerances()
    with open(path, "rb") as file:
        document = json.load(file)
    if not isinstance(document, dict):
        return CaseTolerances()
    values = [document[key] for key in ("rtol", "atol") if key in document]
    if not all(isinstance(value, int | float) and 0 <= value < math.inf for value in values):
        raise ValueError(f"the tolerances in {path} are not numbers from 0 up")
    return CaseTolerances(rtol=document.get("rtol"), atol=document.get("atol"))


def _sort_by_number(names: list[str], pattern: str) -> list[str]:
    """Return the `names` that match `pattern`, ordered by the number in its one group."""
    matches = [re.fullmatch(pattern, name) for name in names]
    numbered_names = [(int(match[1]), match[0]) for match in matches if match]
    return [name for _, name in sorted(numbered_names)]
