"""Takes all the threads of a cluster through the kernel together, on every way that data may choose.

At a branch on which they agree, each side is followed with all of them. The states that come to a side with their
mbarriers in the same phases are merged until nothing changes, so a loop of any length takes only a few rounds.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.lockstep import values
from kernellib.audit.analysis.lockstep.instructions import Cluster, Instructions, Registers
from kernellib.audit.analysis.lockstep.ordering import Order
from kernellib.audit.analysis.lockstep.shared_memory import SharedMemory, Threads
from kernellib.audit.analysis.lockstep.stages import Stages
from kernellib.audit.analysis.lockstep.touches import Touches
from kernellib.audit.analysis.lockstep.values import NotInStepError, SuspicionError
from kernellib.audit.analysis.simulation.running import shared_layout
from kernellib.audit.ptx import branches, parse, synchronisation
from kernellib.audit.ptx.flow import Block, control_flow
from kernellib.audit.ptx.inlining import inline_calls
from kernellib.audit.ptx.polling import blocking_waits

# The work is counted in instructions, and not in seconds, so that the verdict is the same on any machine.
_MOST_INSTRUCTIONS = 200_000
_DEEPEST_BRANCH = 64


@dataclass
class _State:
    registers: Registers
    order: Order


@lru_cache(maxsize=64)
def obstacle(ptx: str, entry: str, cluster: Cluster) -> NotInStepError | None:
    """None if all threads reach each barrier, and no access to shared memory races or loads what nothing wrote."""
    error = _attempt(ptx, entry, cluster, keeps_stages=False)
    if error is None or error.instruction is None or not synchronisation.uses_shared_memory(error.instruction):
        return error
    # It may take 17 times as many rounds for each loop, so it comes second.
    finer = _attempt(ptx, entry, cluster, keeps_stages=True)
    return error if finer is not None and not isinstance(finer, SuspicionError) else finer


def _attempt(ptx: str, entry: str, cluster: Cluster, *, keeps_stages: bool) -> NotInStepError | None:
    try:
        with np.errstate(all="ignore"):
            _Walk(ptx, entry, cluster, keeps_stages).run()
    except NotInStepError as error:
        # Its traceback would keep all the states alive in the cache.
        return error.with_traceback(None)
    return None


class _Walk:
    def __init__(self, ptx: str, entry: str, cluster: Cluster, keeps_stages: bool) -> None:
        module = parse(ptx)
        kernel = inline_calls(module, module.entry(entry))
        if math.prod(cluster.block) % WARP_SIZE:
            raise NotInStepError("a warp is not whole")
        names, nbytes = shared_layout(module, cluster.shared_bytes)
        self._flow, self._blocking = control_flow(kernel), blocking_waits(kernel)
        self._instructions = Instructions(kernel, cluster, names)
        self._touches = Touches(math.prod(cluster.blocks), math.prod(cluster.block), nbytes)
        self._states: dict[tuple[Block, Hashable], _State] = {}
        self._pending: dict[tuple[Block, Hashable], None] = {}
        self._stages = Stages(kernel) if keeps_stages else None
        self._work = 0

    def run(self) -> None:
        position = {block: place for place, block in enumerate(self._flow.blocks)}
        everyone = np.ones(self._instructions.n_threads, bool)
        self._reach(self._flow.blocks[0], {}, Order(self._touches, np.zeros(self._touches.n_words, bool)))
        while self._pending:
            key = min(self._pending, key=lambda it: position[it[0]])
            del self._pending[key]
            state, new_names = self._states[key], self._instructions.new_names
            self._registers = {name: values.renamed(it, new_names(1)) for name, it in state.registers.items()}
            self._memory = SharedMemory(state.order.copy(), new_names, self._blocking)
            fork = self._walk(key[0], None, everyone, 0)
            for block in [None] if fork is None else branches.targets(fork):
                self._reach(block, self._registers, self._memory.order)

    def _reach(self, block: Block | None, registers: Registers, order: Order) -> None:
        if block is None:
            order.end()
            return
        live = branches.live_registers(self._flow)[block]
        registers = {name: it for name, it in registers.items() if name in live}
        key = block, (order.key(), self._stages and self._stages.key(block, registers))
        if (state := self._states.get(key)) is None:
            kept = {name: values.merged(it, it) for name, it in registers.items()}
            self._states[key], self._pending[key] = _State(kept, order.copy()), None
            return
        kept = {name: values.merged(it, registers[name]) for name, it in state.registers.items() if name in registers}
        is_same = all(name in kept and values.says_as_much(kept[name], it) for name, it in state.registers.items())
        state.registers = kept
        if state.order.merge(order) or not is_same:
            self._pending[key] = None

    def _walk(self, block: Block | None, end: Block | None, mask: np.ndarray, depth: int) -> Block | None:
        """Take the threads of the mask to `end`. At depth 0, stop at a branch that all take alike, and return it."""
        if depth > _DEEPEST_BRANCH:
            raise NotInStepError("the threads part too often")
        while block is not None and block is not end:
            self._execute(block, Threads(mask, is_sure=True))
            if block.jump is None or block.jump.guard is None:
                (block,) = branches.targets(block)
                continue
            guard, meeting = self._instructions.read(block.jump.guard, self._registers), self._meeting(block)
            if not guard.is_known_in(mask):
                if depth == 0 and (guard.names == guard.names[0]).all():
                    return block
                self._execute_in_any_order(branches.blocks_between(block, meeting), mask)
                block = meeting
            elif (taken := mask & (guard.choices[0] != 0)).any() and (mask & ~taken).any():
                self._walk(block.taken, meeting, taken, depth + 1)
                self._walk(block.following, meeting, mask & ~taken, depth + 1)
                block = meeting
            else:
                block = block.taken if taken.any() else block.following
        return None

    def _meeting(self, branch: Block) -> Block | None:
        return branches.meeting_places(self._flow)[branch]

    def _execute_in_any_order(self, blocks: set[Block], mask: np.ndarray) -> None:
        """Each thread may pass each block any number of times, so what a block takes from the others is unknown."""
        in_order = [it for it in self._flow.blocks if it in blocks]
        barriers = (
            it for block in in_order for it in block.instructions if it.opcode in ("bar", "barrier", "mbarrier")
        )
        if barrier := next((it for it in barriers if "warp" not in it.modifiers), None):
            raise SuspicionError(
                "the threads may disagree on whether, or how often, they come to this barrier", barrier
            )
        written = {name for block in blocks for it in block.instructions for name in it.writes}
        before = {name: it for name, it in self._registers.items() if name not in written}
        for block in in_order:
            self._registers = dict(before)
            self._execute(block, Threads(mask, is_sure=False))
        self._registers = before

    def _execute(self, block: Block, threads: Threads) -> None:
        self._work += 1 + len(block.instructions)
        if self._work > _MOST_INSTRUCTIONS:
            raise NotInStepError("the kernel has too many ways")
        for instruction in block.instructions:
            try:
                self._instructions.execute(instruction, self._registers, self._memory, threads)
            except NotInStepError as error:
                error.instruction = instruction
                raise
