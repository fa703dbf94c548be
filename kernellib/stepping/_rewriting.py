"""Rewrites a kernel into Python that behaves as compiled Triton does, and that reports each statement as it runs.

The rewritten code calls two objects. `LANGUAGE` (in `_language.py`) does what Triton's compiler does differently from
Python, and `PROGRAM` (in `_program.py`) is told where the code has got to.
"""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

from kernellib.audit.model.cells import Cell
from kernellib.stepping.recording import Function

LANGUAGE, PROGRAM = "_kernellib_language", "_kernellib_program"


@dataclass(frozen=True)
class Statement:
    """A simple statement, or the header of a compound one, with the names that it assigns."""

    line: int
    last_line: int
    assigned: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rewritten:
    function: Function
    code: CodeType
    # The first is the `def`.
    statements: tuple[Statement, ...]


def rewrite(kernel: Any, cells: Mapping[str, Cell], reports: bool) -> Rewritten:
    decorators = next(place for place, line in enumerate(kernel.raw_src) if re.match(r"\s*def\s", line))
    file = kernel.fn.__code__.co_filename
    cell = cells.get(file, Cell(file, 0))
    return _rewrite(kernel.src, cell.file, cell.n_dropped + kernel.starting_line_number + decorators, reports)


@lru_cache(maxsize=1024)
def _rewrite(source: str, file: str, first_line: int, reports: bool) -> Rewritten:
    module = ast.increment_lineno(ast.parse(source), first_line - 1)
    definition = module.body[0]
    assert isinstance(definition, ast.FunctionDef)
    function = Function(definition.name, file, first_line, tuple(source.rstrip().split("\n")))
    parameters = [node for node in ast.walk(definition.args) if isinstance(node, ast.arg)]
    ends = [node.end_lineno or first_line for node in (*parameters, definition.returns) if node]
    rewriter = _Rewriter(reports, Statement(first_line, max([first_line, *ends]), tuple(it.arg for it in parameters)))
    definition.body = rewriter.block(definition.body)
    compiled = compile(ast.fix_missing_locations(module), file, "exec")
    code = next(it for it in compiled.co_consts if isinstance(it, CodeType) and it.co_name == definition.name)
    return Rewritten(function, code, tuple(rewriter.statements))


def _call(owner: str, method: str, *arguments: Any) -> ast.Call:
    nodes = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
    return ast.Call(ast.Attribute(ast.Name(owner, ast.Load()), method, ast.Load()), nodes, [])


def _assigned(node: ast.AST) -> tuple[str, ...]:
    return tuple(it.id for it in ast.walk(node) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, reports: bool, definition: Statement) -> None:
        self.reports, self.statements = reports, [definition]

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return [ast.copy_location(each, node) for node in body for each in self._statement(node)] or [ast.Pass()]

    def _report(self, event: str, *arguments: Any) -> list[ast.stmt]:
        return [ast.Expr(_call(PROGRAM, event, *arguments))] if self.reports else []

    def _number(self, node: ast.stmt, last: ast.expr | ast.stmt, assigned: tuple[str, ...] = ()) -> int:
        self.statements.append(Statement(node.lineno, last.end_lineno or node.lineno, assigned))
        return len(self.statements) - 1

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        match node:
            case ast.Expr(value=ast.Constant()) | ast.Assert():
                # Triton compiles assertions only in its debug mode.
                return []
            case ast.If():
                number = self._number(node, node.test)
                node.test = _call(LANGUAGE, "truth", self.visit(node.test))
                node.body = self._report("branch", True) + self.block(node.body)
                node.orelse = self._report("branch", False) + self.block(node.orelse)
                return [*self._report("begin", number), node]
            case ast.For():
                number = self._number(node, node.iter, _assigned(node.target))
                node.iter = self._counter(node.iter)
                node.body = self._report("iteration", number) + self.block(node.body)
                return [*self._report("begin_loop", number), node, *self._report("end_loop", number)]
            case ast.While():
                number = self._number(node, node.test)
                node.test = _call(LANGUAGE, "truth", self.visit(node.test))
                node.body = self._report("iteration", number) + self.block(node.body) + self._report("repeat", number)
                return [*self._report("begin_loop", number), node, *self._report("end_loop", number)]
            case ast.Return():
                number = self._number(node, node)
                node.value = self.visit(node.value or ast.Constant(None))
                if self.reports:
                    node.value = _call(PROGRAM, "returning", node.value)
                return [*self._report("begin", number), node]
        number = self._number(node, node, _assigned(node))
        return [*self._report("begin", number), self.visit(node), *self._report("end")]

    def _counter(self, iterable: ast.expr) -> ast.expr:
        """Only `tl.static_range` counts in Python's integers. Any other loop has a counter that can wrap."""
        if not isinstance(iterable, ast.Call) or not ast.unparse(iterable.func).endswith("range"):
            return self.visit(iterable)
        static = ast.unparse(iterable.func).endswith("static_range")
        counter = _call(LANGUAGE, "static_range" if static else "range", *map(self.visit, iterable.args))
        counter.keywords = [self.visit(keyword) for keyword in iterable.keywords]
        return counter

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _call(LANGUAGE, "unpacked" if isinstance(node.targets[0], ast.Tuple) else "assigned", node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is not None:
            node.value = self.visit(node.value)
            if not ast.unparse(node.annotation).endswith("constexpr"):
                node.value = _call(LANGUAGE, "assigned", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _call(LANGUAGE, "callee", node.func)
        return _call(LANGUAGE, "plain", node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return _call(LANGUAGE, "attribute", node.value, node.attr) if isinstance(node.ctx, ast.Load) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        return _call(LANGUAGE, "plain", node) if isinstance(node.ctx, ast.Load) else node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = _call(LANGUAGE, "truth", node.test)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _call(LANGUAGE, "negated", node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        no_parameters = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(no_parameters, value) for value in node.values]
        return _call(LANGUAGE, "joined", isinstance(node.op, ast.Or), *operands)
