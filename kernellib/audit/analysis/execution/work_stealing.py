"""Blackwell's cluster launch control: a running cluster cancels one that has not started, and does its work."""

from kernellib.audit.analysis.execution.memory_instructions import items
from kernellib.audit.analysis.execution.paths import choose
from kernellib.audit.analysis.execution.results import PureFunction, Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic.expression import unknown
from kernellib.audit.ptx.syntax import Instruction


def query(state: State, instruction: Instruction) -> bool:
    """The cancelled cluster may be any of the grid. If none was cancelled, its coordinates may be anything at all."""
    if "query_cancel" not in instruction.modifiers:
        return False
    response = (state.value(instruction.operands[1], instruction).expr,)
    succeeded, results = state.function_of(PureFunction("cancelled"), response, 1), items(instruction.operands[0])
    if "is_canceled" in instruction.modifiers:
        state.assign(instruction, results[0], Value(succeeded, instruction))
        return True
    axes = next((it[-1] for it in instruction.modifiers if it.startswith("get_first_ctaid::")), "xyz")
    registers = state.constants.special_registers
    for axis, result in zip(axes, results, strict=False):
        cluster = unknown((instruction, axis), response, 0, registers[f"%nclusterid.{axis}"].high - 1)
        first_block = Value(cluster * registers[f"%cluster_nctaid.{axis}"].constant, instruction)
        state.assign(
            instruction, result, choose(succeeded, first_block, Value(state.data((instruction, axis, "none"), 32)))
        )
    return True
