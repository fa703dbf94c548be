"""Which barrier a thread has passed last when it comes to an instruction, by the shape of the code alone."""

from functools import lru_cache

from kernellib.audit.ptx.dataflow import dataflow
from kernellib.audit.ptx.flow import Flow
from kernellib.audit.ptx.synchronisation import waits_for_the_block
from kernellib.audit.ptx.syntax import Instruction

# None stands for the start of the kernel.
Barriers = frozenset[Instruction | None]


@lru_cache(maxsize=64)
def last_barriers(flow: Flow, n_threads: int) -> dict[Instruction, Barriers]:
    """It is empty unless every barrier is a `bar.sync`, which all the threads must execute at the same place."""
    barriers = {
        it for it in dataflow(flow).instructions if it.opcode in ("bar", "barrier") and "warp" not in it.modifiers
    }
    if not all(it.opcode == "bar" and it.guard is None and waits_for_the_block(it, n_threads) for it in barriers):
        return {}
    found: dict[Instruction, Barriers] = {}
    on_entry = dict.fromkeys(flow.blocks, Barriers()) | {flow.blocks[0]: Barriers([None])}
    pending = [flow.blocks[0]]
    while pending:
        block = pending.pop()
        last = on_entry[block]
        for instruction in block.instructions:
            found[instruction] = last
            last = Barriers([instruction]) if instruction in barriers else last
        for successor in block.successors:
            if not last <= on_entry[successor]:
                on_entry[successor] |= last
                pending.append(successor)
    return found
