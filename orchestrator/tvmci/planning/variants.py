"""Expands discovered workloads into named variants, one for each combination of dims, params and calls.

A variant's name is part of its jobs' stored identity, so its form must not change.
"""

import itertools
import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from tvmci.common.errors import suggest_name
from tvmci.planning import onnx_scanning, python_scanning
from tvmci.planning.discovery import DiscoveredWorkload
from tvmci.planning.limits import MAX_JOB_COUNT
from tvmci.planning.scope import Scope
from tvmci_worker.protocol.errors import UsageError
from tvmci_worker.protocol.json_codec import JsonObject

_UNNAMED_DIM_ADVICE = "; one without a name goes by its input and axis, as in image:2"


@dataclass(frozen=True, kw_only=True)
class Variant:
    """A discovered workload with one size for each dim, one value for each param, and one of its calls."""

    name: str
    source: DiscoveredWorkload
    dims: dict[str, int]
    params: JsonObject
    call_names: list[str]  # all of them; empty unless the file defines `calls`
    call_name: str | None


def expand_variants(workloads: list[DiscoveredWorkload], requested_dims: Collection[str]) -> list[Variant]:
    """Return the variants of `workloads`, in order. `requested_dims` are the dims that the caller sized.

    Raises `UsageError` if no workload has one of `requested_dims`, or if there are too many variants.
    """
    base_names = _choose_base_names(workloads)
    dim_index = _DimIndex(workloads, requested_dims)
    variants: list[Variant] = []
    for workload in workloads:
        options = workload.scope.options
        dims = dim_index.select_dims(workload)
        params = options.params or {}
        call_names = python_scanning.find_call_names(workload.path) if workload.kind == "python" else []
        calls: list[str | None] = list(call_names) if call_names else [None]
        variant_count = math.prod(len(choices) for choices in (*dims.values(), *params.values(), calls))
        if len(variants) + variant_count > MAX_JOB_COUNT:
            raise UsageError(f"dims and params give more than {MAX_JOB_COUNT:,} workloads")

        combinations = itertools.product(_iterate_combinations(dims), _iterate_combinations(params), calls)
        for dim_sizes, param_values, call_name in combinations:
            name = _format_variant_name(
                options.name or base_names[workload.path],
                call_name=call_name,
                values=dim_sizes | param_values,
                is_symbolic=bool(dim_sizes and options.is_symbolic),
            )
            variants.append(
                Variant(
                    name=name,
                    source=workload,
                    dims=dim_sizes,
                    params=param_values,
                    call_names=call_names,
                    call_name=call_name,
                )
            )
    return variants


class _DimIndex:
    """Records which symbolic dimensions each workload, and each suite entry as a whole, may have."""

    def __init__(self, workloads: list[DiscoveredWorkload], requested_dims: Collection[str]) -> None:
        self._requested_dims = requested_dims
        self._names_by_path: dict[str, set[str]] = defaultdict(set)
        self._names_by_scope: dict[Scope, set[str]] = defaultdict(set)
        sized_workloads = [workload for workload in workloads if workload.scope.options.dims]
        for workload in sized_workloads:
            self._names_by_path[workload.path] |= _find_dim_names(workload, workload.scope.options.dims or ())
        for workload in sized_workloads:
            self._names_by_scope[workload.scope] |= self._names_by_path[workload.path]
        self._check_requested_dims()

    def select_dims(self, workload: DiscoveredWorkload) -> dict[str, list[int]]:
        """Return the dims of the workload's options that apply to it.

        A dim applies to the workloads that have it. One that no workload of its suite entry has is a mistake,
        so it applies to all of them, and their jobs report it.
        """
        selected_dims = {}
        for name, sizes in (workload.scope.options.dims or {}).items():
            is_used = name in self._names_by_scope[workload.scope] or name in self._requested_dims
            if name in self._names_by_path[workload.path] or not is_used:
                selected_dims[name] = sizes
        return selected_dims

    def _check_requested_dims(self) -> None:
        all_names = set[str]().union(*self._names_by_path.values())
        for name in self._requested_dims:
            if name not in all_names:
                suggestion = suggest_name(name, filter(str.isidentifier, all_names)) or _UNNAMED_DIM_ADVICE
                raise UsageError(f"--dim: no workload has a dimension {name!r}{suggestion}")


def _find_dim_names(workload: DiscoveredWorkload, sized_names: Iterable[str]) -> set[str]:
    """Return a superset of the workload's symbolic dimensions, or nothing if it is unreadable."""
    try:
        if workload.kind == "python":
            return python_scanning.find_identifiers(workload.main_path)
        if workload.kind == "onnx" and os.path.isfile(workload.main_path):
            return onnx_scanning.find_dimension_names(workload.main_path, sized_names)
    except OSError:
        pass  # its job reports the error
    return set()


def _iterate_combinations(choices: dict[str, list[Any]]) -> Iterator[JsonObject]:
    """Yield each way to pick one value for every key of `choices`, with the keys sorted."""
    keys = sorted(choices)
    for values in itertools.product(*(choices[key] for key in keys)):
        yield dict(zip(keys, values, strict=True))


def _format_variant_name(
    base_name: str, *, call_name: str | None, values: JsonObject, is_symbolic: bool
) -> str:
    """Return a name such as `decoder:prefill[batch=1,symbolic]`."""
    name = f"{base_name}:{call_name}" if call_name else base_name
    labels = [f"{key}={_format_value(value)}" for key, value in values.items()]
    if is_symbolic:
        labels.append("symbolic")
    return f"{name}[{','.join(labels)}]" if labels else name


def _format_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _choose_base_names(workloads: list[DiscoveredWorkload]) -> dict[str, str]:
    """Name each workload's path by its shortest suffix that no other path has.

    A file's extension is left out, unless nothing else tells it from another workload.
    """
    stems = {
        workload.path: workload.path if workload.is_test_case else os.path.splitext(workload.path)[0]
        for workload in workloads
    }
    stem_counts = Counter(stems.values())
    unnamed_parts = {
        path: (stem if stem_counts[stem] == 1 else path).split("/") for path, stem in stems.items()
    }
    names = {}
    part_count = 0
    while unnamed_parts:
        part_count += 1
        paths_by_suffix = defaultdict(list)
        for path, parts in unnamed_parts.items():
            paths_by_suffix["/".join(parts[-part_count:])].append(path)
        for suffix, paths in paths_by_suffix.items():
            if len(paths) == 1:
                # A file name need not be UTF-8, but a stored name must be.
                names[paths[0]] = os.fsencode(suffix).decode(errors="backslashreplace")
                del unnamed_parts[paths[0]]
    return names
