"""Follows every thread of a witness's program to the access or the barrier at fault.

Nothing is made up: a thread that depends on data which the witness does not give is left out.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernellib.audit.analysis.execution.results import Execution, MemoryAccess, Pass
from kernellib.audit.analysis.explain import lanes
from kernellib.audit.analysis.explain.explainer import describe_doubts, location_of
from kernellib.audit.analysis.explain.lanes import ThreadValues
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.symbolic.expression import Atom, Expr, constant, expression_pool
from kernellib.audit.analysis.symbolic.rewrite import Arguments, Rewrite, machine, rebuild
from kernellib.audit.model.findings import Access, LoadedValue, Operation, Witness
from kernellib.audit.model.records import Launch, SourceLine
from kernellib.audit.model.traces import BarrierTrace, Vector, WitnessTrace
from kernellib.audit.ptx.synchronisation import waits_for_the_block

_UNROLLING_SECONDS = 20.0


class UntraceableError(ValueError):
    """Its message says why, as the end of a sentence."""


@dataclass(frozen=True)
class Wanted:
    """An access, and a byte that the witness's thread touches with it, counted from the start of the view."""

    operation: Operation
    tensor: str
    source: SourceLine
    offset_bytes: int | None


def follow_access(
    launch: Launch, wanted: Wanted, witness: Witness, also_loaded: Iterable[LoadedValue] = ()
) -> WitnessTrace:
    """A compiler may copy a line many times. The copy that is traced is one in which the witness touches its byte."""
    program = _Program(launch, witness, also_loaded)
    with expression_pool():
        for execution in _executions(launch, instrumented=not lanes.is_argument(launch, wanted.tensor)):
            for access, members in _copies(launch, execution, wanted):
                if not program.is_at(members[0].passes):
                    continue
                threads = [_thread_values(program, execution, member) for member in members]
                if any(_touches(each.get(program.thread), wanted.offset_bytes) for each in threads):
                    return _trace(program, execution, access, list(zip(members, threads, strict=True)))
        raise UntraceableError(program.why_not())


def follow_barrier(launch: Launch, source: SourceLine, witness: Witness) -> BarrierTrace:
    program = _Program(launch, witness, ())
    with expression_pool():
        for execution in _executions(launch, instrumented=True):
            for step in execution.steps:
                if not waits_for_the_block(step.instruction, program.n_threads) or not program.is_at(step.passes):
                    continue
                if location_of(step.instruction, launch).source != source:
                    continue
                known = program.evaluate(execution, step.passes, [machine(step.path)])
                arrives = tuple(bool(known[it][0]) if it in known else None for it in range(program.n_threads))
                if arrives[program.thread] and not all(arrives):
                    return BarrierTrace(source, witness.program, program.iterations, arrives)
        raise UntraceableError(program.why_not())


class _Program:
    """The witness's program in the witness's iteration, with the values that it loaded."""

    def __init__(self, launch: Launch, witness: Witness, also_loaded: Iterable[LoadedValue]) -> None:
        self.launch, self.witness, self.n_threads = launch, witness, math.prod(launch.block)
        (x, y, z), (width, height, _) = witness.thread, launch.block
        self.thread = x + width * (y + height * z)
        self.iterations = tuple(it.index for it in witness.iterations)
        self._storages = {tensor.name: tensor.storage.address for tensor in launch.tensors}
        firsts = {it.name: (it.address - it.storage.address) // it.itemsize for it in launch.tensors}
        self._loaded = {
            (self._storages[it.tensor], firsts[it.tensor] + it.element): it.value
            for it in (*also_loaded, *witness.loaded)
            if it.tensor in firsts
        }
        self._doubts: list[Atom] = []

    def is_at(self, passes: Sequence[Pass]) -> bool:
        if [it.loop for it in passes] != [it.loop for it in self.witness.iterations]:
            return False
        return all(it.index.low <= index <= it.index.high for it, index in zip(passes, self.iterations, strict=True))

    def evaluate(self, execution: Execution, passes: Sequence[Pass], exprs: list[Expr]) -> dict[int, Sequence[int]]:
        """The values of the expressions, in each thread for which they are all known."""
        symbols = zip(
            (*execution.programs, *(it.index for it in passes)), (*self.witness.program, *self.iterations), strict=True
        )
        values = {symbol.atom: value for symbol, value in symbols if symbol.atom}
        exprs = list(map(self._rewrite(values, None), exprs))
        if not variables_in(exprs):
            return dict(enumerate(zip(*(it.thread_values(self.n_threads) for it in exprs), strict=True)))
        known: dict[int, Sequence[int]] = {}
        for thread in range(self.n_threads):
            own = list(map(self._rewrite(values, thread), exprs))
            if all(it.is_constant for it in own):
                known[thread] = [it.constant for it in own]
            elif thread == self.thread:
                self._doubts = variables_in(own)
        return known

    def why_not(self) -> str:
        if self._doubts:
            return describe_doubts(self._doubts, self.launch)
        return "the witness does not give every value that leads its thread there"

    def _rewrite(self, values: dict[Atom, int], thread: int | None) -> Rewrite:
        def resolve(atom: Atom, args: Arguments) -> Expr:
            if atom in values:
                return constant(values[atom])
            if atom.op == "table" and thread is not None:
                return constant(atom.data[thread])
            if atom.op == "load" and args[0].is_constant:
                value = self._loaded.get((self._storages.get(atom.data.name, -1), args[0].constant))
                if value is not None:
                    return constant((value - atom.data.offset) // atom.data.step)
            return rebuild(atom, args)

        return Rewrite(resolve, lambda _: True)


def _executions(launch: Launch, *, instrumented: bool) -> Iterator[Execution]:
    """Loops whose variables have no closed form are stepped through in a second execution."""
    yield (execution := lanes.execute_for_tracing(launch, instrumented=instrumented))
    if loops := execution.approximated:
        deadline = time.monotonic() + _UNROLLING_SECONDS
        try:
            yield lanes.execute_for_tracing(launch, instrumented=instrumented, unrolled=loops, deadline=deadline)
        except TimeoutError:
            raise UntraceableError("stepping through its loops takes too long") from None


def _copies(launch: Launch, execution: Execution, wanted: Wanted) -> Iterator[tuple[Access, list[MemoryAccess]]]:
    for access, group in lanes.grouped(launch, execution).items():
        if (access.operation, access.tensor, access.source) == (wanted.operation, wanted.tensor, wanted.source):
            by_passes: dict[tuple[Pass, ...], list[MemoryAccess]] = defaultdict(list)
            for member in group:
                by_passes[member.passes].append(member)
            yield from ((access, members) for members in by_passes.values())


def _thread_values(program: _Program, execution: Execution, access: MemoryAccess) -> dict[int, ThreadValues]:
    known = program.evaluate(execution, access.passes, lanes.expressions_of(access))
    # The witness's thread comes first, so that it is the one that stands for a tiled copy.
    return {it: ThreadValues.of(known[it]) for it in sorted(known, key=lambda thread: thread != program.thread)}


def _touches(values: ThreadValues | None, offset_bytes: int | None) -> bool:
    if values is None or not values.runs:
        return False
    return offset_bytes is None or any(0 <= offset_bytes - values.offset - it < values.nbytes for it in values.pieces())


def _trace(
    program: _Program, execution: Execution, access: Access, members: list[tuple[MemoryAccess, dict[int, ThreadValues]]]
) -> WitnessTrace:
    first = members[0][0]
    tensor, is_shared = lanes.in_elements(first.tensor, execution), first in execution.shared_accesses
    vectors = tuple(
        Vector(thread, it.offset + piece, it.nbytes, member.alignment, (tensor.address + it.offset) % member.alignment)
        for member, threads in members
        for thread, it in lanes.without_repeated_boxes(threads).items()
        if it.runs and it.nbytes
        for piece in it.pieces()
    )
    return WitnessTrace(
        lanes.lane_trace(access, tensor, program.witness.program, program.iterations, members),
        vectors,
        program.thread,
        program.launch.block,
        is_shared,
        is_copy=is_shared and first.instruction.opcode == "cp",
        n_left_out=program.n_threads - min(len(threads) for _, threads in members),
    )
