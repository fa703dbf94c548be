"""The steps of one program, as plain data."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from kernellib.audit.model.findings import Operation
from kernellib.stepping.access import Access, Tensor, Wrap
from kernellib.stepping.errors import SteppingError

StepKind = Literal["call", "statement", "branch", "iteration", "loop-end", "return"]
# A helper's result appears among its variables under this name, which no variable can have.
RETURNED = "return"


@dataclass(frozen=True)
class Function:
    """The source of a kernel or a helper, from its `def` on."""

    name: str
    file: str
    first_line: int
    lines: tuple[str, ...]

    def text(self, line: int, last_line: int | None = None) -> str:
        lines = self.lines[line - self.first_line : (last_line or line) - self.first_line + 1]
        return " ".join(each.strip() for each in lines)


@dataclass(frozen=True, eq=False)
class Value:
    """What a variable holds. bf16 and FP8 are widened to float32, and a pointer is its offset into `tensor`."""

    # An array in the tile's shape, or a plain Python value for a constexpr or a tuple of scalars.
    data: Any
    # Triton's name for the type, such as "int32" or "*bf16", or else "constexpr", "tuple" or "object".
    dtype: str
    tensor: Tensor | None = None
    # What exact arithmetic gives, if this value wrapped and that wrap went on to reach an address or a mask.
    intended: np.ndarray | None = None
    wraps: tuple[Wrap, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """The program just after one statement has run. The steps of a helper come before the statement that called it."""

    kind: StepKind
    function: Function
    line: int
    last_line: int
    # The functions that wait for this one, outermost first, each with the line of its call.
    callers: tuple[tuple[Function, int], ...]
    # The iteration of each loop around the step, counted from 0, outermost first. The callers' loops are included.
    iterations: tuple[int, ...]
    variables: dict[str, Value]
    # The variables that this step assigned.
    changed: tuple[str, ...]
    accesses: tuple[Access, ...]
    # A branch's condition, or the number of iterations of a loop that has ended.
    outcome: int | None = None

    @property
    def text(self) -> str:
        return self.function.text(self.line, self.last_line)

    @property
    def depth(self) -> int:
        """The number of helpers and loops that the step is inside."""
        return len(self.callers) + len(self.iterations)

    def __repr__(self) -> str:
        return f"<line {self.line} of {self.function.name}: {self.text}>"


@dataclass(frozen=True, eq=False, repr=False)
class Recording:
    kernel: str
    grid: tuple[int, int, int]
    program: tuple[int, int, int]
    tensors: dict[str, Tensor]
    steps: tuple[Step, ...]
    # The faults of the launches before this one. Their lanes were not executed, so later values may be affected.
    earlier_faults: tuple[Access, ...] = ()

    @property
    def accesses(self) -> list[Access]:
        return [access for step in self.steps for access in step.accesses]

    @property
    def faults(self) -> list[Access]:
        return [access for access in self.accesses if access.is_fault]

    def find(self, at: str, iteration: int = 0) -> int:
        """The place in `steps` of a statement that contains the text `at`, the `iteration`-th time that it ran."""
        return _pick(self._places(at), iteration, f"The line with {at!r} ran")

    def values(self, name: str, at: str | None = None) -> list[Any]:
        """Each value that was assigned to `name`, or with `at`, its value after each run of that line."""
        if at is None:
            steps = [step for step in self.steps if name in step.changed]
            # A helper's variable of the same name is another variable.
            outermost = min(steps, key=lambda step: len(step.callers), default=None)
            steps = [step for step in steps if outermost and step.function == outermost.function]
            known = {each for step in self.steps for each in step.changed}
        else:
            steps = [self.steps[place] for place in self._places(at)]
            known = {each for step in steps for each in step.variables}
        if name not in known:
            where = "in this program" if at is None else f"at {at!r}"
            raise SteppingError(f"There is no variable {name!r} {where}. There are: {', '.join(sorted(known))}.")
        return [step.variables[name].data for step in steps if name in step.variables]

    def value(self, name: str, at: str | None = None, iteration: int | None = None) -> Any:
        """The value of `name` after the line that contains `at` first ran, or without `at`, its last value."""
        default = -1 if at is None else 0
        return _pick(self.values(name, at), default if iteration is None else iteration, f"{name} got a value")

    def access(self, tensor: str, operation: Operation | None = None, iteration: int = 0) -> Access:
        """The `iteration`-th access to a tensor, which is named by its parameter. "_ptr" may be left out."""
        found = [
            access
            for access in self.accesses
            if access.tensor.name in (tensor, f"{tensor}_ptr") and operation in (None, access.operation)
        ]
        if not found:
            known = ", ".join(dict.fromkeys(f"{each.operation} of {each.tensor.name}" for each in self.accesses))
            raise SteppingError(
                f"This program has no {operation or 'access'} of {tensor!r}. It has: {known or 'none'}."
            )
        return _pick(found, iteration, f"{tensor} was accessed")

    def _places(self, at: str) -> list[int]:
        wanted = " ".join(at.split())
        texts = {(step.function, step.line): step for step in self.steps}
        code = {key: " ".join(step.text.split()) for key, step in texts.items()}
        matches = [key for key, text in code.items() if wanted in text]
        if not matches:
            raise SteppingError(f"No line that program {self.program} of {self.kernel} ran contains {at!r}.")
        # "k = " means the line that starts so, even if "mask = " comes before it.
        chosen = next((key for key in matches if code[key].startswith(wanted)), matches[0])
        return [place for place, step in enumerate(self.steps) if (step.function, step.line) == chosen]

    def __repr__(self) -> str:
        counts = f"{len(self.steps):,} steps, {len(self.accesses):,} accesses, {len(self.faults):,} faults"
        return f"<program {self.program} of {self.kernel}, grid {self.grid}: {counts}>"


def _pick(found: list[Any], iteration: int, happened: str) -> Any:
    if not -len(found) <= iteration < len(found):
        times = "once" if len(found) == 1 else f"{len(found):,} times"
        raise SteppingError(f"{happened} {times}, so there is no iteration {iteration}. They count from 0.")
    return found[iteration]
