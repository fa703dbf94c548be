"""Keep only the instructions that can affect a global address, a mask or a branch."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial

from kernellib.audit.ptx import isa
from kernellib.audit.ptx.flow import Block, Flow, Loop
from kernellib.audit.ptx.syntax import Instruction, registers_in
from kernellib.audit.ptx.warp_groups import waits_for_all

# Local memory is followed as if it were a part of shared memory that each thread has to itself.
ON_CHIP = (("shared",), ("local",))
_MOVES = frozenset({"mov", "selp", "shfl", "ld", "ldu", "st", "atom", "red", "cp", "ldmatrix", "stmatrix"})
_COLLECTIVE = frozenset(
    {"shfl", "vote", "redux", "match", "bar", "barrier", "mma", "wmma", "wgmma", "movmatrix", "tcgen05"}
)
# They name memory, but neither fault nor change a value that the kernel reads.
_HINTS = frozenset({"prefetch", "prefetchu", "applypriority", "createpolicy", "fence", "mbarrier"})


@dataclass(frozen=True, eq=False)
class Slice:
    instructions: dict[Block, tuple[Instruction, ...]]
    # The registers of the slice that are live when each block starts.
    live: dict[Block, frozenset[str]]
    # The global stores whose values are computed as well as their addresses.
    followed_stores: frozenset[Instruction]
    needed: frozenset[str]
    reads_shared: bool
    # Whether some warps may wait for others in a different branch, so that the code's order is not the order in time.
    has_partial_barriers: bool
    follows_floats: bool
    # The registers that are in the slice only because it follows floats.
    data_registers: frozenset[str]
    # The loads from shared memory that no thread stores beside, between the same two barriers of the whole block.
    undisturbed_loads: frozenset[Instruction]


def is_float_arithmetic(instruction: Instruction) -> bool:
    """The analysis treats such a result as unknown, so the slice stops there."""
    return instruction.opcode not in _MOVES and "f" in [type_.kind for type_ in instruction.types]


def crosses_threads(instruction: Instruction) -> bool:
    """Whether a thread's result may come from the registers of another."""
    return instruction.opcode in _COLLECTIVE


def is_hint(instruction: Instruction) -> bool:
    return instruction.opcode in _HINTS or not {"prefetch", "mbarrier"}.isdisjoint(instruction.modifiers)


def may_touch_global(instruction: Instruction) -> bool:
    """Constant memory counts as global. An access that names no state space is generic, and may be global.

    So may an instruction that is not known.
    """
    if instruction.opcode == "call" or isa.unsupported(instruction):
        return True
    if not instruction.addresses or is_hint(instruction):
        return False
    if instruction.opcode == "tcgen05" and "alloc" not in instruction.modifiers:
        # These addresses are in Blackwell's tensor memory.
        return False
    return "global" in instruction.spaces or "const" in instruction.spaces or not instruction.spaces


def _reads_shared(instruction: Instruction) -> bool:
    return instruction.opcode in ("ld", "ldmatrix") and instruction.spaces[:1] in ON_CHIP


def writes_shared(instruction: Instruction) -> bool:
    if not instruction.addresses or is_hint(instruction) or _reads_shared(instruction):
        return False
    return instruction.spaces[:1] in ON_CHIP


def _is_partial_barrier(instruction: Instruction) -> bool:
    counts_threads = instruction.opcode in ("bar", "barrier") and len(instruction.operands) == 2
    return counts_threads or instruction.opcode == "mbarrier"


def address_slice(
    flow: Flow, followed_stores: frozenset[Instruction] = frozenset(), follows_floats: bool = False
) -> Slice:
    """With `follows_floats`, the slice also has all that feeds any stored value."""
    return _slice(flow, followed_stores, follows_floats)


# With defaults here, one slice would be kept under several keys.
@lru_cache(maxsize=1024)
def _slice(flow: Flow, followed_stores: frozenset[Instruction], follows_floats: bool) -> Slice:
    everything = [instruction for block in flow.blocks for instruction in block.instructions]
    steering = address_slice(flow, followed_stores).needed if follows_floats else None
    if follows_floats:
        followed_stores |= {instruction for instruction in everything if instruction.opcode == "st"}
    inputs = partial(_inputs, followed_stores=followed_stores, follows_floats=follows_floats)
    definitions = defaultdict(list)
    for instruction in everything:
        for register in instruction.writes:
            definitions[register].append(instruction)

    kept: set[Instruction] = set()
    needed: set[str] = set()
    pending = [instruction for instruction in everything if may_touch_global(instruction)]
    pending += [instruction for instruction in everything if instruction.opcode == "tensormap"]
    pending += [block.jump for block in flow.blocks if block.jump is not None]
    shared_stores = [instruction for instruction in everything if writes_shared(instruction)]
    pending += shared_stores if follows_floats else []
    while pending:
        instruction = pending.pop()
        if instruction in kept:
            continue
        kept.add(instruction)
        if _reads_shared(instruction):
            pending += shared_stores
            shared_stores = []
        for register in inputs(instruction):
            if register not in needed:
                needed.add(register)
                pending += definitions[register]

    instructions = {block: tuple(i for i in block.instructions if i in kept) for block in flow.blocks}
    live = _liveness(flow, instructions, needed, inputs)
    reads_shared, by_parts = any(map(_reads_shared, kept)), any(map(_is_partial_barrier, everything))
    data = frozenset(() if steering is None else needed - steering)
    undisturbed = _undisturbed_loads(flow) if by_parts and reads_shared else frozenset()
    return Slice(
        instructions,
        live,
        followed_stores,
        frozenset(needed),
        reads_shared,
        by_parts,
        follows_floats,
        data,
        undisturbed,
    )


def _undisturbed_loads(flow: Flow) -> frozenset[Instruction]:
    """Only a barrier that every thread passes, outside all loops and branches, is counted."""
    position = {block: i for i, block in enumerate(flow.blocks)}
    in_loops = {block for node in flow.body if isinstance(node, Loop) for block in node.blocks}
    intervals: list[list[Instruction]] = [[]]
    furthest = 0
    busy = {it for it in flow.blocks if _may_store(it.instructions) or any(map(_reads_shared, it.instructions))}
    while more := {it for it in flow.blocks if it not in busy and not busy.isdisjoint(it.successors)}:
        busy |= more
    for i, block in enumerate(flow.blocks):
        for instruction in block.instructions:
            if furthest <= i and block not in in_loops and instruction.guard is None and waits_for_all(instruction):
                intervals.append([])
            intervals[-1].append(instruction)
        # A thread that leaves shared memory alone from here on skips no barrier that matters.
        furthest = max([furthest, *(position[it] for it in block.successors if it in busy)])
    quiet = (interval for interval in intervals if not _may_store(interval))
    return frozenset(instruction for interval in quiet for instruction in interval if _reads_shared(instruction))


def _may_store(instructions: Iterable[Instruction]) -> bool:
    """To shared memory, which an access that names no state space may reach too."""
    known = (it for it in instructions if not isa.unsupported(it))
    return any(writes_shared(it) or (may_touch_global(it) and not it.spaces) for it in known)


def _inputs(instruction: Instruction, followed_stores: frozenset[Instruction], follows_floats: bool) -> list[str]:
    inputs = [instruction.guard.name] if instruction.guard else []
    if instruction.opcode == "call" or (is_float_arithmetic(instruction) and not follows_floats):
        return inputs
    stores_data = instruction.opcode in ("st", "atom", "red") and may_touch_global(instruction)
    if stores_data and instruction not in followed_stores:
        return inputs + [name for address in instruction.addresses for name in registers_in(address)]
    return inputs + list(instruction.reads)


def _liveness(
    flow: Flow,
    instructions: dict[Block, tuple[Instruction, ...]],
    needed: set[str],
    inputs: Callable[[Instruction], list[str]],
) -> dict[Block, frozenset[str]]:
    live: dict[Block, frozenset[str]] = {}
    overwritten: dict[Block, set[str]] = {}
    for block in flow.blocks:
        used = {block.jump.guard.name} if block.jump and block.jump.guard else set()
        overwritten[block] = set()
        for instruction in reversed(instructions[block]):
            if instruction.guard is None:
                overwritten[block].update(instruction.writes)
                used.difference_update(instruction.writes)
            used.update(inputs(instruction))
        live[block] = frozenset(used & needed)
    changed = True
    while changed:
        changed = False
        for block in reversed(flow.blocks):
            grown = live[block].union(*(live[successor] - overwritten[block] for successor in block.successors))
            changed |= len(grown) > len(live[block])
            live[block] = grown
    return live
