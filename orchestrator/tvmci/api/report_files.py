"""The files that a run's JSON, JUnit and Markdown reports go to."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TextIO

from tvmci.api.option_reader import OptionReader
from tvmci_worker.protocol.errors import InfrastructureError, UsageError

STDOUT_NAME = "-"
_INPUT_SUFFIXES = (
    ".onnx",
    ".pt2",
    ".py",
    ".toml",
    ".pb",
    ".npz",
    ".npy",
    ".db",
    ".whl",
    ".bin",
    ".data",
    ".onnx_data",
)


@dataclass(frozen=True, kw_only=True)
class ReportFiles:
    """The path of each report that was asked for.

    They are checked on construction, so that a long run cannot end with nowhere to write its report.
    Raises `UsageError` for one that cannot be written.
    """

    json: str | None = None
    junit: str | None = None
    markdown: str | None = None

    def __post_init__(self) -> None:
        names = self.names
        if len(set(names)) < len(names):
            raise UsageError("two reports cannot go to the same file")
        for name in names:
            self.check_destination(name)

    @classmethod
    def from_options(cls, reader: OptionReader) -> Self:
        return cls(
            json=reader.read_text("json"),
            junit=reader.read_text("junit"),
            markdown=reader.read_text("markdown"),
        )

    @property
    def names(self) -> list[str]:
        return [name for name in (self.json, self.junit, self.markdown) if name]

    def check_destination(self, name: str) -> None:
        """Create the directory of the file `name`, and verify that the file can be written."""
        if name == STDOUT_NAME:
            raise UsageError("a report needs a file; only the command line writes to standard output")
        path = Path(name)
        if path.suffix.lower() in _INPUT_SUFFIXES:  # as when --json is mistaken for a switch
            raise UsageError(f"a report would overwrite {path}; put the report's file, or -, after its flag")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise UsageError(f"cannot write {path}: it is a directory, or read-only")

    @contextlib.contextmanager
    def open_report(self, name: str, advice: str = "") -> Iterator[TextIO]:
        """Open the file `name`. Raises `InfrastructureError`, ending with `advice`, if writing fails."""
        try:
            with open(name, "w", encoding="utf-8") as file:
                yield file
        except OSError as error:
            raise InfrastructureError(f"cannot write {name}: {error.strerror}{advice}") from error
