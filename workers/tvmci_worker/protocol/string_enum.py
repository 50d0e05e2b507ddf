"""A substitute for `enum.StrEnum`, which Python 3.10 lacks."""

from enum import Enum


class StringEnum(str, Enum):
    """An enum whose members compare, format and serialize as their string values."""

    def __str__(self) -> str:
        return str(self.value)
