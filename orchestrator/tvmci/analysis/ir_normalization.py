"""Normalizes TVMScript, whose printing differs between versions of TVM, so that two builds can be diffed."""

import ast
import functools
import re
from collections.abc import Callable

_NAMESPACES = ("T", "R", "I", "range")
_RENAMED_KEYWORDS = {"out_sinfo": "out_ty", "sinfo_args": "ty_args"}
_DEFAULT_KEYWORD_VALUES = (None, "void", "")
_WRAPPER_CALLS = ("prim_value", "str", "dtype")
_BLOCK_CALLS = ("sblock", "block")
_FULL_BUFFER_SLICE = re.compile(r"(?P<buffer>\w+)\[0:(?:T\.int64\()?(?P<size>\d+)\)?\]")


@functools.lru_cache(4_096)
def get_canonical_form(script: str) -> str:
    """Return a text that is equal for functions that differ only in names and printing."""
    canonical_names: dict[str, str] = {}

    def rename_variable(name: str) -> str:
        return canonical_names.setdefault(name, f"v{len(canonical_names)}")

    return "\n".join(normalize_script(script, rename_variable))


def normalize_script(script: str, rename_variable: Callable[[str], str]) -> list[str]:
    """Return the lines of the function in `script`, without printing details, and with variables renamed."""
    try:
        tree = _PrintingNormalizer().visit(ast.parse(script))
        tree.body = [statement for statement in tree.body if isinstance(statement, ast.FunctionDef)]
        for node in ast.walk(tree):
            if isinstance(node, ast.arg):
                node.arg = rename_variable(node.arg)
            elif isinstance(node, ast.Name) and node.id not in _NAMESPACES:
                node.id = rename_variable(node.id)
        return ast.unparse(tree).splitlines()
    except SyntaxError, ValueError, RecursionError:  # TVM prints some IR that is not Python
        return [line for line in script.splitlines() if not line.lstrip().startswith("#")]


class _PrintingNormalizer(ast.NodeTransformer):
    """Removes what depends on the printer: decorators, annotations, attributes, messages and defaults."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = []
        node.name = "_"
        return self.generic_visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        value = self.visit(node.value or node.annotation)
        return ast.copy_location(ast.Assign([node.target], value), node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """TVM 0.25 prints some views of a whole buffer as slices."""
        if match := _FULL_BUFFER_SLICE.fullmatch(ast.unparse(node.value)):
            declaration = f"T.decl_buffer(({match['size']},), data={match['buffer']}.data)"
            node.value = ast.parse(declaration, mode="eval").body
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Assert(self.visit(node.test), None)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        if ast.unparse(node).startswith(("T.func_attr(", "R.func_attr(")):
            return None
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        is_constant = isinstance(node.value, ast.Subscript) and ast.unparse(node).startswith("metadata[")
        if is_constant:
            return ast.Attribute(ast.Name("R"), "constant")
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        function_name = node.func.attr if isinstance(node.func, ast.Attribute) else ""
        if function_name in _WRAPPER_CALLS and len(node.args) == 1:
            return node.args[0]
        if function_name in _BLOCK_CALLS:
            node.args = []  # the block's name
        node.keywords = [
            ast.keyword(_RENAMED_KEYWORDS.get(str(keyword.arg), keyword.arg), keyword.value)
            for keyword in node.keywords
            if not _has_default_value(keyword)
        ]
        return node


def _has_default_value(keyword: ast.keyword) -> bool:
    return isinstance(keyword.value, ast.Constant) and keyword.value.value in _DEFAULT_KEYWORD_VALUES
