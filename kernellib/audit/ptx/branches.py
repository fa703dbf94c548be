"""Where the two sides of a branch meet again, and which registers are still needed at each block."""

from functools import lru_cache

from kernellib.audit.ptx.flow import Block, Flow


@lru_cache(maxsize=64)
def meeting_places(flow: Flow) -> dict[Block, Block | None]:
    """For each block, the first one that all its threads come to, or None if some may end before."""
    after = dict.fromkeys(flow.blocks, frozenset(flow.blocks))
    has_changed = True
    while has_changed:
        has_changed = False
        for block in reversed(flow.blocks):
            ways = [frozenset[Block]() if it is None else after[it] for it in targets(block)]
            if (passed := frozenset.intersection(*ways) | {block}) != after[block]:
                after[block], has_changed = passed, True
    return {block: max(after[block] - {block}, key=lambda it: len(after[it]), default=None) for block in flow.blocks}


def targets(block: Block) -> list[Block | None]:
    if block.jump is None:
        return [block.following]
    return [block.taken] if block.jump.guard is None else [block.taken, block.following]


def blocks_between(branch: Block, end: Block | None) -> set[Block]:
    """Those that a thread may pass after `branch` and before `end`."""
    found, pending = set(), branch.successors
    while pending:
        if (block := pending.pop()) is not end and block not in found:
            found.add(block)
            pending += block.successors
    return found


@lru_cache(maxsize=64)
def live_registers(flow: Flow) -> dict[Block, set[str]]:
    live: dict[Block, set[str]] = {block: set() for block in flow.blocks}
    has_changed = True
    while has_changed:
        has_changed = False
        for block in reversed(flow.blocks):
            names = set[str]().union(*(live[it] for it in block.successors))
            for instruction in filter(None, (block.jump, *reversed(block.instructions))):
                if instruction.guard is None:
                    names.difference_update(instruction.writes)
                else:
                    names.add(instruction.guard.name)
                names.update(instruction.reads)
            if names != live[block]:
                live[block], has_changed = names, True
    return live
