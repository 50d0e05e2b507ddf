"""Exit codes, and the suggestion that ends an error message about an unknown name."""

import difflib
from collections.abc import Iterable
from enum import IntEnum

_MAX_LISTED_NAMES = 20


class ExitCode(IntEnum):
    """What a command exits with. docs/reports.md documents the values."""

    SUCCESS = 0
    FINDINGS = 1
    USAGE = 2
    INFRASTRUCTURE = 3
    INTERRUPTED = 130


def suggest_name(name: str, known_names: Iterable[str], *, list_all: bool = True) -> str:
    """Return a clause, starting with a semicolon, that suggests the known name closest to `name`.

    If none is close, the clause lists all of `known_names`, provided that `list_all` is set and they are
    few. Otherwise it is empty.
    """
    candidates = list(known_names)
    close_matches = difflib.get_close_matches(name, candidates, n=1)
    if close_matches:
        return f"; the nearest is {close_matches[0]!r}"
    if list_all and 0 < len(candidates) <= _MAX_LISTED_NAMES:
        return f"; there are: {', '.join(candidates)}"
    return ""
