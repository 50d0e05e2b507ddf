"""Compares a program's outputs with the expected values. docs/checking.md describes the tolerances."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tvmci_worker.protocol.checking import ElementDifferences, Mismatch, MismatchKind
from tvmci_worker.runner.values import Shape, Tensor, Value, is_integer_dtype, is_text_dtype


class TensorTolerances(NamedTuple):
    """An element may differ by `atol + rtol * abs(expected)`."""

    rtol: float
    atol: float


_EXACT = TensorTolerances(rtol=0, atol=0)
# By dtype. Narrower floats have so few values that they must be exact.
DEFAULT_TOLERANCES = {
    "float64": TensorTolerances(rtol=1e-6, atol=1e-8),
    "float32": TensorTolerances(rtol=1e-3, atol=1e-5),
    "float16": TensorTolerances(rtol=1e-2, atol=1e-3),
    "bfloat16": TensorTolerances(rtol=4e-2, atol=1e-2),
    "complex128": TensorTolerances(rtol=1e-6, atol=1e-8),
    "complex64": TensorTolerances(rtol=1e-3, atol=1e-5),
}
_MAX_ATOL_GROWTH = 1_000.0
_MAX_ATOL_SHRINKAGE = 40
_MAX_MEDIAN_SAMPLE_SIZE = 65_521
_ZERO_MAGNITUDE = 1e-6  # a tensor with nothing larger counts as zero plus rounding errors
_SIGMOID_ERROR = 2.5e-7  # onnxruntime's sigmoid is off by a few roundings of 1, however small its result
_MAX_ROUNDING_RATIO = 1e-4  # of the largest magnitude: the error that a deep model can accumulate
_CHUNK_SIZE = 1 << 18  # elements at a time, so that checking adds little to the job's peak memory


@dataclass
class _ErrorStatistics:
    """Summarizes the errors of a tensor's elements. An element's excess is its error minus its tolerance."""

    mismatch_count: int = 0
    worst_flat_index: int = 0
    worst_excess: float = -1.0
    max_finite_error: float = 0.0
    max_expected_magnitude: float = 0.0


@dataclass
class OutputChecker:
    """Accumulates the mismatches and the largest errors of any number of values.

    Attributes:
        rtol: None selects the default of each tensor's dtype, as it does for `atol`.
        should_compare_values: If false, only structures, shapes and dtypes are compared.
        max_rel_error: The largest ratio of a tensor's largest error to its largest expected magnitude.
    """

    rtol: float | None = None
    atol: float | None = None
    should_compare_values: bool = True
    mismatches: list[Mismatch] = field(default_factory=list)
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0

    def compare_value(self, name: str, actual: Value, expected: Value) -> None:
        """Compare two value trees. `name` starts the message of each mismatch."""
        actual_structure = _describe_structure(actual)
        expected_structure = _describe_structure(expected)
        if actual_structure != expected_structure:
            description = f"is {actual_structure}, expected {expected_structure}"
            self._add_mismatch(name, MismatchKind.STRUCTURE, description)
        elif isinstance(expected, np.ndarray):
            self._compare_tensors(name, actual, expected)
        elif isinstance(expected, float):
            self._compare_tensors(name, np.array(actual), np.array(expected))
        elif isinstance(expected, tuple) and not isinstance(expected, Shape):
            for index, (actual_item, expected_item) in enumerate(zip(actual, expected, strict=True)):
                self.compare_value(f"{name}[{index}]", actual_item, expected_item)
        elif self.should_compare_values and actual != expected:
            self._add_mismatch(name, MismatchKind.VALUES, f"is {actual!r}, expected {expected!r}")

    def get_tolerances(self, expected: Tensor) -> TensorTolerances:
        """Return the tolerances that apply to the tensor `expected`. Integers and text are always exact."""
        if is_integer_dtype(expected.dtype) or is_text_dtype(expected.dtype):
            return _EXACT
        defaults = DEFAULT_TOLERANCES.get(expected.dtype.name, _EXACT)
        rtol = defaults.rtol if self.rtol is None else self.rtol
        if self.atol is not None:
            return TensorTolerances(rtol, self.atol)
        return TensorTolerances(rtol, _scale_atol(defaults, expected) if defaults.atol else 0)

    def _add_mismatch(
        self, name: str, kind: MismatchKind, description: str, elements: ElementDifferences | None = None
    ) -> None:
        self.mismatches.append(
            Mismatch(output=name, kind=kind, message=f"{name} {description}", elements=elements)
        )

    def _compare_tensors(self, name: str, actual: Tensor, expected: Tensor) -> None:
        if actual.shape != expected.shape:
            description = f"has shape {list(actual.shape)}, expected {list(expected.shape)}"
            self._add_mismatch(name, MismatchKind.SHAPE, description)
        elif actual.dtype != expected.dtype:
            description = f"has dtype {actual.dtype}, expected {expected.dtype}"
            self._add_mismatch(name, MismatchKind.DTYPE, description)
        elif self.should_compare_values and not _have_equal_bytes(actual, expected):
            with np.errstate(all="ignore"):
                self._compare_elements(name, actual, expected)

    def _compare_elements(self, name: str, actual: Tensor, expected: Tensor) -> None:
        tolerances = self.get_tolerances(expected)
        errors = _compute_error_statistics(actual, expected, tolerances)
        self.max_abs_error = max(self.max_abs_error, errors.max_finite_error)
        if errors.max_expected_magnitude:
            relative_error = errors.max_finite_error / errors.max_expected_magnitude
            if math.isfinite(relative_error):
                self.max_rel_error = max(self.max_rel_error, relative_error)
        if not errors.mismatch_count:
            return

        elements = ElementDifferences(
            count=errors.mismatch_count,
            size=expected.size,
            index=[int(index) for index in np.unravel_index(errors.worst_flat_index, expected.shape)],
            actual=str(actual.flat[errors.worst_flat_index]),
            expected=str(expected.flat[errors.worst_flat_index]),
        )
        description = (
            f"differs in {elements.count:,} of {elements.size:,} elements; "
            f"worst at {elements.index}: {elements.actual}, expected {elements.expected}"
        )
        if tolerances != _EXACT:
            may_be_rounding = self.atol is None and _may_be_rounding(errors, tolerances)
            advice = "; if this is only rounding, raise atol" if may_be_rounding else ""
            description += f" (rtol {tolerances.rtol:g}, atol {tolerances.atol:.3g}{advice})"
        kind = MismatchKind.NAN_OR_INF if errors.worst_excess == math.inf else MismatchKind.VALUES
        self._add_mismatch(name, kind, description, elements)


def is_all_nan(value: Value) -> bool:
    """Return whether `value` consists of non-empty tensors in which every element is NaN."""
    if isinstance(value, tuple):
        return bool(value) and all(is_all_nan(item) for item in value)
    return isinstance(value, np.ndarray) and value.size > 0 and bool((value != value).all())


def _describe_structure(value: Value) -> str:
    if isinstance(value, np.ndarray):
        return "a tensor"
    if isinstance(value, Shape):
        return "a shape"
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    return "nothing" if value is None else f"a scalar {type(value).__name__}"


def _iterate_chunks(tensor: Tensor) -> Iterator[Tensor]:
    flat = tensor.ravel()
    for start in range(0, flat.size, _CHUNK_SIZE):
        yield flat[start : start + _CHUNK_SIZE]


def _to_double_precision(tensor: Tensor) -> Tensor:
    return tensor.astype(np.complex128 if tensor.dtype.kind == "c" else np.float64)


def _get_finite_max(magnitudes: Tensor) -> float:
    return float(magnitudes.max(initial=0, where=magnitudes < math.inf))


def _have_equal_bytes(actual: Tensor, expected: Tensor) -> bool:
    chunk_pairs = zip(_iterate_chunks(actual), _iterate_chunks(expected), strict=True)
    return all(first.tobytes() == second.tobytes() for first, second in chunk_pairs)


def _scale_atol(defaults: TensorTolerances, expected: Tensor) -> float:
    """Return the default atol, adjusted to the magnitude of the `expected` values."""
    chunk_maxima = (
        _get_finite_max(np.abs(_to_double_precision(chunk))) for chunk in _iterate_chunks(expected)
    )
    max_magnitude = max(chunk_maxima, default=0)
    if max_magnitude <= min(defaults.atol, _ZERO_MAGNITUDE):
        return defaults.atol

    stride = expected.size // _MAX_MEDIAN_SAMPLE_SIZE + 1
    magnitudes = np.abs(_to_double_precision(expected.ravel()[::stride]))
    magnitudes = np.sort(np.where(magnitudes < math.inf, magnitudes, 0))
    median_magnitude = float(magnitudes[magnitudes.size // 2])
    # Rounding errors grow with the terms of a sum, even in an element where those terms cancel out.
    grown_atol = defaults.atol * min(max(median_magnitude, 1.0), _MAX_ATOL_GROWTH)
    # A tensor of small values, such as probabilities, must not fit within atol as a whole.
    min_atol = min(defaults.atol / _MAX_ATOL_SHRINKAGE, _SIGMOID_ERROR)
    return min(grown_atol, max(defaults.rtol * max_magnitude, min_atol))


def _compute_error_statistics(
    actual: Tensor, expected: Tensor, tolerances: TensorTolerances
) -> _ErrorStatistics:
    statistics = _ErrorStatistics()
    chunk_pairs = zip(_iterate_chunks(actual), _iterate_chunks(expected), strict=True)
    for chunk_index, (actual_chunk, expected_chunk) in enumerate(chunk_pairs):
        errors, magnitudes = _compute_element_errors(actual_chunk, expected_chunk)
        excesses = errors - (tolerances.atol + tolerances.rtol * magnitudes)
        statistics.mismatch_count += int(np.count_nonzero(excesses > 0))
        max_excess = float(excesses.max())
        if max_excess > statistics.worst_excess:
            statistics.worst_excess = max_excess
            statistics.worst_flat_index = chunk_index * _CHUNK_SIZE + int(excesses.argmax())
        statistics.max_finite_error = max(statistics.max_finite_error, _get_finite_max(errors))
        statistics.max_expected_magnitude = max(statistics.max_expected_magnitude, float(magnitudes.max()))
    return statistics


def _compute_element_errors(actual: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Return each element's error and expected magnitude. An unmatched NaN or infinity has infinite error."""
    if is_text_dtype(expected.dtype):
        return (actual != expected).astype(float), np.zeros(expected.size)
    wide_actual = _to_double_precision(actual)
    wide_expected = _to_double_precision(expected)
    errors = np.abs(wide_actual - wide_expected)
    magnitudes = np.abs(wide_expected)
    if is_integer_dtype(expected.dtype):  # adjacent large integers are equal as floats
        return np.maximum(errors, actual != expected), magnitudes
    if not (errors < math.inf).all():
        errors[np.isnan(errors)] = math.inf
        are_both_nan = np.isnan(wide_actual) & np.isnan(wide_expected)
        errors[(wide_actual == wide_expected) | are_both_nan] = 0
        magnitudes[~np.isfinite(wide_expected)] = 0
    return errors, magnitudes


def _may_be_rounding(errors: _ErrorStatistics, tolerances: TensorTolerances) -> bool:
    is_near_tolerance = errors.worst_excess < 10 * tolerances.atol
    return is_near_tolerance and errors.max_finite_error < _MAX_ROUNDING_RATIO * errors.max_expected_magnitude
