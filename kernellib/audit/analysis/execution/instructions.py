"""Execute one instruction of the slice."""

from collections.abc import Callable
from functools import partial

from kernellib.audit.analysis.execution import (
    collectives,
    copies,
    float_bits,
    halves,
    integers,
    markers,
    messages,
    narrow_words,
    tensor_maps,
    work_stealing,
)
from kernellib.audit.analysis.execution import memory_instructions as memory
from kernellib.audit.analysis.execution.comparisons import compare
from kernellib.audit.analysis.execution.global_memory import targets
from kernellib.audit.analysis.execution.parameters import window
from kernellib.audit.analysis.execution.paths import choose
from kernellib.audit.analysis.execution.results import Excuse, PureFunction, Value
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.symbolic import logic, words
from kernellib.audit.analysis.symbolic.expression import FALSE, ZERO, Expr
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.ptx import isa
from kernellib.audit.ptx.instrumenting import Marker
from kernellib.audit.ptx.slicing import crosses_threads, is_float_arithmetic, is_hint, may_touch_global
from kernellib.audit.ptx.symbols import demangled
from kernellib.audit.ptx.syntax import Group, Instruction, Name, PtxError, Register

# Provided by the driver. They print, or stop the kernel.
_HARMLESS_FUNCTIONS = ("vprintf", "__assertfail")


def execute(state: State, instruction: Instruction) -> None:
    state.n_executed += 1
    handler = _HANDLERS.get(instruction.opcode)
    if isinstance(instruction, Marker):
        markers.observe(state, instruction)
    elif problem := isa.unsupported(instruction):
        _unmodelled(state, instruction, problem)
    elif is_float_arithmetic(instruction) and not instruction.addresses:
        for i, register in enumerate(_results(instruction)):
            state.assign(instruction, register, Value(_from_float(state, instruction, i, register), instruction))
    elif handler is None or is_hint(instruction) or handler(state, instruction) is False:
        _unmodelled(state, instruction)
    state.result.excuses += [Excuse(instruction, state.path, wrap) for wrap in words.take_intended_wraps()]
    narrow_words.note_examined(state, instruction)


def _results(instruction: Instruction) -> list[Register]:
    operands = memory.items(instruction.operands[0]) if instruction.has_result else ()
    return [operand for operand in operands if isinstance(operand, Register)]


def _from_float(state: State, instruction: Instruction, position: int, register: Register) -> Expr:
    result = instruction.types[0]
    if instruction.opcode == "cvt" and result.kind in ("s", "u"):
        word = words.Word(result.bits, result.kind == "s")
        return state.invent((instruction, position), word.low, word.high)
    if state.slice.follows_floats and not crosses_threads(instruction):
        sources = (item for operand in instruction.operands[1:] for item in memory.items(operand))
        arguments = tuple(state.value(source, instruction).expr for source in sources)
        value = state.function_of(PureFunction((instruction.mnemonic, position)), arguments, register.bits)
    else:
        value = state.data((instruction, position), register.bits)
    return value if register.bits == 1 else float_bits.noted(value)


def _unmodelled(state: State, instruction: Instruction, problem: str | None = None) -> None:
    if may_touch_global(instruction):
        reads_only = instruction.spaces == ("shared", "global")
        by_map = "tensor" in instruction.modifiers or instruction.opcode == "tensormap"
        what = "this kind of tensor map (TMA)" if by_map else instruction.mnemonic
        state.obstruct(instruction, problem or f"{what} is not modelled", may_write=not reads_only)
    if instruction.addresses and not is_hint(instruction) and instruction.spaces[:1] in (("shared",), ()):
        memory.clobber_shared(state)
    for i, register in enumerate(_results(instruction)):
        expr = state.data((instruction, i), 1) if register.bits == 1 else state.lost((instruction, i))
        state.assign(instruction, register, Value(expr, instruction))


def _arithmetic(state: State, instruction: Instruction) -> bool:
    count = integers.SEMANTICS[instruction.opcode][0]
    sources = state.sources(instruction, count)
    if len(instruction.operands) != count + 1 or isinstance(instruction.operands[0], Group):
        return False
    joined = halves.joined_by_or(*sources) if instruction.mnemonic == "or.b64" else None
    if idiom := joined or narrow_words.written_cast(state, instruction, sources):
        state.assign(instruction, instruction.operands[0], idiom)
        return True
    operands = [narrow_words.first_operand(instruction, sources), *(source.expr for source in sources[1:])]
    result = integers.compute(instruction, operands)
    if result is None and instruction.opcode in ("popc", "clz"):
        result = state.invent(instruction, 0, instruction.types[0].bits)
    if result is None:
        return False
    if instruction.opcode in ("div", "rem"):
        by_zero = logic.is_zero(integers.view(sources[1].expr, integers.word_of(instruction)))
        if by_zero is not FALSE:
            result = logic.select(by_zero, state.data(instruction, instruction.types[0].bits), result)
    result = narrow_words.without_compiler_wraps(state, result, instruction, sources)
    state.assign(instruction, instruction.operands[0], Value(result, instruction, tuple(sources)))
    return True


def _mov(state: State, instruction: Instruction) -> None:
    if len(instruction.operands) != 2 or not instruction.types:
        raise PtxError("mov needs a type and 2 operands", instruction.ptx_line)
    destinations, sources = (memory.items(operand) for operand in instruction.operands)
    bits = instruction.types[0].bits
    if not (destinations and sources) or bits % len(sources) or bits % len(destinations):
        raise PtxError("mov cannot split its type into that many parts", instruction.ptx_line)
    values = tuple(state.value(source, instruction, bits // len(sources)) for source in sources)
    whole = values[0]
    if (bits, len(values)) == (64, 2):
        whole = Value(halves.join(values[0].expr, values[1].expr), None, values)
    elif len(values) > 1:
        whole = Value(words.pack([value.expr for value in values], bits // len(values)), None, values)
    if len(destinations) == 1:
        state.assign(instruction, destinations[0], whole)
        return
    part_bits = bits // len(destinations)
    # Taking one part is a narrowing. Two halves of 64 bits are one value that will be joined again.
    several = bits <= 32 and sum(name in state.slice.needed for name in instruction.writes) > 1
    for i, destination in enumerate(destinations):
        part = (words.part if several else words.field)(whole.expr, i * part_bits, part_bits)
        state.assign(instruction, destination, Value(part, instruction, (whole,)))


def _cvta(state: State, instruction: Instruction) -> bool:
    (source,) = state.sources(instruction, 1)
    expr = source.expr
    if instruction.spaces[:1] not in (("global",), ("const",), ()):
        expr += window(instruction.spaces[0]) * (-1 if "to" in instruction.modifiers else 1)
    state.assign(instruction, instruction.operands[0], Value(expr, None, (source,)))
    return True


def _mapa(state: State, instruction: Instruction) -> bool:
    """All blocks of a cluster have the same arrays. The address keeps the block's rank in its high bits."""
    source, rank = state.sources(instruction, 2)
    start, address = ZERO if instruction.spaces else window("shared"), source.expr
    if start is not ZERO and [target for _, target, _ in targets(address)] != ["shared"]:
        return False
    if state.constants.has_clusters:
        address = start + markers.in_block(machine(address - start), machine(rank.expr))
    state.assign(instruction, instruction.operands[0], Value(address, instruction, (source, rank)))
    return True


def _selp(state: State, instruction: Instruction) -> None:
    chosen, otherwise, condition = state.sources(instruction, 3)
    value = choose(condition.expr, chosen, otherwise)
    state.assign(instruction, instruction.operands[0], Value(value.expr, None, (chosen, otherwise, condition)))


def _setp(state: State, instruction: Instruction) -> bool:
    combination = next((op for op in ("and", "or", "xor") if op in instruction.modifiers), None)
    sources = state.sources(instruction, 3 if combination else 2)
    word = integers.word_of(instruction)
    left, right = (float_bits.compared(source.expr, word) for source in sources[:2])
    relation = partial(compare, instruction.modifiers[0], word=word)
    holds = messages.compared(relation, left, right) if state.options.messages else relation(left, right)
    if holds is None:
        return False
    holds = narrow_words.without_compiler_wraps(state, holds, instruction, sources)
    for destination, result in zip(memory.items(instruction.operands[0]), (holds, logic.negate(holds)), strict=False):
        if combination == "xor":
            result = logic.choose_condition(sources[2].expr, logic.negate(result), result)
        elif combination:
            result = (logic.all_of if combination == "and" else logic.any_of)([result, sources[2].expr])
        state.assign(instruction, destination, Value(result, instruction, tuple(sources)))
    return True


def _cp(state: State, instruction: Instruction) -> bool:
    if "async" not in instruction.modifiers:
        return False
    if "tensor" in instruction.modifiers:
        return tensor_maps.copy(state, instruction)
    if "bulk" in instruction.modifiers:
        copies.bulk_copy(state, instruction)
    else:
        copies.copy(state, instruction)
    return True


def _call(state: State, instruction: Instruction) -> None:
    """A call that could not be inlined."""
    callee = next((operand.name for operand in instruction.operands if isinstance(operand, Name)), None)
    if callee not in _HARMLESS_FUNCTIONS:
        what = "a function outside the module, or through a pointer,"
        what = demangled(callee) if callee and callee in state.module.functions else what
        state.obstruct(instruction, f"the call to {what} is not followed", may_write=True)
        memory.clobber_shared(state)
    for i, register in enumerate(_results(instruction)):
        state.assign(instruction, register, Value(state.lost((instruction, i))))


# A handler returns False for a form that it does not model.
_HANDLERS: dict[str, Callable[[State, Instruction], bool | None]] = {
    **dict.fromkeys(integers.SEMANTICS, _arithmetic),
    "mov": _mov,
    "cvta": _cvta,
    "mapa": _mapa,
    "selp": _selp,
    "setp": _setp,
    "shfl": collectives.shuffle,
    "elect": collectives.elect,
    "redux": collectives.across_warp,
    "vote": collectives.across_warp,
    **dict.fromkeys(("bar", "barrier"), collectives.across_block),
    "ld": memory.load,
    "ldu": memory.load,
    "st": memory.store,
    "atom": memory.atomic,
    "red": memory.atomic,
    "cp": _cp,
    "tensormap": tensor_maps.build,
    "ldmatrix": memory.matrix,
    "stmatrix": memory.matrix,
    "clusterlaunchcontrol": work_stealing.query,
    "call": _call,
}
