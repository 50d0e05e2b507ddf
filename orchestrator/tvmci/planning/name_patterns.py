"""Matches workload names against the pattern of the -k flag."""

import fnmatch
import re

from tvmci.common.text import escape_unprintable


def matches_pattern(name: str, pattern: str) -> bool:
    """Return whether `name` matches `pattern`.

    A pattern is `=NAME` for one exact name, or terms joined by `or`, `and` and `not`. A term ignores case. It
    matches a part of the name or, if it contains `*` or `?`, all of it.
    """
    if pattern.startswith("="):
        return pattern[1:] in (name, escape_unprintable(name))  # reports show the escaped form
    for alternative in re.split(r"\s+or\s+", pattern.strip()):
        if all(_matches_term(name, term) for term in re.split(r"\s+and\s+", alternative)):
            return True
    return False


def _matches_term(name: str, term: str) -> bool:
    if term.startswith("not "):
        return not _matches_term(name, term.removeprefix("not ").lstrip())
    if "*" in term or "?" in term:
        glob_pattern = term.lower().replace("[", "[[]")  # a bracket is literal, since names contain them
        return fnmatch.fnmatchcase(name.lower(), glob_pattern)
    return term.lower() in name.lower()
