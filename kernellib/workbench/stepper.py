"""One call from a case to the stepper."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernellib import stepping
from kernellib.stepping.running import Case, KernelChoice
from kernellib.viz.explorers.stepper import explore_steps
from kernellib.viz.fragments import Fragment


def step(
    case: Case | stepping.Recording,
    /,
    kernel: KernelChoice = None,
    program: int | Sequence[int] = 0,
    *,
    at: str | None = None,
    iteration: int = 0,
    axes: Sequence[str] | Mapping[str, Sequence[str]] | None = None,
    **sizes: Any,
) -> Fragment:
    """Step through one program of a Triton launch, forward and back. It needs no GPU.

    Args:
        case: A function that makes its tensors and launches its kernels, or what `stepping.record` made of one.
        kernel: The launch, as for `stepping.record`. The default is the first.
        program: The program's index in the grid.
        at: Text from the line at which to open. The default is the first fault, or else the first access of a tile.
        iteration: Which run of that line, counted from 0.
        axes: Names for the dimensions of the tensors, by each tensor's parameter.
        sizes: The case's own arguments.
    """
    if not isinstance(case, stepping.Recording):
        case = stepping.record(case, kernel, program, **sizes)
    elif kernel is not None or program != 0 or sizes:
        raise stepping.SteppingError(
            "A recording has its kernel, program and sizes already. Pass the case to change them."
        )
    return explore_steps(case, at, iteration, axes)
