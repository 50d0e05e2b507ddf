"""The schema of a suite file, and the messages for a file that does not match it.

Field names are the TOML keys that docs/suite-file.md describes. None means that a key is not set.
"""

import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from tvmci.common.errors import suggest_name
from tvmci.common.units import parse_bytes
from tvmci.model.job import TEST_PIPELINE_NAME
from tvmci.planning.toml_file import read_toml
from tvmci_worker.host.trackers import parse_address
from tvmci_worker.protocol.credentials import strip_credentials
from tvmci_worker.protocol.errors import UsageError

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

_MAX_REPORTED_ERRORS = 10


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _split_command(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _parse_size(value: object) -> int:
    return parse_bytes(str(value))


def _expand_step(value: object) -> object:
    """Expand a pass or rule that is given by its name alone into a table."""
    table = value if isinstance(value, dict) else {"name": value}
    if not isinstance(table.get("name"), str):
        raise ValueError('a pass is a name, or a table such as { name = "FuseOps", fuse_opt_level = 2 }')
    return table


def _expand_pipeline(value: object) -> object:
    return {"passes": value} if isinstance(value, list) else value


def _expand_toolchain(value: object) -> object:
    return {"spec": value} if isinstance(value, str) else value


def _check_stored_name(name: str) -> str:
    if "\0" in name:
        raise ValueError("a name cannot hold a NUL")
    return name


def _check_pipeline_name(name: str) -> str:
    if ":" in name:
        raise ValueError("a pipeline's name cannot hold a colon")
    if name == TEST_PIPELINE_NAME:
        raise ValueError("that name stands for tests")
    return _check_stored_name(name)


def _check_function_reference(text: str) -> str:
    if not re.fullmatch(r".+:\w+", text):
        raise ValueError("write FILE.py:NAME or MODULE:NAME")
    return text


def _check_address(text: str) -> str:
    parse_address(text)
    return text


type NonEmptyList[T] = Annotated[list[T], BeforeValidator(_wrap_in_list), Field(min_length=1)]
Name = Annotated[str, Field(min_length=1)]
CommandWords = Annotated[list[str], BeforeValidator(_split_command)]
Step = Annotated[dict[str, JsonValue], BeforeValidator(_expand_step)]
ByteSize = Annotated[int, BeforeValidator(_parse_size)]
Timeout = Annotated[float, Field(gt=0)]
ThreadCount = Annotated[int, Field(ge=1)]
Tolerance = Annotated[float, Field(ge=0)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)


class JobKeysTable(_Table):
    """The keys that may stand both at the top of the file and in a [[workloads]] entry."""

    timeout: Timeout | None = None
    memory: ByteSize | None = None
    worker_memory: ByteSize | None = None
    worker_labels: NonEmptyList[str] | None = None
    threads: ThreadCount | None = None
    measure: bool | None = None
    rtol: Tolerance | None = None
    atol: Tolerance | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None


class WorkloadTable(JobKeysTable):
    """One [[workloads]] entry."""

    path: NonEmptyList[str]
    name: Annotated[Name, AfterValidator(_check_stored_name)] | None = None
    targets: NonEmptyList[Any] | None = None
    pipelines: NonEmptyList[str] | None = None
    dims: dict[str, NonEmptyList[Annotated[int, Field(ge=0)]]] | None = None
    symbolic: bool | None = None
    params: dict[str, NonEmptyList[JsonValue]] | None = None
    files: NonEmptyList[str] | None = None
    inputs: str | None = None
    expected: str | None = None


class PytestTable(_Table):
    """The [tests] table."""

    path: NonEmptyList[str] | None = None
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    args: CommandWords = []
    include: NonEmptyList[str] | None = None
    targets: NonEmptyList[str] | None = None
    retries: Annotated[int, Field(ge=0, le=100)] | None = None
    timeout: Timeout | None = None
    memory: ByteSize | None = None
    threads: ThreadCount | None = None
    worker_labels: NonEmptyList[str] | None = None


class PipelineTable(_Table):
    """One [pipelines.NAME] table."""

    passes: list[Step] = []
    skip: list[str] = []
    then_default: bool = True
    exec_mode: Literal["bytecode", "compiled"] = "bytecode"
    imports: NonEmptyList[Name] | None = None
    function: Annotated[str, AfterValidator(_check_function_reference)] | None = None
    args: dict[str, JsonValue] | None = None
    opt_level: Annotated[int, Field(ge=0, le=9)] | None = None
    config: dict[str, JsonValue] | None = None
    database: Name | None = None
    dlight: NonEmptyList[Step] | None = None
    files: NonEmptyList[Name] | None = None


class BoardTable(_Table):
    """One [boards.NAME] table."""

    tracker: Annotated[str, AfterValidator(_check_address)]
    key: Annotated[str, Field(pattern=r"^\S+$")] | None = None
    linker: CommandWords = []
    deploy: CommandWords = []


class ToolchainTable(_Table):
    """One [toolchains.NAME] table. `spec` holds the string of the short form, `toolchains.NAME = "..."`."""

    release: str | None = None
    wheel: str | None = None
    python: str | None = None
    git: str | None = None
    docker: str | None = None
    spec: str | None = None
    env: dict[str, str] = {}
    pass_env: list[str] = []
    packages: list[str] = []
    indexes: list[str] = []
    build: str | None = None
    build_image: str | None = None
    base_image: str | None = None
    cuda: bool = False


class Suite(JobKeysTable):
    """The top level of a suite file."""

    toolchain: str | None = None
    isolation: Literal["process", "docker"] | None = None
    base_image: str | None = None
    toolchains: dict[str, Annotated[ToolchainTable, BeforeValidator(_expand_toolchain)]] = {}
    known_failures: str | None = None
    env: dict[str, str] = {}
    pass_env: list[str] = []
    packages: list[str] = []
    boards: dict[str, BoardTable] = {}
    targets: dict[str, Any] = {}
    pipelines: dict[
        Annotated[str, AfterValidator(_check_pipeline_name)],
        Annotated[PipelineTable, BeforeValidator(_expand_pipeline)],
    ] = {}
    workloads: list[WorkloadTable] = []
    tests: PytestTable | None = None


_TABLE_TYPES: dict[str, type[_Table]] = {
    "workloads": WorkloadTable,
    "tests": PytestTable,
    "pipelines": PipelineTable,
    "toolchains": ToolchainTable,
    "boards": BoardTable,
}
# How to write the top-level keys whose brackets users get wrong.
_EXPECTED_FORMS = {
    "tests": 'one [tests] table, in single brackets, and then path = "..."',
    "workloads": 'each entry as [[workloads]], in double brackets, and then path = "..."',
    "targets": 'a [targets] table of name = "target", or list them in a [[workloads]] entry',
    "pipelines": "a [pipelines.NAME] table for each, or list them in a [[workloads]] entry",
}
_CONTAINER_ERROR_TYPES = ("dict_type", "model_type", "list_type")
_SCALAR_ERROR_TYPES = ("int_type", "float_type", "bool_type")


def read_suite(path: Path) -> Suite:
    """Read and validate the suite file at `path`. Raises `UsageError`, with one line for each mistake."""
    try:
        return Suite.model_validate(read_toml(path))
    except ValidationError as error:
        # A misspelt key is reported as both unknown and missing, and the first is the more useful.
        errors = sorted(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
        lines = [f"{path}: {_describe_error(details)}" for details in errors[:_MAX_REPORTED_ERRORS]]
        raise UsageError("\n".join(lines)) from None


def _describe_error(details: ErrorDetails) -> str:
    location = details["loc"]
    error_type = details["type"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    top_level_key = str(location[0])

    if error_type == "extra_forbidden":
        table_type = _TABLE_TYPES.get(top_level_key, Suite) if len(location) > 1 else Suite
        return f"{key} is not a key{suggest_name(str(location[-1]), table_type.model_fields)}"
    if error_type == "missing":
        return f"{key} is missing"
    if error_type == "value_error":
        return f"{key}: {details['ctx']['error']}"
    if error_type in _CONTAINER_ERROR_TYPES and top_level_key in _EXPECTED_FORMS and len(location) < 3:
        return f"{key} has the wrong form; write {_EXPECTED_FORMS[top_level_key]}"

    value_text = strip_credentials(repr(details["input"]))
    requirement = details["msg"].replace("Input should", "it should")
    if error_type in _SCALAR_ERROR_TYPES and isinstance(details["input"], str):
        requirement += ", without quotes"
    return f"{key} is {value_text:.80}: {requirement}"
