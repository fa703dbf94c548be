"""The ways in which a test only compares values, so that a made-up one need not end its audit."""

import ast
import inspect
import textwrap
import traceback
import unittest
from collections.abc import Iterator
from typing import Any

import pytest

_UNITTEST_NAMES = "True False Equal NotEqual AlmostEqual NotAlmostEqual Less LessEqual Greater GreaterEqual ListEqual"


def comparisons(item: pytest.Item) -> Iterator[tuple[Any, str]]:
    """The owner and the name of each function that compares. The stand-ins have torch's own."""
    import numpy.testing
    import triton.testing

    for module in (numpy.testing, triton.testing, getattr(item, "module", None)):
        for name, value in list(vars(module).items()) if module else ():
            if name.lstrip("_").startswith("assert") and inspect.isfunction(value):
                yield module, name
    yield from ((unittest.TestCase, f"assert{name}") for name in _UNITTEST_NAMES.split())


def is_from_the_last_line(item: pytest.Item, error: AssertionError) -> bool:
    """Whether the test's closing `assert` raised this, with nothing left to launch."""
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if not isinstance(item, pytest.Function) or frame.f_code is not getattr(item.function, "__code__", None):
        return False
    try:
        source, first = inspect.getsourcelines(frame.f_code)
        last = ast.parse(textwrap.dedent("".join(source))).body[0].body[-1]  # type: ignore[attr-defined]
    except (OSError, SyntaxError):
        return False
    return isinstance(last, ast.Assert) and line >= first + last.lineno - 1 and not any(map(_may_skip, ast.walk(last)))


def _may_skip(node: ast.AST) -> bool:
    """Whether a made-up value may have left a call out, as in `a and f()` or `a < b < f()`."""
    is_chain = isinstance(node, ast.Compare) and len(node.ops) > 1
    return is_chain or isinstance(node, ast.BoolOp | ast.IfExp | ast.comprehension)
