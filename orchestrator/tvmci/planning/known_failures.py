"""Reads and updates the file of failures that a suite expects.

Its tables are `[TARGET.PIPELINE]`, with lines of `WORKLOAD = "STATUS"`. Tests are under `[DEVICE.pytest]`.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tvmci.common.errors import suggest_name
from tvmci.model.job import TEST_PIPELINE_NAME, JobKey, JobKind
from tvmci.model.result import NEUTRAL_STATUSES, NOT_RUN_STATUSES, SUCCESS_STATUSES, Result
from tvmci.planning.toml_file import read_text, read_toml
from tvmci_worker.protocol.errors import InfrastructureError, UsageError
from tvmci_worker.protocol.status import Status

if TYPE_CHECKING:
    from tomlkit import TOMLDocument

DEFAULT_FILE_NAME = "tvmci-known-failures.toml"
_FILE_HEADER = "# Failures that tvmci expects, by target and pipeline. `tvmci accept` updates this file.\n\n"
# A result with one of these neither adds nor removes an entry.
_IGNORED_STATUSES = (*NEUTRAL_STATUSES, *NOT_RUN_STATUSES)
_FAILURE_NAMES = [status.value for status in Status if status not in (*SUCCESS_STATUSES, *_IGNORED_STATUSES)]

type KnownStatuses = dict[JobKey, Status]


@dataclass(frozen=True, kw_only=True)
class UpdateCounts:
    """How many entries an update added, changed and removed."""

    added_count: int = 0
    changed_count: int = 0
    removed_count: int = 0


class _Heading(NamedTuple):
    target: str
    pipeline: str


def read_known_failures(path: Path) -> KnownStatuses:
    """Return the entries of the file at `path`, in order. A missing file has none.

    Raises `UsageError` if the file is malformed.
    """
    if not path.exists():
        return {}
    statuses: KnownStatuses = {}
    for target, pipeline_tables in read_toml(path).items():
        _check_is_table(pipeline_tables, path, target)
        for pipeline, workload_table in pipeline_tables.items():
            _check_is_table(workload_table, path, target)
            kind = JobKind.TEST if pipeline == TEST_PIPELINE_NAME else JobKind.WORKLOAD
            for workload, value in workload_table.items():
                statuses[JobKey(workload, target, pipeline, kind)] = _parse_status(value, path, workload)
    return statuses


def update_known_failures(path: Path, results: Iterable[Result]) -> UpdateCounts:
    """Make the file at `path` agree with `results`. Its other entries and its comments stay.

    Raises `UsageError` if the file is malformed, and `InfrastructureError` if it cannot be written.
    """
    import tomlkit

    known_statuses = read_known_failures(path)
    document = tomlkit.parse(read_text(path) if path.exists() else _FILE_HEADER)
    new_lines: dict[_Heading, list[str]] = defaultdict(list)
    changed_count = 0
    removed_count = 0
    for result in results:
        known_status = known_statuses.get(result.key)
        has_succeeded = result.status in SUCCESS_STATUSES
        is_up_to_date = known_status is None if has_succeeded else result.status is known_status
        if is_up_to_date or result.status in _IGNORED_STATUSES:
            continue
        target_table = document.setdefault(result.target, tomlkit.table(is_super_table=True))
        workload_table = target_table.setdefault(result.pipeline, {})
        if has_succeeded:
            del workload_table[result.workload]
            removed_count += 1
        elif known_status:
            workload_table[result.workload] = result.status.value
            changed_count += 1
        else:
            line = f'{tomlkit.key(result.workload).as_string()} = "{result.status.value}"'
            new_lines[_Heading(result.target, result.pipeline)].append(line)

    added_count = sum(len(lines) for lines in new_lines.values())
    if added_count or changed_count or removed_count:
        _write_atomically(path, _render_document(document, new_lines, path))
    return UpdateCounts(added_count=added_count, changed_count=changed_count, removed_count=removed_count)


def _check_is_table(value: object, path: Path, target: str) -> None:
    if not isinstance(value, dict):
        raise UsageError(f"{path}: {target!r} should be under a heading such as [llvm.default]")


def _parse_status(value: object, path: Path, workload: str) -> Status:
    if isinstance(value, dict):
        raise UsageError(f"{path}: a name that starts with {workload!r} has a dot, so it needs quotes")
    if value not in _FAILURE_NAMES:
        suggestion = suggest_name(str(value).lower(), _FAILURE_NAMES)
        raise UsageError(f"{path}: {workload} has {value!r}, which is not a failure's status{suggestion}")
    return Status(value)


def _render_document(document: TOMLDocument, new_lines: dict[_Heading, list[str]], path: Path) -> str:
    """Return the text of `document` with `new_lines` at the ends of their tables.

    tomlkit takes quadratic time to add keys, so each table gets one placeholder, which is replaced as text.
    """
    placeholders = {heading: uuid.uuid4().hex for heading in new_lines}
    for heading, placeholder in placeholders.items():
        target_table: Any = document[heading.target]
        target_table[heading.pipeline][placeholder] = 0
    text = document.as_string()
    for heading, placeholder in placeholders.items():
        match = re.search(f"^[ \t]*{placeholder} = 0", text, re.MULTILINE)
        if not match:  # the table is inline or has dotted keys
            raise UsageError(
                f"{path}: put the entries for {heading.target!r} under a [heading], one to a line"
            )
        text = text[: match.start()] + "\n".join(new_lines[heading]) + text[match.end() :]
    return text


def _write_atomically(path: Path, text: str) -> None:
    path = path.resolve()  # replace a link's target, and not the link
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.partial")
    try:
        partial_path.write_text(text, encoding="utf-8")
    except OSError as error:
        partial_path.unlink(missing_ok=True)
        raise InfrastructureError(f"cannot write {path}: {error.strerror}") from error
    partial_path.replace(path)
