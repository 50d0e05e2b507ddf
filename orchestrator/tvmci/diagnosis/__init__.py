"""Finds the cause of a stored result by running its job again: `bisect`, `explain`, `reduce` and `repro`."""
