"""Tells the states of a loop apart by the buffer that each uses, which a merge of them would forget."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from kernellib.audit.analysis.lockstep.instructions import Registers
from kernellib.audit.analysis.lockstep.values import Value
from kernellib.audit.ptx import synchronisation
from kernellib.audit.ptx.flow import Block
from kernellib.audit.ptx.syntax import Function, Register

# A register with more values than this is a counter, and only its low bits can name a buffer.
_STAGE_BITS = 3
_MOST_STAGES = 1 << _STAGE_BITS


class Stages:
    def __init__(self, kernel: Function) -> None:
        self._indices = _sources_of_shared_addresses(kernel)
        self._seen: dict[tuple[Block, str], set[bytes]] = defaultdict(set)

    def key(self, block: Block, registers: Registers) -> Hashable:
        """Any key is sound, since states with different keys are all followed."""
        return frozenset(
            (name, self._stage(block, name, it)) for name, it in registers.items() if name in self._indices
        )

    def _stage(self, block: Block, name: str, value: Value) -> Hashable:
        seen = self._seen[block, name]
        if value.is_known().all() and len(seen) <= _MOST_STAGES:
            seen.add(whole := value.choices[0].tobytes())
            return whole
        low_bits = value.choices % np.uint64(_MOST_STAGES)
        is_known = value.exact.min() >= _STAGE_BITS and (low_bits == low_bits[0]).all()
        return ("low", low_bits[0].tobytes()) if is_known else None


def _sources_of_shared_addresses(kernel: Function) -> set[str]:
    accesses = filter(synchronisation.uses_shared_memory, kernel.instructions)
    new = {address.base.name for it in accesses for address in it.addresses if isinstance(address.base, Register)}
    found: set[str] = set()
    while new:
        found |= new
        new = {name for it in kernel.instructions if not new.isdisjoint(it.writes) for name in it.reads} - found
    return found
