"""Sends a command's text and reports where its flags say."""

import contextlib
import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TextIO

import typer

from tvmci.api.report_files import STDOUT_NAME, ReportFiles


class Output(ReportFiles):
    """Report files, one of which may be `-`. That one takes standard output, and the text moves to stderr."""

    def check_destination(self, name: str) -> None:
        if name != STDOUT_NAME:
            super().check_destination(name)

    @contextlib.contextmanager
    def open_report(self, name: str, advice: str = "") -> Iterator[TextIO]:
        if name != STDOUT_NAME:
            with super().open_report(name, advice) as file:
                yield file
            return
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        with _ignore_broken_pipe():
            yield sys.stdout
            sys.stdout.flush()

    def print_lines(self, lines: Iterable[str]) -> None:
        """Print text for a person. Its colors are kept only on a terminal."""
        with _ignore_broken_pipe():
            typer.echo("\n".join(lines), err=STDOUT_NAME in self.names)

    def write_json(self, content: Mapping[str, object]) -> None:
        """Write `content` after the key `format`, if `--json` was given."""
        from tvmci.reports.documents import REPORT_FORMAT  # late, or it would delay the start of a run

        if self.json:
            with self.open_report(self.json) as file:
                print(json.dumps({"format": REPORT_FORMAT, **content}, indent=1), file=file)


def print_note(text: str) -> None:
    """Print `text` to standard error at once."""
    print(text, file=sys.stderr, flush=True)


@contextlib.contextmanager
def _ignore_broken_pipe() -> Iterator[None]:
    """`tvmci run | head` must not change the exit code."""
    try:
        yield
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
