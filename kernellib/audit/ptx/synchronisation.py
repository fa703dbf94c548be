"""Which instructions use shared memory, and which make threads wait for one another."""

from collections.abc import Sequence

from kernellib.audit.ptx.syntax import Immediate, Instruction, Operand

_ALL_LANES = (-1, (1 << 32) - 1)
# These take a matrix from shared memory through a descriptor, which is no address operand.
_BY_DESCRIPTOR = ("wgmma.mma_async", "tcgen05.mma", "tcgen05.cp")
# With one of these, a load or a store is an atomic one. `volatile` is none: it often stands where a barrier should.
_ATOMIC_ORDERS = frozenset({"relaxed", "acquire", "release"})


def uses_shared_memory(instruction: Instruction) -> bool:
    """An access that names no state space is generic, and its address tells."""
    named = bool(instruction.addresses) and "shared" in instruction.spaces
    return (named and instruction.opcode != "fence") or instruction.mnemonic.startswith(_BY_DESCRIPTOR)


def is_atomic(instruction: Instruction) -> bool:
    if instruction.opcode in ("atom", "red", "mbarrier") or "reduce" in instruction.modifiers:
        return True
    return instruction.opcode in ("ld", "st") and not _ATOMIC_ORDERS.isdisjoint(instruction.modifiers)


def waits_for_the_block(instruction: Instruction, n_threads: int) -> bool:
    if instruction.opcode not in ("bar", "barrier") or {"sync", "red"}.isdisjoint(instruction.modifiers):
        return False
    if not {"warp", "cluster"}.isdisjoint(instruction.modifiers):
        return False
    return barrier_operands(instruction)[1:] in ((), (Immediate(n_threads),))


def only_arrives(instruction: Instruction) -> bool:
    is_named = instruction.opcode in ("bar", "barrier") and "cluster" not in instruction.modifiers
    return is_named and "arrive" in instruction.modifiers


def block_barriers(instructions: Sequence[Instruction], n_threads: int) -> frozenset[Instruction]:
    """Those that every thread passes. At one whose number `bar.arrive` may name, some threads only arrive."""
    named = {number for it in instructions if only_arrives(it) for number in it.operands[:1]}
    is_computed = not all(isinstance(it, Immediate) for it in named)

    def may_be_shared(operands: tuple[Operand, ...]) -> bool:
        if not named or not operands:
            return False
        return operands[0] in named or not isinstance(operands[0], Immediate) or (is_computed and len(operands) > 1)

    waiting = (it for it in instructions if waits_for_the_block(it, n_threads))
    return frozenset(it for it in waiting if not may_be_shared(barrier_operands(it)))


def waits_for_the_warp(instruction: Instruction) -> bool:
    return instruction.mnemonic == "bar.warp.sync" and instruction.operands in [(Immediate(it),) for it in _ALL_LANES]


def waits_on_an_mbarrier(instruction: Instruction) -> bool:
    return instruction.opcode == "mbarrier" and not {"try_wait", "test_wait"}.isdisjoint(instruction.modifiers)


def ends_a_group(instruction: Instruction) -> bool:
    """Whether it commits or waits for asynchronous copies or products."""
    return not {"commit_group", "wait_group", "wait_all"}.isdisjoint(instruction.modifiers)


def barrier_operands(instruction: Instruction) -> tuple[Operand, ...]:
    """A reduction has its result before the barrier's number and thread count, and its predicate after them."""
    return instruction.operands[1:-1] if "red" in instruction.modifiers else instruction.operands


def groups_left_pending(instruction: Instruction) -> int | None:
    """How many groups of `cp.async` may still be in flight after this wait, or None if it is no such wait."""
    match instruction.mnemonic, instruction.operands:
        case "cp.async.wait_all", _:
            return 0
        case "cp.async.wait_group", (Immediate(value=n_pending),):
            return n_pending
    return None


def orders_in_another_way(instruction: Instruction, n_threads: int) -> bool:
    """Whether it is a barrier that the counts of barriers leave out, such as one for a part of the block."""
    if instruction.opcode in ("bar", "barrier"):
        return not (waits_for_the_block(instruction, n_threads) or waits_for_the_warp(instruction))
    return instruction.opcode == "mbarrier" or "mbarrier" in instruction.modifiers
