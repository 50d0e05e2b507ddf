"""Parses and formats sizes, durations and ratios."""

import re

_SIZE = re.compile(r"\s*(?P<number>\d{1,15}(?:\.\d+)?)\s*(?:(?P<prefix>[kmgt])(?:i?b)?|b)\s*", re.IGNORECASE)
_EXPONENT_BY_PREFIX = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_BYTE_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_TIME_SCALES = {"s": 1, "ms": 1e3, "us": 1e6}
_UNIT_ROUNDING_THRESHOLD = 0.9995  # from here on, three significant digits give 1


def parse_bytes(text: str) -> int:
    """Parse a size such as `512M`. Units are powers of 1024, as for Docker.

    Raises `ValueError` for zero, and for a bare number, since `4` could mean bytes or gigabytes.
    """
    match = _SIZE.fullmatch(text)
    if not match or not float(match["number"]):
        raise ValueError(f"{text!r} is not a size such as 512M or 4G")
    exponent = _EXPONENT_BY_PREFIX[(match["prefix"] or "").lower()]
    return int(float(match["number"]) * 1024**exponent)


def format_bytes(byte_count: float) -> str:
    """Format a size in the largest binary unit that it fills, as in `1.5 MiB`."""
    exponent = (int(byte_count).bit_length() - 1) // 10
    exponent = max(0, min(exponent, len(_BYTE_UNITS) - 1))
    return f"{byte_count / 1024**exponent:.4g} {_BYTE_UNITS[exponent]}"


def format_seconds(duration_s: float) -> str:
    """Format a duration with three significant digits, as in `12.5 ms`; from 100 s on, as `1 min 40 s`."""
    if duration_s >= 100:
        minutes, seconds = divmod(round(duration_s), 60)
        return f"{minutes} min {seconds} s"
    for unit, scale in _TIME_SCALES.items():
        if duration_s * scale >= _UNIT_ROUNDING_THRESHOLD:
            return f"{duration_s * scale:.3g} {unit}"
    return f"{duration_s * 1e9:.3g} ns"


def format_ratio(ratio: float) -> str:
    """Format head over base: as `+3.1%` within a factor of two, and as `x4.7` beyond it."""
    if 0.5 < ratio < 2:
        return f"{ratio - 1:+.1%}"
    return f"x{ratio:.3g}"
