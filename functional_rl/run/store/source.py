"""A copy of the source of a user's recipe, for people to read. The library never reads it."""

import ast
import inspect
import re
from collections.abc import Callable, Iterator

from functional_rl.run.credentials import is_credential, looks_like_a_key


def source_of(recipe: Callable[..., object]) -> str | None:
    """The function, with the imports, functions, classes and numbers of its module that it leads to.

    The rest of the module may hold credentials, so it stays out, and so do comments.
    """
    module = inspect.getmodule(recipe)
    try:
        statements = ast.parse(inspect.getsource(module)).body if module else []
    except (OSError, TypeError, SyntaxError):
        return None
    wanted, kept = {getattr(recipe, "__qualname__", "").partition(".")[0]}, set[ast.stmt]()
    while found := [x for x in statements if x not in kept and wanted.intersection(_defined(x))]:
        kept.update(found)
        wanted.update(x.id for statement in found for x in ast.walk(statement) if isinstance(x, ast.Name))
    chosen = [x for x in statements if x in kept]
    for statement in chosen:
        _hide_credentials(statement)
    return ast.unparse(ast.Module(chosen, [])) + "\n" if chosen else None


def _defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [x.asname or x.name.partition(".")[0] for x in statement.names]
    nodes = list(ast.walk(statement))
    has_text = any(isinstance(x, ast.Constant) and isinstance(x.value, str | bytes) for x in nodes)
    if isinstance(statement, ast.Assign | ast.AnnAssign) and not has_text:
        return [x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    return []


def _hide_credentials(statement: ast.stmt) -> None:
    named = [pair for node in ast.walk(statement) for pair in _named_values(node)]
    for name, value in [("text", statement), *named]:
        for constant in ast.walk(value):
            if isinstance(constant, ast.Constant) and _is_sensitive(name, constant.value):
                constant.value = "<hidden>"


def _is_sensitive(name: str, value: object) -> bool:
    return is_credential(name, value) or (isinstance(value, str) and looks_like_a_key(value))


def _named_values(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    if isinstance(node, ast.keyword) and node.arg:
        yield node.arg, node.value
    elif isinstance(node, ast.Assign):
        yield from ((ast.unparse(target), node.value) for target in node.targets)
    elif isinstance(node, ast.AnnAssign) and node.value:
        yield ast.unparse(node.target), node.value
    elif isinstance(node, ast.Dict):
        yield from ((ast.unparse(key), x) for key, x in zip(node.keys, node.values, strict=True) if key)
    elif isinstance(node, ast.arguments):
        positional = zip(reversed([*node.posonlyargs, *node.args]), reversed(node.defaults), strict=False)
        pairs = [*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]
        yield from ((argument.arg, default) for argument, default in pairs if default)
    elif isinstance(node, ast.Call) and re.search("login|auth|connect", ast.unparse(node.func).lower()):
        yield from (("password", x) for x in node.args)
    elif isinstance(node, ast.Call) and len(node.args) == 2 and isinstance(node.args[0], ast.Constant):
        yield str(node.args[0].value), node.args[1]  # As in os.getenv("API_KEY", "...").
