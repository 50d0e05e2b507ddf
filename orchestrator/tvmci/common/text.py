"""Makes text safe and short enough to display."""

import re
from collections.abc import Sequence

# Control characters but tab and newline, bidirectional overrides, surrogates, and what XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_ELLIPSIS = "..."


def escape_unprintable(text: str) -> str:
    """Escape the characters that could control a terminal, reverse later text or break an XML file."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def to_single_line(text: str, max_length: int = 200) -> str:
    """Escape `text`, collapse its whitespace, and truncate it to `max_length` characters."""
    line = " ".join(escape_unprintable(text).split())
    if len(line) <= max_length:
        return line
    return line[: max_length - len(_ELLIPSIS)] + _ELLIPSIS


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in `1 job` or `2,000 passes`."""
    if count == 1:
        return f"1 {noun}"
    suffix = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{suffix}"


def join_names(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `names` with commas, and count the rest."""
    joined = ", ".join(names[:max_count])
    if len(names) <= max_count:
        return joined
    return f"{joined} and {len(names) - max_count:,} more"
