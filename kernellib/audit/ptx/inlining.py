"""Put the bodies of device functions in place of the calls to them."""

import itertools
from dataclasses import dataclass, field, replace
from functools import lru_cache

from kernellib.audit.ptx.syntax import (
    Address,
    Function,
    Group,
    Instruction,
    Location,
    Module,
    Name,
    Operand,
    Register,
)
from kernellib.audit.ptx.warp_groups import with_barriers_lined_up

# Calls beyond this are left as they are, which bounds the cost of functions that each call the next twice.
_MAX_INSTRUCTIONS = 200_000
_MAX_DEPTH = 32


@lru_cache(maxsize=512)
def inline_calls(module: Module, kernel: Function) -> Function:
    """The kernel as one body, in which the barriers of specialised warps are lined up."""
    return with_barriers_lined_up(_inlined(module, kernel))


def _inlined(module: Module, kernel: Function) -> Function:
    """Recursive, indirect and external calls stay. Arguments and results become moves between registers."""
    if not any(instruction.opcode == "call" for instruction in kernel.instructions):
        return kernel
    inliner = _Inliner(module, kernel)
    inliner.emit(kernel, _Context("", {}, (kernel.name,), None))
    return replace(kernel, instructions=tuple(inliner.instructions), labels=inliner.labels)


@dataclass(frozen=True)
class _Context:
    suffix: str
    # The caller's name for each of the function's parameters and results.
    bound: dict[str, str]
    stack: tuple[str, ...]
    call_site: Location | None


@dataclass
class _Inliner:
    module: Module
    kernel: Function
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    # The width last stored at each offset of each argument or result.
    slots: dict[str, int] = field(default_factory=dict)
    numbers: "itertools.count[int]" = field(default_factory=itertools.count)

    def emit(self, function: Function, context: _Context) -> None:
        labels_at: dict[int, list[str]] = {}
        for label, position in function.labels.items():
            labels_at.setdefault(position, []).append(label + context.suffix)
        end = f"end{context.suffix}#"
        labels_at.setdefault(len(function.instructions), []).append(end)
        for position, original in enumerate([*function.instructions, None]):
            self.labels.update(dict.fromkeys(labels_at.get(position, ()), len(self.instructions)))
            if original is None:
                break
            instruction = _renamed(original, function, context)
            if instruction.opcode == "ret" and context.suffix:
                self.instructions.append(replace(instruction, opcode="bra", modifiers=(), operands=(Name(end),)))
            elif instruction.opcode != "call" or not self._inline(instruction, context):
                self.instructions += self._as_moves(instruction, context) or [instruction]

    def _inline(self, call: Instruction, context: _Context) -> bool:
        position = next((i for i, operand in enumerate(call.operands) if isinstance(operand, Name)), None)
        callee = None if position is None else self.module.functions.get(getattr(call.operands[position], "name", ""))
        if callee is None or callee.is_entry or callee.name in context.stack or call.guard is not None:
            return False
        passed = [item for operand in call.operands if isinstance(operand, Group) for item in operand.items]
        declared = (*callee.results, *callee.parameters)
        too_large = len(self.instructions) > _MAX_INSTRUCTIONS or len(context.stack) > _MAX_DEPTH
        if too_large or len(passed) != len(declared) or not all(isinstance(item, Name) for item in passed):
            return False
        names = [item.name + context.suffix for item in passed if isinstance(item, Name)]
        bound = {variable.name: name for variable, name in zip(declared, names, strict=True)}
        self.emit(callee, _Context(f"#call{next(self.numbers)}", bound, (*context.stack, callee.name), call.location))
        return True

    def _as_moves(self, instruction: Instruction, context: _Context) -> list[Instruction]:
        """Empty unless this is an `ld.param` or `st.param` of a call's argument or result."""
        stores = instruction.opcode == "st"
        if instruction.spaces != ("param",) or instruction.opcode not in ("ld", "st") or len(instruction.operands) != 2:
            return []
        address, data = instruction.operands if stores else instruction.operands[::-1]
        if not (isinstance(address, Address) and isinstance(address.base, Name) and instruction.types):
            return []
        name, type_ = address.base.name, instruction.types[-1]
        if any(parameter.name == name for parameter in self.kernel.parameters):
            return []
        moves = []
        for i, item in enumerate(data.items if isinstance(data, Group) else (data,)):
            slot = f"{context.bound.get(name, name + context.suffix)}+{address.offset + i * type_.bits // 8}"
            register, modifiers = Register(slot, type_.bits), (f"b{type_.bits}",)
            if stores:
                self.slots[slot] = type_.bits
                moves.append(replace(instruction, opcode="mov", modifiers=modifiers, operands=(register, item)))
            elif self.slots.get(slot, 0) < type_.bits:
                return []
            elif isinstance(item, Register) and item.bits > type_.bits:
                sign = "s" if type_.kind == "s" else "u"
                extension = (f"{sign}{item.bits}", f"{sign}{type_.bits}")
                moves.append(replace(instruction, opcode="cvt", modifiers=extension, operands=(item, register)))
            else:
                moves.append(replace(instruction, opcode="mov", modifiers=modifiers, operands=(item, register)))
        return moves


def _renamed(instruction: Instruction, function: Function, context: _Context) -> Instruction:
    if not context.suffix:
        return instruction

    def register(operand: Register) -> Register:
        return replace(operand, name=operand.name + context.suffix) if operand.bits else operand

    def rename(operand: Operand) -> Operand:
        if isinstance(operand, Group):
            return Group(tuple(map(rename, operand.items)))
        if isinstance(operand, Address):
            return Address(rename(operand.base), operand.offset)
        if isinstance(operand, Name) and operand.name in function.labels:
            return Name(operand.name + context.suffix)
        return register(operand) if isinstance(operand, Register) else operand

    location = instruction.location
    if site := context.call_site:
        callers = (site.source, *site.inlined_at)
        location = replace(location, inlined_at=(*location.inlined_at, *callers)) if location else site
    guard = instruction.guard and register(instruction.guard)
    return replace(instruction, operands=tuple(map(rename, instruction.operands)), guard=guard, location=location)
