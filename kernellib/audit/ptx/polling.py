"""Finds the waits on an mbarrier that a thread repeats until they succeed."""

import operator
from collections import Counter

from kernellib.audit.ptx.slicing import crosses_threads
from kernellib.audit.ptx.synchronisation import waits_on_an_mbarrier
from kernellib.audit.ptx.syntax import Function, Immediate, Instruction, Name, Operand, Register

# A poll that backs off by the clock, as libcu++'s does, has some 30 instructions.
_MOST_STEPS = 400
_CLOCKS = ("%clock", "%globaltimer")
_OPERATIONS = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_Known = dict[str, int]


def blocking_waits(kernel: Function) -> frozenset[Instruction]:
    """After a failure of one of these, the thread does nothing that matters before it tries the same wait again."""
    waits = [at for at, it in enumerate(kernel.instructions) if waits_on_an_mbarrier(it) and it.writes]
    n_writers = Counter(name for it in kernel.instructions for name in it.writes) if waits else Counter()
    return frozenset(kernel.instructions[at] for at in waits if _blocks(kernel, at, n_writers))


def _blocks(kernel: Function, at: int, n_writers: Counter[str]) -> bool:
    wait = kernel.instructions[at]
    if wait.guard is not None or (cycle := _after_a_failure(kernel, at)) is None:
        return False
    # What comes before the first branch is computed again after the success.
    varying, straight = set[str](), {wait.writes[0]}
    for instruction in kernel.instructions[at + 1 :]:
        if instruction.opcode == "bra":
            break
        if instruction.guard is None and straight.issuperset(instruction.reads):
            straight.update(instruction.writes)
    for _ in cycle:
        for instruction in cycle:
            is_varying = any(name in varying or name.startswith(_CLOCKS) for name in instruction.reads)
            varying.update(it for it in instruction.writes if (is_varying or n_writers[it] > 1) and it not in straight)
    others = (it for it in kernel.instructions if it not in cycle)
    return all(varying.isdisjoint((*it.reads, *([it.guard.name] if it.guard else []))) for it in others)


def _after_a_failure(kernel: Function, start: int) -> set[Instruction] | None:
    """The instructions on the ways back to the wait. None if some way has an effect, or leads elsewhere."""
    instructions, seen = kernel.instructions, set[tuple[int, frozenset[tuple[str, int]]]]()
    pending: list[tuple[int, _Known]] = [(start + 1, {instructions[start].writes[0]: 0})]
    while pending:
        at, known = pending.pop()
        if at == start or (at, frozenset(known.items())) in seen:
            continue
        if at >= len(instructions) or len(seen) > _MOST_STEPS:
            return None
        seen.add((at, frozenset(known.items())))
        instruction = instructions[at]
        runs = 1 if instruction.guard is None else _value(instruction.guard, known)
        if runs != 1:
            pending.append((at + 1, known))
        if runs == 0 or instruction.opcode == "trap":
            continue
        if instruction.opcode == "bra":
            label = instruction.operands[0] if instruction.operands else None
            if not isinstance(label, Name) or label.name not in kernel.labels:
                return None
            pending.append((kernel.labels[label.name], known))
        elif instruction.addresses or crosses_threads(instruction) or not _is_arithmetic(instruction):
            return None
        else:
            after = {name: value for name, value in known.items() if name not in instruction.writes}
            if (result := _result(instruction, known)) is not None:
                after[instruction.writes[0]] = result
            pending.append((at + 1, after))
    return {instructions[at] for at, _ in seen}


def _is_arithmetic(instruction: Instruction) -> bool:
    return instruction.opcode == "nanosleep" or (bool(instruction.writes) and instruction.opcode != "call")


def _value(operand: Operand, known: _Known) -> int | None:
    if isinstance(operand, Register) and operand.name in known:
        return 1 - known[operand.name] if operand.negated else known[operand.name]
    return operand.value if isinstance(operand, Immediate) else None


def _result(instruction: Instruction, known: _Known) -> int | None:
    """Only the values 0 and 1 are followed, which every type holds alike."""
    values = [_value(it, known) for it in instruction.operands[1:]]
    if len(instruction.writes) != 1 or any(it.kind == "f" for it in instruction.types):
        return None
    match instruction.opcode, values:
        case "selp", [chosen, otherwise, 0 | 1 as condition]:
            result = chosen if condition else otherwise
        case (("mov" | "cvt"), [result]):
            pass
        case "not", [0 | 1 as value] if "pred" in instruction.modifiers:
            result = 1 - value
        case "setp", [0 | 1 as left, 0 | 1 as right] if instruction.modifiers[0] in ("eq", "ne"):
            result = int((left == right) == (instruction.modifiers[0] == "eq"))
        case name, [0 | 1 as left, 0 | 1 as right] if name in _OPERATIONS:
            result = _OPERATIONS[name](left, right)
        case _:
            result = None
    return result if result in (0, 1) else None
