"""Lines up the barriers at which groups of warps meet from different branches, as in Triton's warp specialisation.

There, the worker warps spin in a loop: they wait at a barrier, read from shared memory which function to run and its
arguments, run it, and wait again. The other warps write those, and pass the same barriers at other places in the code.
The kernel is rewritten as a sequence of phases. In each, every thread runs from where it last stopped to its next
barrier, and one barrier for all follows. The order of the code is then the order in time, and the loop is unrolled.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from kernellib.audit.ptx.syntax import Function, Immediate, Instruction, Name, Register

# Each thread's place in the original code at which it goes on after the barrier.
_RESUME = Register("place after the barrier", 32)
# Triton has four barriers for each region, and each phase copies the code that it can reach.
_MAX_PHASES = 40


@lru_cache(maxsize=256)
def with_barriers_lined_up(kernel: Function) -> Function:
    """The kernel itself, unless its threads part for good, and one side passes a bounded number of such barriers."""
    if sum(map(_may_meet_elsewhere, kernel.instructions)) < 2:
        return kernel
    code = _Code(kernel)
    for place, instruction in enumerate(kernel.instructions):
        if instruction.opcode != "bra" or instruction.guard is None or len(code.successors(place)) != 2:
            continue
        if not code.depends_on_thread_alone(instruction.guard.name):
            continue
        if n_phases := code.phases_after(place):
            return _Rewriter(code).rewritten(place, n_phases)
    return kernel


def waits_for_all(instruction: Instruction) -> bool:
    is_barrier = instruction.opcode in ("bar", "barrier") and {"warp", "cluster"}.isdisjoint(instruction.modifiers)
    return is_barrier and "sync" in instruction.modifiers and len(instruction.operands) == 1


def _may_meet_elsewhere(instruction: Instruction) -> bool:
    """`bar.sync` and `.aligned` promise that all threads execute the very same instruction."""
    is_unaligned = instruction.opcode == "barrier" and "aligned" not in instruction.modifiers
    is_plain = instruction.guard is None and all(isinstance(it, Immediate) for it in instruction.operands)
    return is_unaligned and is_plain and waits_for_all(instruction)


class _Code:
    """The kernel as a graph of places in its list of instructions."""

    def __init__(self, kernel: Function) -> None:
        self.kernel, self.instructions = kernel, kernel.instructions
        # The barriers after the last region, as before Blackwell's tensor memory is freed. They end no phase.
        self.closing = {
            place
            for place, instruction in enumerate(self.instructions)
            if waits_for_all(instruction)
            and not any(
                _may_meet_elsewhere(self.instructions[it]) for it in self.reachable([place], past_barriers=True)
            )
        }
        self._writers: dict[str, list[Instruction]] = {}
        for instruction in kernel.instructions:
            for name in instruction.writes:
                self._writers.setdefault(name, []).append(instruction)

    def target(self, place: int) -> int | None:
        match self.instructions[place]:
            case Instruction(opcode="bra", operands=(Name(name=label),)):
                return self.kernel.labels.get(label)
        return None

    def successors(self, place: int) -> list[int]:
        instruction, target = self.instructions[place], self.target(place)
        goes_on = instruction.guard is not None or instruction.opcode not in ("bra", "ret", "exit", "trap")
        places = [place + 1] * goes_on + ([] if target is None else [target])
        return [it for it in places if it < len(self.instructions)]

    def reachable(self, starts: Iterable[int], *, past_barriers: bool) -> set[int]:
        seen, pending = set(), [it for it in starts if it < len(self.instructions)]
        while pending:
            if (place := pending.pop()) not in seen:
                seen.add(place)
                if past_barriers or not waits_for_all(self.instructions[place]):
                    pending += self.successors(place)
        return seen

    def barriers_among(self, places: Iterable[int]) -> list[int]:
        return sorted(
            place for place in places if waits_for_all(self.instructions[place]) and place not in self.closing
        )

    def depends_on_thread_alone(self, register: str) -> bool:
        seen, pending = set(), [register]
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                writers = self._writers.get(name, [])
                if any(it.addresses or it.guard for it in writers) or not (writers or name.startswith("%tid.")):
                    return False
                pending += [read for writer in writers for read in writer.reads]
        return True

    def phases_after(self, branch: int) -> int:
        """The most barriers that the side with fewer of them can pass, or 0 if the branch is not of that kind."""
        sides = [self.reachable([start], past_barriers=True) for start in self.successors(branch)]
        first, second = (self.barriers_among(side) for side in sides)
        barriers = [self.instructions[place] for place in first + second]
        if not (first and second and set(first).isdisjoint(second)) or any(branch in side for side in sides):
            return 0
        if not all(_may_meet_elsewhere(it) and it.operands == barriers[0].operands for it in barriers):
            return 0
        if not set(first + second).isdisjoint(self._reachable_without(branch)):
            return 0
        counts = [self._most_barriers(start) for start in self.successors(branch)]
        return max((count for count in counts if count is not None), default=0)

    def _reachable_without(self, branch: int) -> set[int]:
        seen, pending = {branch}, [0]
        while pending:
            if (place := pending.pop()) not in seen:
                seen.add(place)
                pending += self.successors(place)
        return seen

    def _most_barriers(self, start: int) -> int | None:
        starts = [start]
        for count in range(_MAX_PHASES):
            starts = [place + 1 for place in self.barriers_among(self.reachable(starts, past_barriers=False))]
            if not starts:
                return count
        return None


class _Rewriter:
    def __init__(self, code: _Code) -> None:
        self._code = code
        self._instructions = list(code.instructions)
        self._labels = dict(code.kernel.labels)

    def rewritten(self, branch: int, n_phases: int) -> Function:
        """The phases follow the original code, in which the branch now leads to them."""
        code, model = self._code, replace(self._code.instructions[branch], guard=None)
        self._instructions[branch] = _jump(model, "phase 0")
        self._instructions.append(replace(model, opcode="ret", modifiers=(), operands=()))
        self._label("phase 0")
        stops = self._copy(branch, 0, is_last=False)
        for phase in range(1, n_phases + 1):
            self._label(f"phase {phase}")
            self._instructions.append(replace(code.instructions[stops[0]]))
            for stop in stops[1:]:
                here, barrier = Register(f"stopped at {stop} before phase {phase}", 1), code.instructions[stop]
                test = replace(
                    barrier, opcode="setp", modifiers=("eq", "u32"), operands=(here, _RESUME, Immediate(stop))
                )
                self._instructions += [test, replace(_jump(barrier, _name(phase, stop + 1, stop + 1)), guard=here)]
            stops = sorted({it for stop in stops for it in self._copy(stop + 1, phase, is_last=phase == n_phases)})
        return replace(code.kernel, instructions=tuple(self._instructions), labels=self._labels)

    def _label(self, name: str) -> None:
        self._labels[name] = len(self._instructions)

    def _copy(self, start: int, phase: int, *, is_last: bool) -> list[int]:
        """Appends the code from `start` up to the next barriers, and returns their places."""
        code, emit = self._code, self._instructions.append
        places = sorted(code.reachable([start], past_barriers=False))
        end = replace(code.instructions[start - 1], opcode="ret", modifiers=(), operands=(), guard=None)
        if places and places[0] != start:
            emit(_jump(end, _name(phase, start, start)))
        for place in places:
            instruction = code.instructions[place]
            self._label(_name(phase, start, place))
            if place in code.closing:
                self._labels[f"closing at {place}"] = place
                emit(_jump(instruction, f"closing at {place}"))
            elif waits_for_all(instruction) and is_last:
                self._instructions += instruction.not_followed("a barrier after the other warps have returned")
            elif waits_for_all(instruction):
                emit(replace(instruction, opcode="mov", modifiers=("u32",), operands=(_RESUME, Immediate(place))))
                emit(_jump(instruction, f"phase {phase + 1}"))
            elif (target := code.target(place)) is not None:
                emit(replace(instruction, operands=(Name(_name(phase, start, target)),)))
            else:
                emit(replace(instruction))
        self._label(_name(phase, start, len(code.instructions)))
        emit(end)
        return code.barriers_among(places)


def _name(phase: int, start: int, place: int) -> str:
    return f"{place} from {start} in phase {phase}"


def _jump(model: Instruction, label: str) -> Instruction:
    return replace(model, opcode="bra", modifiers=(), operands=(Name(label),), guard=None)
