"""Reads the caller's source to learn what becomes of a value that Python takes from a tensor.

No kernel runs, so a kernel's output has to be made up. That is harmless in a `print` or an `assert`. Anywhere else it
might decide which launches happen.
"""

import ast
import functools
import itertools
import linecache
from enum import IntEnum
from types import FrameType

from kernellib.audit.capture.frames import AUDITOR


class Use(IntEnum):
    """In order of consequence."""

    SHOWN = 0
    CHECKED = 1
    ESCAPES = 2
    STEERS = 3


_SHOWS = {"print", "pprint", "debug", "info", "warning", "warn", "error", "exit"}
_READS = {"item", "tolist", "numpy", "is_nonzero", "equal"}
_PASSES_ON = {"abs", "all", "any", "approx", "bool", "float", "format", "isclose", "len", "list", "max", "min", "repr"}
_PASSES_ON |= {"sorted", "str", "sum"}
_ROUNDS = {"int", "round", "ceil", "floor"}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Module)
Parents = dict[ast.AST, ast.AST]


def use_at(frame: FrameType) -> tuple[Use, bool]:
    """How the value is used, and the truth value that lets a check on it pass."""
    parents = _parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    line, end_line, column, end_column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    around = [
        node
        for node in parents
        if isinstance(node, ast.expr | ast.stmt)
        and (node.lineno, node.col_offset) <= (line or 0, column or 0)
        and (end_line or 0, end_column or 0) <= (node.end_lineno, node.end_col_offset)
    ]
    if not around:
        return Use.ESCAPES, True
    node = around[-1]
    if isinstance(node, ast.Call) and _callee(node) not in _READS | _PASSES_ON | _ROUNDS and not _is_check(node):
        return Use.SHOWN if _callee(node) in _SHOWS else Use.ESCAPES, True
    # Python attributes a truth test to the whole statement.
    node = node.test if isinstance(node, ast.Assert | ast.If | ast.While | ast.IfExp) else node
    is_case = frame.f_back is not None and frame.f_back.f_code.co_filename == f"{AUDITOR}cases.py"
    return _follow(node, parents, is_case, frozenset()), _passing_answer(node, parents)


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> Parents:
    """Each node's parent, with outer nodes first. A notebook cell with magics is no Python, and gives nothing."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return {}
    return {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _is_check(call: ast.Call) -> bool:
    return _callee(call).lstrip("_").startswith("assert") or _callee(call) in ("allclose", "array_equal")


def _only_reports(statements: list[ast.stmt]) -> bool:
    return all(
        isinstance(statement, ast.Raise | ast.Pass)
        or (
            isinstance(statement, ast.Expr)
            and isinstance(statement.value, ast.Call)
            and _callee(statement.value) in _SHOWS
        )
        for statement in statements
    )


def _follow(node: ast.AST, parents: Parents, is_case: bool, seen: frozenset[str]) -> Use:
    parent = parents.get(node)
    match parent:
        case ast.Assert():
            return Use.CHECKED
        case ast.If(body=body, orelse=orelse):
            return Use.CHECKED if _only_reports(body + orelse) else Use.STEERS
        case ast.While() | ast.comprehension() | ast.For() | ast.Slice():
            return Use.STEERS
        case ast.Raise():
            return Use.SHOWN
        case ast.Expr():
            return Use.STEERS if isinstance(node, ast.BoolOp | ast.IfExp) else Use.SHOWN
        case ast.Return():
            return Use.SHOWN if is_case else Use.ESCAPES
        case ast.Assign(targets=[ast.Name(id=name)]):
            return Use.SHOWN if name in seen else _follow_name(name, parent, parents, is_case, seen | {name})
        case ast.Subscript(slice=index) if index is node:
            return Use.STEERS
        case ast.Call() if node is not parent.func:
            if _callee(parent) in _SHOWS:
                return Use.SHOWN
            if _is_check(parent):
                return Use.CHECKED
            if _callee(parent) not in _PASSES_ON | _ROUNDS:
                return Use.ESCAPES
    if not isinstance(parent, ast.expr | ast.keyword) or isinstance(parent, ast.Lambda | ast.NamedExpr | ast.Yield):
        return Use.ESCAPES
    use = _follow(parent, parents, is_case, seen)
    makes_a_choice = isinstance(parent, ast.Compare) or (isinstance(parent, ast.Call) and _callee(parent) in _ROUNDS)
    return Use.STEERS if use == Use.ESCAPES and makes_a_choice else use


def _follow_name(name: str, scope: ast.AST, parents: Parents, is_case: bool, seen: frozenset[str]) -> Use:
    while not isinstance(scope, _SCOPES):
        scope = parents[scope]
    uses = [Use.SHOWN]
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
            uses.append(Use.ESCAPES)
        elif isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
            uses.append(_follow(node, parents, is_case, seen))
    return max(uses)


def _passing_answer(node: ast.AST, parents: Parents) -> bool:
    while not isinstance(parents[node], ast.stmt):
        node = parents[node]
    statement = parents[node]
    negated = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    fails_if_true = isinstance(statement, ast.If) and any(
        isinstance(part, ast.Raise) or (isinstance(part, ast.Call) and _callee(part) == "exit")
        for branch in statement.body
        for part in ast.walk(branch)
    )
    return negated == fails_if_true
