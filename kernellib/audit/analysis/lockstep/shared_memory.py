"""The instructions that touch shared memory or wait for other threads, as steps of an `Order`."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.lockstep import collectives, values
from kernellib.audit.analysis.lockstep.ordering import Order
from kernellib.audit.analysis.lockstep.touches import WORD_BYTES, Kind, Touch, whole_warps, words_of
from kernellib.audit.analysis.lockstep.values import WHOLE, NotInStepError, Value
from kernellib.audit.ptx import synchronisation
from kernellib.audit.ptx.syntax import Immediate, Instruction

# What `mapa` adds to an address for each block of the cluster, counted from 1.
BLOCK_STEP = 1 << 24
_MBARRIER_BYTES = 8


class Threads(NamedTuple):
    """Those that may execute an instruction, and whether all of them surely do."""

    mask: np.ndarray
    is_sure: bool


def takes(instruction: Instruction) -> bool:
    waits = instruction.opcode in ("bar", "barrier", "mbarrier") or synchronisation.ends_a_group(instruction)
    return waits or synchronisation.uses_shared_memory(instruction)


class SharedMemory:
    """One way through the kernel. It follows the names of the words, so that threads can agree on what they load."""

    def __init__(self, order: Order, new_names: Callable[[int], np.ndarray], blocking: Collection[Instruction]) -> None:
        self.order, self._touches, self._new_names, self._blocking = order, order.touches, new_names, blocking
        self._names: np.ndarray | None = None
        self._block_threads = self._touches.block_warps * WARP_SIZE

    def execute(self, instruction: Instruction, operands: Sequence[Value], threads: Threads) -> list[Value]:
        """`operands` are its sources, with an address as its value. The results that are left out may be anything."""
        opcode, modifiers = instruction.opcode, instruction.modifiers
        if opcode in ("ld", "st", "atom", "red") and "async" not in modifiers:
            return self._plain_access(instruction, operands, threads)
        if instruction.mnemonic == "bar.warp.sync":
            if threads.is_sure and synchronisation.waits_for_the_warp(instruction):
                self.order.meet(whole_warps(threads.mask), 1)
            return []
        _require(threads.is_sure, "the threads may disagree on whether they come to a barrier or a copy")
        if opcode == "mbarrier":
            return self._on_an_mbarrier(instruction, operands, threads.mask)
        if "mbarrier::complete_tx::bytes" in modifiers:
            self._signalled_store(instruction, operands, threads.mask)
        elif instruction.mnemonic.startswith(("cp.async.ca", "cp.async.cg")):
            self._store("copy", instruction, operands[0], _number(operands[2], threads.mask), threads)
        else:
            _require(bool(threads.mask.all()), "only some threads come to a barrier")
            return self._for_all_threads(instruction, operands, len(threads.mask))
        return []

    def _for_all_threads(self, instruction: Instruction, operands: Sequence[Value], n_threads: int) -> list[Value]:
        order, modifiers = self.order, instruction.modifiers
        if instruction.mnemonic.startswith("barrier.cluster.arrive"):
            order.arrive_in_cluster(is_relaxed="relaxed" in modifiers)
        elif instruction.mnemonic.startswith("barrier.cluster.wait"):
            order.wait_in_cluster()
        elif synchronisation.waits_for_the_block(instruction, self._block_threads):
            _require(isinstance(synchronisation.barrier_operands(instruction)[0], Immediate), "a barrier is computed")
            order.meet(np.ones(self._touches.n_warps, bool), self._touches.block_warps)
            names = collectives.shared_by(operands[-1], n_threads, self._block_threads)
            return [values.unknown(values.mixed(values.name_of(instruction.mnemonic), names))] * ("red" in modifiers)
        else:
            n_left = synchronisation.groups_left_pending(instruction)
            _require(n_left is not None or instruction.mnemonic == "cp.async.commit_group", "an instruction is unknown")
            if "wait_group" not in modifiers:
                order.commit()
            if n_left is not None:
                order.wait_for_groups(n_left)
        return []

    def _plain_access(self, instruction: Instruction, operands: Sequence[Value], threads: Threads) -> list[Value]:
        address, bits, length = operands[0], instruction.types[-1].bits, instruction.vector_length
        nbytes, is_exact = bits // 8 * length, threads.is_sure and address.is_known_in(threads.mask)
        if instruction.opcode in ("atom", "red"):
            touch = self._access("atomic", instruction, address, nbytes, threads.mask)
            self._contents()[touch.words] = self._new_names(len(touch.words))
        elif instruction.opcode == "st":
            self._store("store", instruction, address, nbytes, threads, operands[1:] if bits == 32 else ())
        else:
            self._access("load", instruction, address, nbytes, threads.mask)
            if is_exact and bits == 32:
                names = np.zeros((len(threads.mask), length), np.uint64)
                names[threads.mask] = self._contents()[words_of(self._starts(address, nbytes, threads.mask)[0], nbytes)]
                return [values.unknown(it) for it in names.T]
        return []

    def _store(
        self,
        kind: Kind,
        instruction: Instruction,
        address: Value,
        nbytes: int,
        threads: Threads,
        stored: Sequence[Value] = (),
    ) -> Touch:
        is_exact = threads.is_sure and address.is_known_in(threads.mask) and nbytes % WORD_BYTES == 0
        touch = self._access(kind, instruction, address, nbytes, threads.mask, is_surely_written=is_exact)
        self._contents()[touch.words] = self._new_names(len(touch.words))
        if is_exact and len(stored) * WORD_BYTES == nbytes:
            words = words_of(self._starts(address, nbytes, threads.mask)[0], nbytes)
            for place, value in enumerate(stored):
                self._contents()[words[:, place]] = np.broadcast_to(value.names, len(threads.mask))[threads.mask]
        return touch

    def _signalled_store(self, instruction: Instruction, operands: Sequence[Value], mask: np.ndarray) -> None:
        if instruction.mnemonic.startswith("st.async"):
            nbytes, stored, barrier = instruction.types[-1].bits // 8 * instruction.vector_length, operands[1:-1], -1
        else:
            is_plain = instruction.mnemonic.startswith("cp.async.bulk.shared") and instruction.spaces[1] == "global"
            _require(is_plain and "multicast::cluster" not in instruction.modifiers, "a bulk copy is not a plain one")
            nbytes, stored, barrier = _number(operands[2], mask), (), 3
        address, blocks = self._mbarrier("arrive", instruction, operands[barrier], mask)
        is_beside = self._starts(operands[0], nbytes, mask) // self._touches.block_bytes == blocks
        _require(bool(is_beside.all()), "a store signals an mbarrier of another block")
        self.order.arrive(address, np.flatnonzero(mask), blocks, 0, -nbytes)
        self.order.signal(address, self._store("signal", instruction, operands[0], nbytes, Threads(mask, True), stored))

    def _on_an_mbarrier(self, instruction: Instruction, operands: Sequence[Value], mask: np.ndarray) -> list[Value]:
        modifiers = set(instruction.modifiers)
        _require(modifiers.isdisjoint({"relaxed", "noComplete"}), "an operation on an mbarrier is not a plain one")
        if "init" in modifiers:
            _require(operands[0].is_known_in(mask), "the address of an mbarrier is not known")
            offsets = operands[0].choices[0]
            for threads in (mask & (offsets == it) for it in np.unique(np.broadcast_to(offsets, len(mask))[mask])):
                address, blocks = self._mbarrier("init", instruction, operands[0], threads)
                _require(len(set(blocks)) == self._touches.n_blocks, "only some blocks initialise an mbarrier")
                self.order.initialise(address, _number(operands[1], threads))
        elif "arrive" in modifiers:
            address, blocks = self._mbarrier("arrive", instruction, operands[0], mask)
            given = _number(operands[1], mask) if len(operands) > 1 else 1
            counts = (1, given) if "expect_tx" in modifiers else (given, 0)
            self.order.arrive(address, np.flatnonzero(mask), blocks, *counts)
        else:
            _require(instruction in self._blocking and "parity" in modifiers, "a wait does not spin on a parity")
            address, _ = self._mbarrier("wait", instruction, operands[0], mask)
            self.order.wait(address, mask, _number(operands[1], mask))
            return [values.known([1])]
        return []

    def _mbarrier(self, kind: Kind, instruction: Instruction, given: Value, mask: np.ndarray) -> tuple[int, np.ndarray]:
        """Its address, which must be the same in all the threads, and each thread's block."""
        self._access(kind, instruction, given, _MBARRIER_BYTES, mask)
        blocks, addresses = np.divmod(self._starts(given, _MBARRIER_BYTES, mask), self._touches.block_bytes)
        _require(given.is_known_in(mask) and bool((addresses == addresses[0, 0]).all()), "an mbarrier is not known")
        return int(addresses[0, 0]), blocks[0]

    def _access(
        self,
        kind: Kind,
        instruction: Instruction,
        address: Value,
        nbytes: int,
        mask: np.ndarray,
        *,
        is_surely_written: bool = False,
    ) -> Touch:
        starts = self._starts(address, nbytes, mask)
        touch = self._touches.of(kind, instruction.ptx_line, np.flatnonzero(mask), starts, nbytes)
        self.order.access(touch, is_surely_written=is_surely_written)
        return touch

    def _starts(self, address: Value, nbytes: int, mask: np.ndarray) -> np.ndarray:
        """A column for each thread of the mask, with the bytes of the cluster at which it may start."""
        _require(address.exact_in(mask) == WHOLE and nbytes > 0, "an address in shared memory is not known")
        rows = np.broadcast_to(address.choices, (len(address.choices), len(mask)))[:, mask].astype(np.int64)
        mapped, offsets = np.divmod(rows, BLOCK_STEP)
        blocks = np.where(mapped == 0, np.flatnonzero(mask) // self._block_threads, mapped - 1)
        is_inside = (blocks >= 0) & (blocks < self._touches.n_blocks) & (offsets + nbytes <= self._touches.block_bytes)
        is_aligned = offsets % min(nbytes, WORD_BYTES) == 0
        _require(bool((is_inside & is_aligned).all()), "an address may be misaligned, or outside shared memory")
        return blocks * self._touches.block_bytes + offsets

    def _contents(self) -> np.ndarray:
        if self._names is None:
            self._names = self._new_names(self._touches.n_words)
        return self._names


def _number(value: Value, mask: np.ndarray) -> int:
    numbers = np.broadcast_to(value.choices[0], len(mask))[mask]
    _require(value.is_known_in(mask) and bool((numbers == numbers[0]).all()), "a count or a parity is not known")
    return int(numbers[0])


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise NotInStepError(otherwise)
