"""Checks the types and ranges of a caller's options, and converts them to the forms that flags have."""

import json
import math
import numbers
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Self, cast

from tvmci.api.options import Isolation
from tvmci.common.errors import suggest_name
from tvmci_worker.protocol.errors import UsageError

_ISOLATIONS = ("process", "docker")
# The parameters whose type error mentions paths.
_PATH_PARAMETERS = frozenset(
    (
        "each path",
        "db",
        "destination",
        "inputs",
        "json",
        "junit",
        "known_failures",
        "markdown",
        "mount",
        "output",
    )
)


class OptionReader:
    """Reads options by name. A missing option and a value of None both mean that it was not given.

    Each method raises `UsageError` for a value of the wrong type or out of range.
    """

    def __init__(self, **values: object) -> None:
        self._values = values

    @classmethod
    def from_keywords(cls, function_name: str, values: Mapping[str, object], names: Collection[str]) -> Self:
        """Take the `**options` of a function. Raises `TypeError`, as Python does, for one not in `names`."""
        for name in values:
            if name not in names:
                suggestion = suggest_name(name, sorted(names), list_all=False)
                raise TypeError(f"{function_name}() got an unexpected keyword argument {name!r}{suggestion}")
        return cls(**values)

    def read_flag(self, name: str) -> bool:
        value = self._values.get(name)
        if value is None:
            return False
        if not isinstance(value, bool):
            raise _create_type_error(name, "True or False", value)
        return value

    def read_text(self, name: str) -> str | None:
        """Read a string, or a path as one."""
        value = self._values.get(name)
        return None if value is None else convert_to_text(name, value)

    def read_texts(self, name: str) -> list[str]:
        """Read one string or path, or any number of them."""
        return [convert_to_text(name, item) for item in _convert_to_list(self._values.get(name))]

    def read_text_or_number(self, name: str) -> str | None:
        """Read a string, or a number as one."""
        value = self._values.get(name)
        if _is_number(value, numbers.Real):
            return str(value)
        if value is not None and not isinstance(value, str):
            raise _create_type_error(name, "a string or a number", value)
        return value

    def read_path(self, name: str) -> Path | None:
        text = self.read_text(name)
        return None if text is None else Path(text)

    def read_integer(self, name: str, *, minimum: int, maximum: float = math.inf) -> int | None:
        value = self._values.get(name)
        return None if value is None else check_integer(name, value, minimum=minimum, maximum=maximum)

    def read_number(self, name: str, *, minimum: float = -math.inf) -> float | None:
        value = self._values.get(name)
        if value is None:
            return None
        if not _is_number(value, numbers.Real):
            raise _create_type_error(name, "a number", value)
        number = float(cast(float, value))
        if number < minimum:
            raise UsageError(f"{name} must be at least {minimum:g}, not {number:g}")
        return number

    def read_size(self, name: str) -> str | None:
        """Read a size such as `4G`, or a number of bytes."""
        value = self._values.get(name)
        if _is_number(value, numbers.Integral):
            return f"{value}B"
        if value is not None and not isinstance(value, str):
            raise _create_type_error(name, "a size such as '4G', or a number of bytes", value)
        return value

    def read_isolation(self) -> Isolation | None:
        isolation = self.read_text("isolation")
        if isolation is not None and isolation not in _ISOLATIONS:
            raise UsageError(f"isolation must be 'process' or 'docker', not {isolation!r}")
        return cast(Isolation | None, isolation)

    def read_targets(self) -> list[str]:
        """Read `target`, with each mapping as its JSON."""
        texts = []
        for target in self._read_selection("target"):
            if isinstance(target, Mapping):
                try:
                    texts.append(json.dumps(dict(target)))
                except (TypeError, ValueError) as error:
                    raise UsageError(f"target must hold only values that JSON has: {error}") from None
            elif isinstance(target, str):
                texts.append(target)
            else:
                raise _create_type_error("target", "a string or a dict", target)
        return texts

    def read_pipelines(self) -> list[str]:
        return [convert_to_text("pipeline", pipeline) for pipeline in self._read_selection("pipeline")]

    def read_dims(self) -> list[str]:
        """Read `dim` as strings such as `batch=1,8`."""
        dims = self._values.get("dim")
        if not isinstance(dims, Mapping):
            for dim in _convert_to_list(dims):
                if not isinstance(dim, str):
                    raise _create_type_error("dim", "like {'batch': [1, 8]} or 'batch=1,8'", dim)
            return self.read_texts("dim")
        texts = []
        for name, sizes in dims.items():
            checked = [check_integer(f"dim[{name!r}]", size, minimum=0) for size in _convert_to_list(sizes)]
            if not checked:
                raise UsageError(f"dim[{name!r}] needs at least one size")
            texts.append(f"{convert_to_text('a key of dim', name)}={','.join(map(str, checked))}")
        return texts

    def read_environment(self) -> list[str]:
        """Read `env` as strings of the forms `NAME=VALUE` and `NAME`."""
        variables = self._values.get("env")
        if not isinstance(variables, Mapping):
            return self.read_texts("env")
        texts = []
        for name, value in variables.items():
            if not isinstance(name, str) or "=" in name:
                raise UsageError("the keys of env must be the names of variables")
            texts.append(name if value is None else f"{name}={convert_to_text(f'env[{name!r}]', value)}")
        return texts

    def _read_selection(self, name: str) -> list[object]:
        """An empty list selects nothing, so it must not run the defaults."""
        value = self._values.get(name)
        items = _convert_to_list(value)
        if value is not None and not items:
            raise UsageError(f"{name} is empty; name at least one, or pass None for the default")
        return items


def convert_to_text(name: str, value: object) -> str:
    """Return the string or path `value` of the parameter `name` as a string."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise _create_type_error(
            name, "a string or a path" if name in _PATH_PARAMETERS else "a string", value
        )
    return text


def convert_paths(paths: Iterable[object]) -> list[str]:
    """Return a function's `*paths` as strings."""
    return [convert_to_text("each path", path) for path in paths]


def convert_to_run_name(run: object) -> str:
    """Return a run's id, or `last`, as the command line would give it."""
    if isinstance(run, str) or _is_number(run, numbers.Integral):
        return str(run)
    raise _create_type_error("run", "a run's id or 'last'", run)


def check_integer(name: str, value: object, *, minimum: int, maximum: float = math.inf) -> int:
    """Return `value`, which must be an integer from `minimum` to `maximum`."""
    if not _is_number(value, numbers.Integral):
        raise _create_type_error(name, "an integer", value)
    integer = int(cast(int, value))
    if integer < minimum:
        raise UsageError(f"{name} must be at least {minimum:,}, not {integer:,}")
    if integer > maximum:
        raise UsageError(f"{name} must be at most {maximum:,}, not {integer:,}")
    return integer


def _convert_to_list(value: object) -> list[object]:
    if value is None:
        return []
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return list(value)
    return [value]


def _is_number(value: object, number_type: type) -> bool:
    """The types of `numbers` admit NumPy's scalars too."""
    return isinstance(value, number_type) and not isinstance(value, bool)


def _create_type_error(name: str, expected: str, value: object) -> UsageError:
    """The message leaves out `value`, which may hold a password."""
    return UsageError(f"{name} must be {expected}, not {type(value).__name__}")
