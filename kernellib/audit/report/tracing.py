"""Picks one access of a launch, and asks the analysis for its lanes."""

from collections.abc import Mapping, Sequence

from kernellib.audit.model.errors import UsageError
from kernellib.audit.model.findings import Finding, LaneTrace, Operation
from kernellib.audit.model.records import Launch


def trace(
    launch: Launch,
    tensor: str,
    *,
    operation: Operation | None = None,
    line: int | None = None,
    program: Sequence[int] = (),
    iterations: Sequence[int] = (),
    loaded: Mapping[str, int] | None = None,
) -> LaneTrace:
    """Each lane's offset and state, where one program of `launch` touches the argument called `tensor`.

    `operation` and `line` choose between several accesses to it. `program` has an id for each grid axis, and
    `iterations` an index for each loop around the access, outermost first. Missing ones are 0, and negative ones count
    from the end. `loaded` says what every load from an index tensor returns; by default its contents, or else the top
    of its range.
    """
    # numpy and the solver would otherwise load into every process that only wants a report.
    from kernellib.audit.analysis.explain import lanes

    every = lanes.accesses(launch)
    chosen = [
        it
        for it in every
        if it.tensor == tensor and operation in (None, it.operation) and line in (None, it.source.line)
    ]
    if not chosen or len({(it.operation, it.source) for it in chosen}) > 1:
        listing = ", ".join(
            dict.fromkeys(f"{it.operation} {it.tensor} on line {it.source.line}" for it in chosen or every)
        )
        problem = "several such accesses; choose by operation or line" if chosen else "no such access"
        raise UsageError(f"{launch.kernel} has {problem}. It has: {listing}.")
    ids = (*program, 0, 0, 0)[:3]
    if len(program) > 3 or any(not -size <= index < size for index, size in zip(ids, launch.grid, strict=True)):
        raise UsageError(f"program {tuple(program)} is outside the grid {launch.grid}.")
    x, y, z = (index % size for index, size in zip(ids, launch.grid, strict=True))
    return lanes.trace(launch, chosen[0], (x, y, z), iterations, loaded)


def trace_witness(launch: Launch, finding: Finding) -> LaneTrace:
    if finding.witness is None or finding.tensor is None or finding.access is None:
        raise UsageError(f"This {finding.kind} finding has no lanes.")
    witness = finding.witness
    # Where a tensor is known only by range, the counterexample picks its value. Known contents need no such choice.
    ranged = {tensor.name for tensor in launch.tensors if tensor.storage.contents is None}
    return trace(
        launch,
        finding.tensor,
        operation=finding.operation,
        line=finding.access.line,
        program=witness.program,
        iterations=[iteration.index for iteration in witness.iterations],
        loaded={value.tensor: value.value for value in witness.loaded if value.tensor in ranged},
    )
