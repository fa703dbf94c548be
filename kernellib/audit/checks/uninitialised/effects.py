"""Tells later launches which bytes this one has written."""

from dataclasses import replace

from kernellib.audit.analysis.coverage.conditions import common_unit, writes_to
from kernellib.audit.analysis.coverage.formulas import Store, formula_of
from kernellib.audit.analysis.footprints import TooComplexError
from kernellib.audit.analysis.symbolic.expression import ZERO, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, negate
from kernellib.audit.checks.subject import View
from kernellib.audit.checks.uninitialised import notes
from kernellib.audit.checks.uninitialised.memory import Memory, memories
from kernellib.audit.model import regions
from kernellib.audit.model.findings import Write
from kernellib.audit.model.regions import StridedBox
from kernellib.audit.model.written import Written

_MOST_BOXES_TO_PROVE = 8


def with_written_bytes(view: View, writes: tuple[Write, ...]) -> tuple[Write, ...]:
    by_address = {write.storage_address: write for write in writes}
    changed = {it.name for it in view.launch.tensors if it.storage.address in by_address}
    for memory in memories(view, shared=False):
        address = memory.accesses[0].tensor.storage.address
        try:
            if memory.is_input:
                by_address.setdefault(address, Write(address, only_reads=True))
            elif address in by_address and not by_address[address].complete:
                written = replace(_written(memory, changed), notes=notes.left_in(memory))
                by_address[address] = replace(by_address[address], written=written)
        except (TimeoutError, TooComplexError):
            write = by_address.get(address, Write(address))
            by_address[address] = replace(write, written=Written.within(regions.span(0, memory.nbytes)))
    return tuple(by_address.values())


def _written(memory: Memory, changed: set[str]) -> Written:
    """A formula is of no use if the launch changes the integers that it depends on."""
    surely = regions.at_most([box for store in memory.stores for box in memory.touched_by(store).surely])
    if surely == regions.span(0, memory.nbytes):
        return Written.exactly(surely)
    possibly = regions.at_least([box for store in memory.stores for box in memory.touched_by(store).possibly])
    doubtful = regions.left_over(possibly, surely)[:_MOST_BOXES_TO_PROVE]
    surely = regions.at_most([*surely, *(box for box in doubtful if _is_always_written(memory, box))])
    formulas = []
    perhaps: list[StridedBox] = []
    for store in memory.stores:
        if not (beyond := regions.left_over(memory.touched_by(store).possibly, surely)):
            continue
        formula = formula_of(Store(store.offset, store.nbytes, store.live))
        if formula is not None and changed.isdisjoint(it.tensor for it in formula.sources):
            formulas.append(formula)
        else:
            perhaps += beyond
    return Written(surely, possibly, tuple(formulas), regions.at_least(perhaps))


def _is_always_written(memory: Memory, box: StridedBox) -> bool:
    """Stores that each depend on data may together write everything, as when both sides of a branch do."""
    unit = common_unit(memory.stores, (box,))
    axes = [(stride, size) for stride, size in ((unit, box.length // unit), *box.axes) if size > 1]
    address = sum((symbol("place", 0, size - 1).expr * stride for stride, size in axes), ZERO) + box.start
    return memory.view.solver.refutes(all_of(negate(writes_to(it, address, {}, {})) for it in memory.stores))
