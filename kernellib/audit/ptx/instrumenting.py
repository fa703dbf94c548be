"""Adds instructions to a kernel that count its barriers and mark its accesses, for the checks that compare threads.

The counts are kept in registers of their own, so the execution finds their closed forms as it does those of any other
loop variable. Two accesses lie between the same two barriers exactly when their counts are equal.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from kernellib.audit.ptx import isa, synchronisation
from kernellib.audit.ptx.polling import blocking_waits
from kernellib.audit.ptx.slicing import is_hint
from kernellib.audit.ptx.syntax import Function, Immediate, Instruction, Operand, Register

BLOCK_BARRIERS = Register("block barriers", 64)
WARP_BARRIERS = Register("warp barriers", 64)
COMMITS = Register("committed groups", 64)
# Who knows that a thread's asynchronous copies have arrived: the thread itself, its warp, or its whole block.
SCOPES = ("thread", "warp", "block")


@dataclass(frozen=True, eq=False)
class Marker(Instruction):
    """Stands just before `marked`. Its operands are the counts, and those operands of `marked` that it needs."""

    marked: Instruction
    counts: tuple[Register, ...]


def arrived(scope: str, n_pending: int) -> Register:
    """The groups of copies that the scope knows to have arrived, from the waits that leave `n_pending` in flight."""
    return Register(f"{scope} knows of all but {n_pending}", 64)


def is_a_count(register: str) -> bool:
    """No register of PTX has a space in its name."""
    return " " in register


@lru_cache(maxsize=256)
def instrumented(kernel: Function, n_threads: int, *, shared: bool, every_instruction: bool) -> Function:
    """Marks the barriers and the accesses to global memory, and on request those to shared memory or all the rest."""
    depths = sorted({n for it in kernel.instructions if (n := synchronisation.groups_left_pending(it)) is not None})
    depths = depths if shared else []
    counts = (BLOCK_BARRIERS, WARP_BARRIERS, COMMITS, *(arrived(scope, n) for scope in SCOPES for n in depths))
    instructions = [Instruction("mov", ("s64",), (count, Immediate(0)), None, None, 0) for count in counts]
    starts, blocking = [], blocking_waits(kernel)
    of_the_block = synchronisation.block_barriers(kernel.instructions, n_threads)
    for instruction in kernel.instructions:
        starts.append(len(instructions))
        if _has_a_moment(instruction, shared):
            instructions.append(_marker(instruction, counts, blocks=instruction in blocking))
        elif every_instruction and not isa.unsupported(instruction):
            instructions.append(_marker(instruction, ()))
        instructions += [instruction, *_counting(instruction, instruction in of_the_block, depths)]
        if instruction in blocking:
            # The thread goes on only once the wait has succeeded, so the loop around it has no second iteration.
            succeeded = (instruction.operands[0], Immediate(1))
            instructions.append(replace(instruction, opcode="mov", modifiers=("pred",), operands=succeeded))
    starts.append(len(instructions))
    labels = {name: starts[at] for name, at in kernel.labels.items()}
    return replace(kernel, instructions=tuple(instructions), labels=labels)


def _has_a_moment(instruction: Instruction, shared: bool) -> bool:
    if isa.unsupported(instruction):
        return False
    if shared and (synchronisation.uses_shared_memory(instruction) or _orders_shared_memory(instruction)):
        return True
    is_global = "global" in instruction.spaces or "const" in instruction.spaces or not instruction.spaces
    is_access = bool(instruction.addresses) and is_global and not is_hint(instruction)
    return is_access or instruction.opcode in ("bar", "barrier")


def _orders_shared_memory(instruction: Instruction) -> bool:
    names_an_mbarrier = bool(instruction.addresses) and "mbarrier" in instruction.mnemonic
    return names_an_mbarrier or synchronisation.ends_a_group(instruction)


def _marker(instruction: Instruction, counts: tuple[Register, ...], *, blocks: bool = False) -> Marker:
    needed: tuple[Operand, ...] = instruction.addresses if counts else ()
    if synchronisation.ends_a_group(instruction) or instruction.opcode in ("bar", "barrier"):
        needed += synchronisation.barrier_operands(instruction)
    elif instruction.opcode == "mbarrier" and counts:
        needed += _after_the_addresses(instruction)
        needed += (Immediate(int(blocks)),) * synchronisation.waits_on_an_mbarrier(instruction)
    elif instruction.opcode == "cp":
        needed += instruction.operands[2:3] if "tensor" not in instruction.modifiers else ()
        needed += _after_the_addresses(instruction)[:1] * any("multicast" in it for it in instruction.modifiers)
    elif instruction.opcode == "selp":
        needed += instruction.operands[3:]
    elif instruction.opcode == "shfl":
        needed += instruction.operands[2:4]
    elif instruction.opcode == "wgmma":
        needed += tuple(it for it in instruction.operands[1:3] if isinstance(it, Register))
    # The first operand of an instruction is its result, and a marker has none.
    operands = (Immediate(0), *counts, *needed)
    return Marker(
        "mark", (), operands, instruction.guard, instruction.location, instruction.ptx_line, instruction, counts
    )


def _after_the_addresses(instruction: Instruction) -> tuple[Operand, ...]:
    return instruction.operands[instruction.operands.index(instruction.addresses[-1]) + 1 :]


def _counting(instruction: Instruction, waits_for_the_block: bool, depths: list[int]) -> Iterator[Instruction]:
    def assignment(target: Register, source: Register, step: int = 0) -> Instruction:
        return replace(instruction, opcode="add", modifiers=("s64",), operands=(target, source, Immediate(step)))

    if waits_for_the_block:
        yield assignment(BLOCK_BARRIERS, BLOCK_BARRIERS, 1)
        yield from (assignment(arrived("block", n), arrived("thread", n)) for n in depths)
    elif synchronisation.waits_for_the_warp(instruction):
        yield assignment(WARP_BARRIERS, WARP_BARRIERS, 1)
        yield from (assignment(arrived("warp", n), arrived("thread", n)) for n in depths)
    elif depths and instruction.mnemonic in ("cp.async.commit_group", "cp.async.wait_all"):
        yield assignment(COMMITS, COMMITS, 1)
    if (n_pending := synchronisation.groups_left_pending(instruction)) in depths:
        assert n_pending is not None
        yield assignment(arrived("thread", n_pending), COMMITS, -n_pending)
