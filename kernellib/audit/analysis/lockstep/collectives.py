"""The instructions in which the lanes of a warp exchange values. All the lanes of a warp take part, or none."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.execution.warps import SHUFFLE_MODES, shuffle_sources
from kernellib.audit.analysis.lockstep import values
from kernellib.audit.analysis.lockstep.values import Value
from kernellib.audit.ptx.syntax import Instruction

OPCODES = frozenset({"shfl", "redux", "vote"})
_ALL_LANES = 2**WARP_SIZE - 1


def results(instruction: Instruction, operands: Sequence[Value], threads: np.ndarray) -> list[Value]:
    """Those that are left out may be anything."""
    members, by_warp = operands[-1], threads.reshape(-1, WARP_SIZE)
    names_all_lanes = (members.is_known() & (members.choices[0] & np.uint64(_ALL_LANES) == _ALL_LANES)).all()
    if "sync" not in instruction.modifiers or not names_all_lanes or (by_warp != by_warp[:, :1]).any():
        return []
    whole = values.mixed(values.name_of(instruction.mnemonic), shared_by(operands[0], len(threads), WARP_SIZE))
    if instruction.opcode != "shfl":
        return [values.unknown(whole)]
    source, selector, control = operands[:3]
    mode = next(it for it in SHUFFLE_MODES if it in instruction.modifiers)
    if all(it.choices.shape == (1, 1) and it.is_known().all() for it in (selector, control)):
        sources, is_valid = _sources(mode, int(selector.choices[0, 0]), int(control.choices[0, 0]), len(threads))
        return [source.of(sources), values.known(is_valid)]
    # Unless it indexes the whole warp, what a lane gets also depends on its own number.
    is_of_the_warp = mode == "idx" and (control.is_known() & (control.choices[0] == WARP_SIZE - 1)).all()
    lanes = np.arange(len(threads), dtype=np.uint64) % np.uint64(1 if is_of_the_warp else WARP_SIZE)
    return [values.unknown(values.mixed(whole, selector.names, control.names, lanes))]


def shared_by(value: Value, n_threads: int, size: int) -> np.ndarray:
    """For each thread, a name for the values of all the `size` threads of its group, in their order."""
    names = np.broadcast_to(value.names, n_threads).reshape(-1, size)
    return values.mixed(names, np.arange(size, dtype=np.uint64)).sum(axis=1).repeat(size)


@cache
def _sources(mode: str, selector: int, control: int, n_threads: int) -> tuple[np.ndarray, np.ndarray]:
    sources, is_valid = shuffle_sources(mode, [selector] * n_threads, [control] * n_threads)
    return np.array(sources), np.array(is_valid)
