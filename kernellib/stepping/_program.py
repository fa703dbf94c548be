"""Where the running program has got to. Rewritten kernels call the methods from `begin` on."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kernellib.audit.model.cells import short_place
from kernellib.audit.model.records import SourceLine
from kernellib.stepping._rewriting import Rewritten, Statement
from kernellib.stepping.access import Access
from kernellib.stepping.errors import SteppingError
from kernellib.stepping.recording import StepKind

# A `for` loop is measured before it starts. A `while` loop has to be run to be found endless, so its limit is lower.
MAX_FOR_ITERATIONS, MAX_WHILE_ITERATIONS = 100_000, 5_000
# The interpreter takes some minutes over this many.
MAX_STATEMENTS = 3_000_000


@dataclass
class Frame:
    rewritten: Rewritten
    statement: Statement
    # For each open loop, the iteration that is running. It is -1 before the first.
    iterations: list[int] = field(default_factory=list)


class Program:
    """Runs the programs of one launch in turn. It passes on their faults, or with `keeps_accesses`, every access."""

    keeps_values = False
    max_iterations = MAX_FOR_ITERATIONS

    def __init__(self, kernel: str, on_access: Callable[[Access], None], keeps_accesses: bool = False) -> None:
        self.kernel, self.keeps_accesses, self._on_access = kernel, keeps_accesses, on_access
        self.n_statements = 0
        self.start((0, 0, 0))

    def start(self, index: tuple[int, int, int]) -> None:
        self.index = index
        self.frames: list[Frame] = []
        self._seen: Counter[tuple[SourceLine, str, str]] = Counter()

    def where(self) -> SourceLine:
        frame = self.frames[-1]
        return SourceLine(frame.rewritten.function.file, frame.statement.line)

    def error(self, problem: str) -> SteppingError:
        if not self.frames:
            return SteppingError(f"{self.kernel} cannot be launched: {problem}")
        function, statement = self.frames[-1].rewritten.function, self.frames[-1].statement
        place = f"Program {self.index} of {self.kernel} stopped at {short_place(function.file, statement.line)}"
        return SteppingError(f"{place}: {problem}\n    {function.text(statement.line, statement.last_line)}")

    def accessed(self, **lanes: Any) -> None:
        source, frame = self.where(), self.frames[-1]
        key = (source, lanes["tensor"].name, lanes["operation"])
        text = frame.rewritten.function.text(source.line, frame.statement.last_line)
        access = Access(self.kernel, self.index, source=source, text=text, iteration=self._seen[key], **lanes)
        self._seen[key] += 1
        if self.keeps_accesses or access.is_fault:
            self._on_access(access)

    def expect_iterations(self, count: int) -> None:
        if count > self.max_iterations:
            limit = f"the limit is {self.max_iterations:,}"
            raise self.error(f"this loop has {count:,} iterations, and {limit}. Use a smaller size or a larger tile.")

    def enter(self, rewritten: Rewritten, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.frames.append(Frame(rewritten, rewritten.statements[0]))

    def leave(self) -> None:
        self.frames.pop()

    def step(self, kind: StepKind, outcome: Any = None) -> None:
        """A statement has run. Only the recorder has a use for that."""

    def begin(self, number: int) -> None:
        frame = self.frames[-1]
        frame.statement = frame.rewritten.statements[number]
        self.n_statements += 1
        if self.n_statements > MAX_STATEMENTS:
            raise self.error(
                f"the launch has run {MAX_STATEMENTS:,} statements, which is the limit. Use smaller sizes."
            )

    def end(self) -> None:
        self.step("statement")

    def branch(self, taken: bool) -> None:
        self.step("branch", taken)

    def returning(self, result: Any) -> Any:
        self.step("return", result)
        return result

    def begin_loop(self, number: int) -> None:
        self.begin(number)
        self.frames[-1].iterations.append(-1)

    def iteration(self, number: int) -> None:
        self.begin(number)
        self.frames[-1].iterations[-1] += 1
        self.step("iteration")

    def repeat(self, number: int) -> None:
        """A `while` loop is about to test its condition again."""
        self.begin(number)
        if self.frames[-1].iterations[-1] >= MAX_WHILE_ITERATIONS:
            raise self.error(
                f"this loop has not ended after {MAX_WHILE_ITERATIONS:,} iterations. "
                "Programs run one after another here, so one that waits for a later program waits for ever."
            )

    def end_loop(self, number: int) -> None:
        self.begin(number)
        self.step("loop-end", self.frames[-1].iterations.pop() + 1)
