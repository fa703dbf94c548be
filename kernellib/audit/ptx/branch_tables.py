"""Turns each branch through a table (`brx.idx`) into comparisons and plain branches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kernellib.audit.ptx.syntax import Function, Immediate, Instruction, Name, Operand, PtxError, Register


def without_branch_tables(function: Function, tables: Mapping[str, Sequence[Operand]]) -> Function:
    if not tables:
        return function
    instructions: list[Instruction] = []
    places = []
    for instruction in function.instructions:
        places.append(len(instructions))
        match instruction:
            case Instruction(opcode="brx", guard=None, operands=(_, Name(name=table))) if table in tables:
                instructions += _as_comparisons(instruction, tables[table])
            case Instruction(opcode="brx", guard=None):
                raise PtxError("brx.idx needs an index and a list of branch targets", instruction.ptx_line)
            case _:
                instructions.append(instruction)
    places.append(len(instructions))
    labels = {name: places[at] for name, at in function.labels.items()}
    return replace(function, instructions=tuple(instructions), labels=labels)


def _as_comparisons(branch: Instruction, labels: Sequence[Operand]) -> Iterator[Instruction]:
    for index, label in enumerate(labels):
        chosen = Register(f"target {index} on line {branch.ptx_line}", 1)
        operands = (chosen, branch.operands[0], Immediate(index))
        yield replace(branch, opcode="setp", modifiers=("eq", "u32"), operands=operands)
        yield replace(branch, opcode="bra", modifiers=(), operands=(label,), guard=chosen)
    yield from branch.not_followed("a branch with an index beyond its table")
