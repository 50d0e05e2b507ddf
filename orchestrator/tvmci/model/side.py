"""The two sides of a comparison, and a container with one value for each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum


class Side(StrEnum):
    """The base is what the head is compared with. Outside a comparison, a job's side is None."""

    BASE = "base"
    HEAD = "head"


@dataclass(frozen=True, slots=True, kw_only=True)
class BySide[T]:
    """One value for each side of a run. Outside a comparison there is only a `head`."""

    head: T
    base: T | None = None

    @staticmethod
    def from_sequence[V](values: Sequence[V]) -> BySide[V]:
        """Take `[head]` or `[base, head]`."""
        if len(values) == 1:
            return BySide(head=values[0])
        base, head = values
        return BySide(base=base, head=head)

    def __iter__(self) -> Iterator[T]:
        """Yield the base, if there is one, and then the head."""
        if self.base is not None:
            yield self.base
        yield self.head

    def __len__(self) -> int:
        return 1 if self.base is None else 2

    def __getitem__(self, side: Side | None) -> T:
        """Return the value for a job's `side`. Raises `KeyError` for a base that does not exist."""
        if side is not Side.BASE:
            return self.head
        if self.base is None:
            raise KeyError(side)
        return self.base

    @property
    def sides(self) -> tuple[Side | None, ...]:
        """The side of each value, in the order of iteration."""
        return (None,) if self.base is None else (Side.BASE, Side.HEAD)

    def map_values[V](self, function: Callable[[T], V]) -> BySide[V]:
        """Apply `function` to each value, the base first."""
        base = None if self.base is None else function(self.base)
        return BySide(base=base, head=function(self.head))
