"""Reduces an error in a kernel to one line of source and one sentence, on either side of the auditor's process."""

import ast
import linecache
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
import triton
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompilationError

from kernellib.audit.model import cells
from kernellib.workbench._definitions import EditError

_MACHINERY = (
    *(f"{package.__path__[0]}/" for package in (np, torch, triton)),
    *(f"{Path(__file__).parents[1] / folder}/" for folder in ("audit", "ops/_launch", "stepping", "workbench")),
    "<frozen ",
    "<string>",
)
_REPORTED = re.compile(r"\.(KernelError|EditError): (?:(.*?):(\d+): )?(.*)")
_LONGEST_MESSAGE = 400
_NOT_COMPILED = "It does not compile."


@dataclass(frozen=True)
class Problem:
    """A compile error or a Python error. `line` is 0 if no line of the user's is to blame."""

    message: str
    file: str = ""
    line: int = 0

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def place(self) -> str:
        return place_of(self.file, self.line) if self.line else ""

    def __str__(self) -> str:
        return f"{self.place}: {self.message}\n    {self.source}" if self.line else self.message


class KernelError(Exception):
    """The kernel does not compile, or the case raises."""


@dataclass(frozen=True)
class BrieflyFailing:
    """A case for the auditor's process, from which an error comes back only as text."""

    __wrapped__: Callable[..., Any]

    def __call__(self, **sizes: Any) -> Any:
        # Otherwise Triton drops the frames that know the file and the line.
        triton.knobs.compilation.front_end_debugging = True
        try:
            return self.__wrapped__(**sizes)
        except EditError:
            raise
        except Exception as error:
            problem = problem_in(error)
            if isinstance(error, AssertionError | ArithmeticError) and not problem.message.startswith(_NOT_COMPILED):
                raise  # The auditor must see these, which its own made-up values may have caused.
            raise KernelError(f"{problem.file}:{problem.line}: {problem.message}") from None

    @property
    def __name__(self) -> str:
        return name_of(self.__wrapped__)


def place_of(file: str, line: int) -> str:
    """A line of a notebook is named by its cell, as in the auditor's reports."""
    cell = cells.restore_cells().get(file)
    return cells.short_place(cell.file, line + cell.n_dropped) if cell else cells.short_place(file, line)


def name_of(case: Callable[..., Any]) -> str:
    return getattr(getattr(case, "func", case), "__name__", "the case")


def reported_problem(text: str) -> Problem:
    """The problem in a traceback from the auditor's process. An unused edit is raised here as it was there."""
    if not (match := _REPORTED.search(text)):
        return Problem(text.strip())
    if match[1] == "EditError":
        raise EditError(match[4])
    return Problem(match[4], match[2], int(match[3]))


def problem_in(error: BaseException) -> Problem:
    """The innermost line of the user's, and what the innermost error says."""
    chain = list(_causes(error))
    frames = [each for link in chain for each in traceback.walk_tb(link.__traceback__)]
    places = [("", 0), *(place for each in frames if not is_machinery((place := _place(*each))[0]))]
    cause = chain[-1]
    message = cause.error_message if isinstance(cause, CompilationError) else f"{type(cause).__name__}: {cause}"
    message = " ".join((message or type(cause).__name__).split()).removesuffix(":")[:_LONGEST_MESSAGE]
    compiling = any("/triton/compiler/" in frame.f_code.co_filename for frame, _ in frames)
    return Problem(f"{_NOT_COMPILED} {message}" if compiling else message, *places[-1])


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _place(frame: FrameType, line: int) -> tuple[str, int]:
    """A frame of Triton's code generator stands for the line that it is compiling."""
    generator, node = frame.f_locals.get("self"), frame.f_locals.get("node")
    if isinstance(generator, CodeGenerator) and isinstance(node, ast.stmt | ast.expr):
        return generator.file_name, generator.begin_line + node.lineno
    return frame.f_code.co_filename, line


def is_machinery(file: str) -> bool:
    """Whether code in this file only passes the user's calls along."""
    in_standard_library = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return in_standard_library or file.startswith(_MACHINERY) or "/cutlass/" in file
