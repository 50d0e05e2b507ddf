"""ANSI colors and emphasis for terminal text. Whoever prints the text strips them if there is no terminal."""

import re
from enum import IntEnum

_BOLD = 1
_DIM = 2
_RESET = 0
_STYLE_SEQUENCE = re.compile(r"\x1b\[\d+m")


class Color(IntEnum):
    """A foreground color, by its ANSI code."""

    RED = 31
    GREEN = 32
    YELLOW = 33


def style_text(text: str, *, color: Color | None = None, bold: bool = False, dim: bool = False) -> str:
    """Wrap `text` in the escape sequences for `color`, `bold` and `dim`."""
    codes: list[int] = []
    if color is not None:
        codes.append(color.value)
    if bold:
        codes.append(_BOLD)
    if dim:
        codes.append(_DIM)
    prefix = "".join(f"\x1b[{code}m" for code in codes)
    return f"{prefix}{text}\x1b[{_RESET}m"


def strip_styles(text: str) -> str:
    """Remove the escape sequences that `style_text` adds."""
    return _STYLE_SEQUENCE.sub("", text)
