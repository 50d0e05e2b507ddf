"""Finds what a Python workload or pipeline defines and depends on, from its source and without running it.

A file that does not parse gives no result here. Its job then reports the syntax error.
"""

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

# An @ir_module decorator, or a top-level `module`. A line may end with CR, and a file may start with a BOM.
_MODULE_DEFINITION = re.compile(
    rb"(?:^|\r)(?:\xef\xbb\xbf)?(?:[ \t]*@\S*ir_module\b|def module\(|module\s*[=:])", re.MULTILINE
)


def defines_module(path: str) -> bool:
    """Return whether the file at `path` looks like a workload, as opposed to a helper."""
    try:
        return bool(_MODULE_DEFINITION.search(Path(path).read_bytes()))
    except OSError:
        return True  # so that it gets an `invalid` result, and does not go missing


def find_dependencies(main_path: str) -> set[str]:
    """Return `main_path` and the files near it that it imports or names in a string, recursively."""
    main_directory = os.path.dirname(main_path)
    paths = {main_path}
    pending_paths = [main_path]
    while pending_paths:
        for path in _iterate_candidate_paths(pending_paths.pop(), main_directory):
            if path not in paths and os.path.isfile(path):
                paths.add(path)
                if path.endswith(".py"):
                    pending_paths.append(path)
    return paths


def find_identifiers(main_path: str) -> set[str]:
    """Return every word in the Python files of a workload. Its symbolic dimensions are among them."""
    identifiers = set()
    for path in find_dependencies(main_path):
        if path.endswith(".py"):
            identifiers.update(re.findall(r"\w+", Path(path).read_text(errors="replace")))
    return identifiers


def find_call_names(main_path: str) -> list[str]:
    """Return the distinct names that the workload's function `calls` yields, in the order of its lines."""
    try:
        source = Path(main_path).read_bytes()
    except OSError:
        return []
    tree = _parse_source(source) if b"calls" in source else None
    if tree is None:
        return []

    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == "calls"]
    yields = [node for function in functions for node in ast.walk(function) if isinstance(node, ast.Yield)]
    names = []
    for node in sorted(yields, key=lambda node: node.lineno):
        value = node.value
        if isinstance(value, ast.Tuple) and value.elts:
            value = value.elts[0]
        if isinstance(value, ast.Constant) and isinstance(value.value, str):
            names.append(value.value)
    return list(dict.fromkeys(names))


def _parse_source(source: bytes) -> ast.Module | None:
    try:
        return ast.parse(source)
    except SyntaxError, ValueError, RecursionError:
        return None


def _iterate_candidate_paths(path: str, main_directory: str) -> Iterator[str]:
    """Yield each path that the file at `path` may refer to. Most of them do not exist."""
    tree = _parse_source(Path(path).read_bytes())
    if tree is None:
        return
    file_directory = os.path.dirname(path)
    strings = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from _iterate_import_paths(node, file_directory, main_directory)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.add(node.value)

    relative_paths = {string for string in strings if not string.startswith("/")}
    # One string may name a directory and another a file in it, as in `Path(__file__).parent / "data" / "x"`.
    joined_paths = (os.path.join(file_directory, relative_path) for relative_path in relative_paths)
    directories = {main_directory, file_directory, *filter(os.path.isdir, joined_paths)}
    for directory in directories:
        for relative_path in relative_paths:
            yield os.path.normpath(os.path.join(directory, relative_path))


def _iterate_import_paths(
    node: ast.Import | ast.ImportFrom, file_directory: str, main_directory: str
) -> Iterator[str]:
    """Yield the module file and the package file for each prefix of each dotted name that `node` imports."""
    root_directory = main_directory
    package_parts = []
    if isinstance(node, ast.ImportFrom):
        if node.level:
            root_directory = os.path.normpath(file_directory + "/.." * (node.level - 1))
        if node.module:
            package_parts = node.module.split(".")
    for alias in node.names:
        stem = root_directory
        for part in (*package_parts, *alias.name.split(".")):
            stem = f"{stem}/{part}"
            yield f"{stem}.py"
            yield f"{stem}/__init__.py"
