"""Finds the condition under which a loaded value reaches a store, an address or a branch.

A value that a select discards, or that only a masked store would take, does no harm however wrong it is.
The execution must have followed floats or been made for uses, since only then is every instruction marked.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.execution.results import Execution, MemoryAccess, Pass, Step
from kernellib.audit.analysis.execution.warps import SHUFFLE_MODES, shuffle_sources
from kernellib.audit.analysis.symbolic.expression import FALSE, INVENTED, THREAD, TRUE, Expr, table
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, conjuncts, negate
from kernellib.audit.analysis.symbolic.rewrite import from_threads, machine
from kernellib.audit.ptx.dataflow import dataflow
from kernellib.audit.ptx.slicing import crosses_threads, may_touch_global, writes_shared
from kernellib.audit.ptx.syntax import Instruction, registers_in


class Use(NamedTuple):
    """Conditions on the loading thread, in wrapping arithmetic. The first serves a proof, and the second a fault."""

    possible: Expr
    certain: Expr


_UNKNOWN = Use(TRUE, FALSE)
_WITHIN_A_WARP = ("shfl", "vote", "redux", "match", "mma", "movmatrix")


class Uses:
    def __init__(self, execution: Execution, n_threads: int) -> None:
        self._flow, self._n_threads = dataflow(execution.flow), n_threads
        self._steps: dict[Instruction, list[Step]] = defaultdict(list)
        for step in execution.steps:
            self._steps[step.instruction].append(step)
        self._whole_stores = {
            it.instruction for it in execution.accesses if it.operation != "load" and self._keeps_every_element(it)
        }
        self._onward: dict[tuple[Instruction, tuple[Pass, ...]], Use] = {}
        self._arrives: dict[Instruction, bool] = {}

    def of(self, load: MemoryAccess) -> Use:
        """The use is certain only if every register of the load is used, since any byte may be the wrong one."""
        if not load.instruction.writes:
            return Use(TRUE, TRUE if self.surely_arrives(load.instruction) else FALSE)
        # Later instructions come first, so each one finds its readers settled.
        for instruction in sorted(self._downstream(load), key=self._flow.position.__getitem__, reverse=True):
            if (instruction, load.passes) not in self._onward:
                results = [self._of_register(name, instruction, load.passes) for name in instruction.writes]
                use = Use(any_of(it.possible for it in results), all_of(it.certain for it in results))
                self._onward[instruction, load.passes] = use
        use = self._onward[load.instruction, load.passes]
        # The row that one lane of `ldmatrix` points at goes to the registers of other lanes.
        return (
            Use(TRUE, FALSE if use.certain.uses & THREAD else use.certain)
            if load.instruction.opcode == "ldmatrix"
            else use
        )

    def of_parts(self, load: MemoryAccess) -> list[Use]:
        """The uses of equal parts of the load, in the order of their addresses: its registers, or their halves."""
        whole, instruction = self.of(load), load.instruction
        if instruction.opcode not in ("ld", "ldu") or len(instruction.writes) != instruction.vector_length:
            return [whole]
        if instruction.types[-1].bits != 32:
            return [self._of_register(name, instruction, load.passes) for name in instruction.writes]
        return [self._of_half(name, half, instruction, load.passes) for name in instruction.writes for half in (0, 1)]

    def _of_half(self, name: str, half: int, load: Instruction, passes: tuple[Pass, ...]) -> Use:
        uses = []
        for reader in self._flow.readers.get(name, ()):
            is_later = self._flow.position[reader] > self._flow.position[load]
            parts = getattr(reader.operands[0], "items", ()) if reader.mnemonic == "mov.b32" and is_later else ()
            if len(parts) == 2:
                uses += [self._of_register(it, reader, passes) for it in registers_in(parts[half])]
            elif half == 0 or reader.mnemonic != "cvt.u16.u32":
                uses.append(self._by_reader(reader, name, load, passes))
        return _either(uses)

    def _downstream(self, load: MemoryAccess) -> set[Instruction]:
        """It stops at an instruction that is settled, since all that follows that one is too."""
        found, pending = {load.instruction}, [load.instruction]
        while pending:
            new = {it for name in pending.pop().writes for it in self._flow.readers.get(name, ())} - found
            found |= new
            pending += (it for it in new if (it, load.passes) not in self._onward)
        return found

    def _of_register(self, name: str, writer: Instruction, passes: tuple[Pass, ...]) -> Use:
        return _either(self._by_reader(it, name, writer, passes) for it in self._flow.readers.get(name, ()))

    def _by_reader(self, reader: Instruction, name: str, writer: Instruction, passes: tuple[Pass, ...]) -> Use:
        steps = [
            it
            for it in self._steps[reader]
            if all(a == b or a.loop != b.loop for a, b in zip(it.passes, passes, strict=False))
        ]
        if self._flow.position[reader] <= self._flow.position[writer] or len(steps) > 1:
            # The reader belongs to a later iteration, whose conditions are not those of this one.
            return _UNKNOWN
        if not steps:
            return Use(FALSE, FALSE)
        use = self._by(steps[0], name, passes)
        # A branch on the way may have put something else in the register, as one that masks the last tile does.
        first, last = self._flow.position[writer], self._flow.position[reader]
        between = (it for it in self._flow.writers[name] if first < self._flow.position[it] < last)
        replacing = (it.path for other in between for it in self._steps[other] if it.passes == passes[: len(it.passes)])
        return Use(use.possible, _given(negate(machine(any_of(replacing))), use).certain)

    def _by(self, step: Step, name: str, passes: tuple[Pass, ...]) -> Use:
        reader, path = step.instruction, machine(step.path)
        if reader.guard is not None and reader.guard.name == name:
            return Use(TRUE, TRUE)
        if may_touch_global(reader) or any(name in registers_in(address) for address in reader.addresses):
            return _given(path, Use(TRUE, TRUE))
        onward = self._onward.get((reader, passes), _UNKNOWN)
        if reader.opcode == "selp":
            first, second, selector = (name in registers_in(operand) for operand in reader.operands[1:])
            chosen = machine(step.selectors[0])
            gate = TRUE if selector or (first and second) else chosen if first else negate(chosen)
            return _given(all_of([path, gate]), onward)
        if reader.opcode in _WITHIN_A_WARP:
            return _given(path, self._through_the_warp(step, onward))
        if crosses_threads(reader) or writes_shared(reader):
            return _given(path, Use(TRUE, TRUE if self.surely_arrives(reader) else FALSE))
        return _given(path, onward)

    def _through_the_warp(self, step: Step, onward: Use) -> Use:
        """A lane's value is used if the result is used in a lane that receives it."""
        instruction, threads = step.instruction, range(self._n_threads)
        mode = next((it for it in SHUFFLE_MODES if it in instruction.modifiers), None)
        if mode is not None and all(it.is_per_thread for it in step.selectors):
            sources, _ = shuffle_sources(mode, *(it.thread_values(self._n_threads) for it in step.selectors))
            if all(source in threads and sources[source] == thread for thread, source in enumerate(sources)):
                return Use(*map(from_threads(sources), onward))
            return self._spread(onward, sources, threads)
        warps = [thread // WARP_SIZE for thread in threads]
        use = self._spread(onward, warps, warps)
        # Every lane counts towards a vote, but a product may take a lane's value only into rows that are masked.
        is_certain = instruction.opcode in ("vote", "redux") or self.surely_arrives(instruction)
        return Use(use.possible, use.certain if is_certain else FALSE)

    def _spread(self, onward: Use, takes_from: Sequence[int], gives_as: Sequence[int]) -> Use:
        """Thread `a` receives the value of thread `b` if `takes_from[a] == gives_as[b]`."""

        def spread(condition: Expr, otherwise: Expr) -> Expr:
            parts = conjuncts(condition)
            users = all_of(it for it in parts if it.is_per_thread).thread_values(self._n_threads)
            taken = {source for source, is_user in zip(takes_from, users, strict=True) if is_user}
            rest = (otherwise if it.uses & THREAD else it for it in parts if not it.is_per_thread)
            return all_of([table([int(it in taken) for it in gives_as]), *rest])

        return Use(spread(onward.possible, TRUE), spread(onward.certain, FALSE))

    def surely_arrives(self, first: Instruction) -> bool:
        """Past this point the value is in other threads. It counts as used if no select or mask lies in its way."""
        if first not in self._arrives:
            seen, pending = {first}, [first]
            while pending and pending[-1] not in self._whole_stores and not self._arrives.get(pending[-1]):
                if (instruction := pending.pop()) not in self._arrives:
                    new = self._flow.takers(instruction) - seen
                    seen |= new
                    pending += new
            # A search that has found no store has settled every instruction that it came to.
            self._arrives |= {first: True} if pending else dict.fromkeys(seen, False)
        return self._arrives[first]

    def _keeps_every_element(self, store: MemoryAccess) -> bool:
        """Whether the only lanes that are masked are those whose element another lane stores."""
        live = machine(all_of([store.path, store.mask]))
        if not live.is_per_thread or live is FALSE:
            return False
        offsets = machine(store.offset).split(lambda atom, _: atom.op == "table")[0].thread_values(self._n_threads)
        stored = {offset for offset, holds in zip(offsets, live.thread_values(self._n_threads), strict=True) if holds}
        # `if (lane == 0) out[warp] = total` is the same thing in CUDA C++.
        return stored == set(offsets)


def _given(condition: Expr, use: Use) -> Use:
    """A condition on unknown data, as in `where(lse > -inf, partial, 0)`, may be exactly what discards the value."""
    known = all_of(part for part in conjuncts(condition) if not part.uses & INVENTED)
    return Use(all_of([known, use.possible]), all_of([known, use.certain]) if known is condition else FALSE)


def _either(uses: Iterable[Use]) -> Use:
    listed = list(uses)
    return Use(any_of(it.possible for it in listed), any_of(it.certain for it in listed))
