"""Picks one access of a launch, and asks the analysis for its lanes."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from kernellib.audit.model.errors import UsageError
from kernellib.audit.model.findings import Finding, LaneTrace, Operation
from kernellib.audit.model.records import Launch, SourceLine
from kernellib.audit.model.results import Result
from kernellib.audit.model.traces import BarrierTrace, RaceTrace, WitnessTrace

# The witnesses of these are followed with exactly the values that they loaded.
_FOLLOWED_EXACTLY = ("misaligned", "shared-bounds", "race", "uninitialised")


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
    """Each lane's offset and state, where one program of `launch` touches the argument or shared array `tensor`.

    `operation` and `line` choose between several accesses to it. `program` has an id for each grid axis, and
    `iterations` an index for each loop around the access, outermost first. Missing ones are 0, and negative ones count
    from the end. `loaded` says what every load from an index tensor returns; by default its contents, or else the top
    of its range.
    """
    # numpy and the solver would otherwise load into every process that only wants a report.
    from kernellib.audit.analysis.explain import lanes

    every = lanes.accesses(launch, shared=not lanes.is_argument(launch, tensor))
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


def fault_in(report: Result, finding: Finding | None = None) -> tuple[Launch, Finding]:
    """The finding, by default the first fault that has a witness, and the launch in which it happens."""
    wanted = finding or next((fault for fault in report.faults if fault.witness is not None), None)
    for audited in report._run.launches:
        if wanted is not None and audited.launch is not None and wanted in audited.result.findings:
            return audited.launch, wanted
    raise UsageError("This report has no such fault to trace. audit.trace takes any launch from audit.launches.")


def trace_witness(launch: Launch, finding: Finding) -> LaneTrace:
    """Of a race, this gives the first side."""
    if finding.kind == "barrier":
        raise UsageError("A barrier touches no memory, so it has no lanes. viz.faults.draw_fault draws its threads.")
    if finding.kind in _FOLLOWED_EXACTLY:
        return follow_witness(launch, finding).lanes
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


def follow_witness(launch: Launch, finding: Finding) -> WitnessTrace:
    from kernellib.audit.analysis.explain import witnesses

    if finding.witness is None or finding.tensor is None or finding.access is None or finding.operation is None:
        raise UsageError(f"This {finding.kind} finding has no lanes.")
    place = finding.race or finding.landing
    others = finding.race.second.witness.loaded if finding.race else ()
    wanted = witnesses.Wanted(finding.operation, finding.tensor, finding.access, place.offset_bytes if place else None)
    with _saying_why(finding):
        return witnesses.follow_access(launch, wanted, finding.witness, others)


def trace_race(launch: Launch, finding: Finding) -> RaceTrace:
    from kernellib.audit.analysis.explain import witnesses

    if (race := finding.race) is None:
        raise UsageError(f"This finding is no race; its kind is {finding.kind}.")
    # The two sides may reach one storage through different views.
    addresses = {tensor.name: tensor.address for tensor in launch.tensors}
    offset = race.offset_bytes + addresses.get(race.first.tensor, 0) - addresses.get(race.second.tensor, 0)
    wanted = witnesses.Wanted(race.second.operation, race.second.tensor, race.second.source, offset)
    with _saying_why(finding):
        second = witnesses.follow_access(launch, wanted, race.second.witness, race.first.witness.loaded)
    return RaceTrace(race, follow_witness(launch, finding), second)


def trace_barrier(launch: Launch, finding: Finding) -> BarrierTrace:
    from kernellib.audit.analysis.explain import witnesses

    if finding.kind != "barrier" or finding.witness is None:
        raise UsageError(f"This finding is no barrier; its kind is {finding.kind}.")
    with _saying_why(finding):
        return witnesses.follow_barrier(launch, SourceLine(finding.file, finding.line), finding.witness)


@contextlib.contextmanager
def _saying_why(finding: Finding) -> Iterator[None]:
    from kernellib.audit.analysis.explain.witnesses import UntraceableError

    try:
        yield
    except UntraceableError as error:
        raise UsageError(f"The {finding.kind} fault on line {finding.line} cannot be traced: {error}.") from None
