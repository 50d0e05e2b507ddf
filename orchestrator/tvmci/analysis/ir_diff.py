"""Finds the first pass after which two builds' IR differs, and diffs the functions that differ there."""

import difflib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tvmci.analysis.ir_normalization import get_canonical_form, normalize_script
from tvmci.model.diagnosis import IrDiff
from tvmci_worker.protocol.build_tasks import TraceStep

type Functions = Mapping[str, str]  # TVMScript, by function name

_MAX_DIFF_LINES = 200
_MAX_LINE_LENGTH = 300
_CONTEXT_LINE_COUNT = 4
_BINDING = re.compile(r"\s*(?:for )?([\w, ]+) (?:=|in) ")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class FunctionNames:
    """One function's name on each side, or None on a side that lacks it."""

    base: str | None
    head: str | None


@dataclass(frozen=True)
class IrDifference:
    """The first pass that makes the sides differ, and each side's functions at that point."""

    pass_name: str
    base_functions: Functions
    head_functions: Functions


@dataclass(frozen=True)
class _Snapshot:
    """Every function as it was last seen, after one step."""

    pass_name: str
    functions: Functions


def find_first_difference(
    base_steps: Sequence[TraceStep],
    head_steps: Sequence[TraceStep],
    function_names: FunctionNames | None = None,
) -> IrDifference | None:
    """Return where the IR first differs in more than names and printing; of one function, if it is named."""
    base = _take_snapshots(base_steps, {function_names.base} if function_names else None)
    head = _take_snapshots(head_steps, {function_names.head} if function_names else None)
    base_start = 0  # the first step after the last one at which the sides agreed
    head_start = 0
    for base_index, head_index in _align_passes(base, head):
        base_functions = base[base_index].functions
        head_functions = head[head_index].functions
        if _are_different(base_functions, head_functions):
            # A pass that only one side has run since they agreed comes before the one that both have.
            pass_name = (
                _find_changing_pass(head, head_start, head_index)
                or _find_changing_pass(base, base_start, base_index)
                or head[head_index].pass_name
            )
            return IrDifference(pass_name, base_functions, head_functions)
        base_start = base_index + 1
        head_start = head_index + 1
    return None


def create_diffs(difference: IrDifference) -> list[IrDiff]:
    """Diff the functions that have no equivalent on the other side."""
    diffs = []
    for names in _pair_changed_functions(difference.base_functions, difference.head_functions):
        base_script = difference.base_functions[names.base] if names.base else ""
        head_script = difference.head_functions[names.head] if names.head else ""
        lines = _truncate_diff(_keep_context(_diff_scripts(base_script, head_script)))
        name = str(names.head or names.base)
        diffs.append(IrDiff(function=name, after_pass=difference.pass_name, text="\n".join(lines)))
    return diffs


def _take_snapshots(steps: Sequence[TraceStep], selected_names: set[str | None] | None) -> list[_Snapshot]:
    snapshots = []
    functions: dict[str, str] = {}
    for step in steps:
        changed = {
            name: script
            for name, script in step.functions.items()
            if selected_names is None or name in selected_names
        }
        if changed:
            functions = functions | changed
        snapshots.append(_Snapshot(step.name, functions))
    return snapshots


def _align_passes(base: list[_Snapshot], head: list[_Snapshot]) -> list[tuple[int, int]]:
    """Return the base's and head's index of each shared pass.

    A pass may run twice, which can mislead the matcher, so the common prefix is aligned first.
    """
    base_names = [snapshot.pass_name for snapshot in base]
    head_names = [snapshot.pass_name for snapshot in head]
    prefix_length = 0
    for base_name, head_name in zip(base_names, head_names, strict=False):
        if base_name != head_name:
            break
        prefix_length += 1
    aligned = [(index, index) for index in range(prefix_length)]
    base_rest = base_names[prefix_length:]
    head_rest = head_names[prefix_length:]
    for block in difflib.SequenceMatcher(None, base_rest, head_rest, autojunk=False).get_matching_blocks():
        for offset in range(block.size):
            aligned.append((prefix_length + block.a + offset, prefix_length + block.b + offset))
    return aligned


def _find_changing_pass(snapshots: list[_Snapshot], start: int, stop: int) -> str | None:
    for index in range(max(start, 1), stop):
        if _are_different(snapshots[index - 1].functions, snapshots[index].functions):
            return snapshots[index].pass_name
    return None


def _are_different(first: Functions, second: Functions) -> bool:
    """Normalizing is slow, so scripts that are equal as printed are cancelled first."""
    first_scripts = Counter(first.values())
    second_scripts = Counter(second.values())
    first_forms = sorted(map(get_canonical_form, (first_scripts - second_scripts).elements()))
    second_forms = sorted(map(get_canonical_form, (second_scripts - first_scripts).elements()))
    return first_forms != second_forms


def _pair_changed_functions(base: Functions, head: Functions) -> list[FunctionNames]:
    """Pair them by name. The rest are paired in order if they are equally many, and stay alone otherwise."""
    base_changed = _list_unmatched_functions(base, head)
    head_changed = _list_unmatched_functions(head, base)
    pairs = [FunctionNames(name, name) for name in head_changed if name in base_changed]
    base_only = [name for name in base_changed if name not in head_changed]
    head_only = [name for name in head_changed if name not in base_changed]
    if len(base_only) == len(head_only):
        pairs.extend(map(FunctionNames, base_only, head_only, strict=True))
    else:
        pairs.extend(FunctionNames(base=None, head=name) for name in head_only)
        pairs.extend(FunctionNames(base=name, head=None) for name in base_only)
    return pairs


def _list_unmatched_functions(functions: Functions, other_functions: Functions) -> list[str]:
    other_forms = set(map(get_canonical_form, other_functions.values()))
    return [name for name, script in functions.items() if get_canonical_form(script) not in other_forms]


def _diff_scripts(base_script: str, head_script: str) -> list[str]:
    """Return every line with a prefix of `-`, `+` or a space. Lines are matched without their names."""
    base_lines = normalize_script(base_script, str)
    head_lines = normalize_script(head_script, str)
    base_shapes = normalize_script(base_script, lambda name: "_")
    head_shapes = normalize_script(head_script, lambda name: "_")
    matcher = difflib.SequenceMatcher(None, base_shapes, head_shapes, autojunk=False)
    base_names: dict[str, str] = {}
    lines: list[str] = []
    for operation, base_start, base_stop, head_start, head_stop in matcher.get_opcodes():
        base_block = base_lines[base_start:base_stop]
        head_block = head_lines[head_start:head_stop]
        if operation != "equal":
            lines.extend(f"-{line}" for line in base_block)
            lines.extend(f"+{line}" for line in head_block)
            continue
        for base_line, head_line in zip(base_block, head_block, strict=True):
            if _match_variables(base_line, head_line, base_names):
                lines.append(f" {head_line}")
            else:
                lines.extend([f"-{base_line}", f"+{head_line}"])
    return lines


def _match_variables(base_line: str, head_line: str, base_names: dict[str, str]) -> bool:
    """Return whether two lines of one shape read the same values, and record the names that they bind.

    `base_names` maps each of the head's names to the base's name for the same value.
    """
    name_pairs = list(zip(_WORD.findall(head_line), _WORD.findall(base_line), strict=False))
    binding = _BINDING.match(head_line)
    bound_count = len(_WORD.findall(binding[0])) if binding else 0
    reads_same_values = all(
        base_names.setdefault(head_name, base_name) == base_name
        for head_name, base_name in name_pairs[bound_count:]
    )
    base_names.update(name_pairs[:bound_count])
    return reads_same_values


def _keep_context(lines: list[str]) -> list[str]:
    """Keep the changed lines and those near them, with `@@` where lines are left out after them."""
    kept_indices: set[int] = set()
    for index, line in enumerate(lines):
        if not line.startswith(" "):
            kept_indices.update(range(index - _CONTEXT_LINE_COUNT, index + _CONTEXT_LINE_COUNT + 1))
    kept_lines = []
    for index, line in enumerate(lines):
        if index in kept_indices:
            kept_lines.append(line)
        elif index - 1 in kept_indices:
            kept_lines.append("@@")
    return kept_lines


def _truncate_diff(lines: list[str]) -> list[str]:
    truncated = [
        line if len(line) <= _MAX_LINE_LENGTH else line[:_MAX_LINE_LENGTH] + "..."
        for line in lines[:_MAX_DIFF_LINES]
    ]
    if len(lines) > _MAX_DIFF_LINES:
        truncated.append(f"@@ {len(lines) - _MAX_DIFF_LINES:,} more lines")
    return truncated
