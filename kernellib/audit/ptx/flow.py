"""Basic blocks and the loops that they form."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

from kernellib.audit.ptx.syntax import Function, Instruction, Name, PtxError

_ENDS_THREAD = ("ret", "exit", "trap")


class UnstructuredFlowError(Exception):
    """Valid PTX whose control flow is not a nest of loops."""


@dataclass(eq=False)
class Block:
    """After `instructions`, threads go to `taken` if the guard of `jump` holds, and to `following` otherwise.

    A successor of None ends the thread.
    """

    instructions: tuple[Instruction, ...]
    jump: Instruction | None
    taken: Block | None = None
    following: Block | None = None

    @property
    def successors(self) -> list[Block]:
        return [block for block in (self.taken, self.following) if block is not None]


@dataclass(eq=False)
class Loop:
    """`body` lists blocks and inner loops so that every edge, except one back to `header`, goes forward."""

    header: Block
    blocks: frozenset[Block]
    latch: Block
    body: list[Block | Loop] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Flow:
    blocks: list[Block]
    body: list[Block | Loop]


@lru_cache(maxsize=512)
def control_flow(function: Function) -> Flow:
    blocks = _reverse_postorder(_entry_block(function))
    return Flow(blocks, _nest(blocks, _loops(blocks), None))


def _entry_block(function: Function) -> Block:
    instructions = function.instructions
    if any(instruction.opcode == "brx" for instruction in instructions):
        raise UnstructuredFlowError("the kernel has an indirect branch")
    jumps = {i for i, instruction in enumerate(instructions) if instruction.opcode in ("bra", *_ENDS_THREAD)}
    targets = {i: _target(function, instructions[i]) for i in jumps if instructions[i].opcode == "bra"}
    starts = sorted({0, len(instructions), *targets.values(), *(i + 1 for i in jumps)})
    blocks = {}
    for start, end in pairwise(starts):
        jump = instructions[end - 1] if end - 1 in jumps else None
        blocks[start] = Block(instructions[start : end - (jump is not None)], jump)
    for start, end in pairwise(starts):
        block = blocks[start]
        if end - 1 in targets:
            block.taken = blocks.get(targets[end - 1])
        if block.jump is None or block.jump.guard is not None:
            block.following = blocks.get(end)
    # An empty first block keeps a loop at the very top from being entered without an edge.
    return Block((), None, following=blocks.get(0))


def _target(function: Function, branch: Instruction) -> int:
    label = branch.operands[0] if branch.operands else None
    if not isinstance(label, Name) or label.name not in function.labels:
        raise PtxError("the branch names no label of this function", branch.ptx_line)
    return function.labels[label.name]


def _reverse_postorder(entry: Block) -> list[Block]:
    finished, seen, stack = [], {entry}, [(entry, iter(entry.successors))]
    while stack:
        block, successors = stack[-1]
        successor = next((candidate for candidate in successors if candidate not in seen), None)
        if successor is None:
            finished.append(block)
            stack.pop()
        else:
            seen.add(successor)
            stack.append((successor, iter(successor.successors)))
    return finished[::-1]


def _loops(blocks: list[Block]) -> dict[Block, Loop]:
    position = {block: i for i, block in enumerate(blocks)}
    predecessors: dict[Block, list[Block]] = {block: [] for block in blocks}
    for block in blocks:
        for successor in block.successors:
            predecessors[successor].append(block)
    loops = {}
    for header in blocks:
        latches = [block for block in predecessors[header] if position[block] >= position[header]]
        members, pending = {header}, list(latches)
        while pending:
            block = pending.pop()
            if position[block] < position[header]:
                raise UnstructuredFlowError("the kernel has a loop with two entries")
            if block not in members:
                members.add(block)
                pending += predecessors[block]
        if latches:
            loops[header] = Loop(header, frozenset(members), latches[-1])
    return loops


def _nest(blocks: list[Block], loops: dict[Block, Loop], header: Block | None) -> list[Block | Loop]:
    body: list[Block | Loop] = []
    nested: set[Block] = set()
    for block in blocks:
        if block in nested:
            continue
        if block in loops and block is not header:
            loop = loops[block]
            loop.body = _nest([member for member in blocks if member in loop.blocks], loops, block)
            nested |= loop.blocks
            body.append(loop)
        else:
            body.append(block)
    return body
