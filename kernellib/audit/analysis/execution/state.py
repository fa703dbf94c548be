"""What the instructions of one execution share: the launch, the memories and the place reached."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from kernellib.audit.analysis.execution.global_memory import GlobalMemory
from kernellib.audit.analysis.execution.messages import Expectations
from kernellib.audit.analysis.execution.parameters import LaunchConstants
from kernellib.audit.analysis.execution.paths import choose
from kernellib.audit.analysis.execution.results import (
    UNBOUNDED,
    Execution,
    MapFields,
    Moment,
    Obstacle,
    Pass,
    PureFunction,
    Value,
)
from kernellib.audit.analysis.execution.shared_memory import SharedMemory
from kernellib.audit.analysis.symbolic.expression import FALSE, TRUE, Atom, Expr, constant, unknown
from kernellib.audit.analysis.symbolic.logic import all_of, is_condition, negate, nonnegative
from kernellib.audit.analysis.symbolic.words import Word, note_literal
from kernellib.audit.model.records import SourceLine
from kernellib.audit.ptx.flow import Flow, Loop
from kernellib.audit.ptx.slicing import Slice
from kernellib.audit.ptx.syntax import Address, Immediate, Instruction, Module, Name, Operand, PtxError, Register
from kernellib.audit.ptx.triton_ir import Causes

# No access needs more, so an over-approximated value keeps no more.
_LARGEST_ALIGNMENT = 32


@dataclass(frozen=True)
class Options:
    followed_stores: frozenset[Instruction] = frozenset()
    final_ranges: Mapping[int, tuple[int, int]] = field(default_factory=dict)
    # Loops to step through pass by pass, where a summary was too coarse.
    unrolled: frozenset[Loop] = frozenset()
    # A value that crosses threads keeps only its bounds once it has more atoms than this.
    max_crossing_atoms: int = 96
    # Whether to count barriers, and to record the accesses to shared memory.
    instrumented: bool = False
    # Whether to follow every value that is stored, with floats as functions of what they were computed from.
    follows_floats: bool = False
    # Whether to mark every instruction and record even Triton's shared memory, which tells where a loaded value goes.
    for_uses: bool = False
    # What the loads find that take a message from another warp.
    messages: Expectations = field(default_factory=dict)


class State:
    def __init__(
        self, module: Module, constants: LaunchConstants, flow: Flow, slice_: Slice, options: Options, deadline: float
    ) -> None:
        self.module, self.constants, self.slice, self.options = module, constants, slice_, options
        self.deadline = deadline
        self.result = Execution(constants.programs, flow)
        self.global_memory = GlobalMemory(options.final_ranges, constants.tensors)
        self.shared_memory = SharedMemory(constants.n_threads)
        # Tensor maps by address: those published, and those being filled in, with the path that set each field.
        self.maps: dict[Expr, MapFields] = {}
        self.map_drafts: dict[Expr, dict[tuple[str, int], tuple[Value, Expr]]] = {}
        self.registers: dict[str, Value] = {}
        self.path: Expr = TRUE
        self.controls: tuple[Value, ...] = ()
        self.passes: tuple[Pass, ...] = ()
        # The placeholders of the enclosing loops, while their variables are still being solved.
        self.placeholders: frozenset[Atom] = frozenset()
        self.moment: Moment | None = None
        self.n_executed = 0
        # None unless Triton compiled the kernel.
        self.causes: Causes | None = None
        # The line and the width of each of their narrowings that was found in the PTX.
        self.examined: set[tuple[SourceLine | None, int]] = set()

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError

    def invent(self, origin: Hashable, low: int, high: int, zeros: int = 0, thread: Expr | None = None) -> Expr:
        """A value that may differ in every thread and iteration, and that has `zeros` trailing zero bits.

        If `thread` is given, threads that agree in that expression agree in the value.
        """
        instance = (thread or self.constants.thread, *(p.index for p in self.passes))
        unit = min(1 << zeros, _LARGEST_ALIGNMENT)
        return unknown(origin, instance, -(-low // unit), high // unit) * unit

    def data(self, origin: Hashable, bits: int) -> Expr:
        """Any word that no integer arithmetic of the kernel produced, such as a float."""
        if bits == 1:
            return nonnegative(self.invent(origin, -1, 0))
        word = Word(bits or 64, signed=True)
        return self.invent(origin, word.low, word.high)

    def function_of(self, function: PureFunction, arguments: tuple[Expr, ...], bits: int) -> Expr:
        """A word of which only this is known: it is the same wherever the arguments are."""
        if bits == 1:
            return nonnegative(unknown(function, arguments, -1, 0))
        word = Word(bits or 64, signed=True)
        return unknown(function, arguments, word.low, word.high)

    def lost(self, origin: Hashable) -> Expr:
        """An integer that could not be followed. It may already have wrapped, so it is not known to fit a word."""
        return self.invent(origin, -UNBOUNDED, UNBOUNDED)

    def value(self, operand: Operand, instruction: Instruction, bits: int = 64) -> Value:
        if isinstance(operand, Register):
            value = self.registers.get(operand.name) or self._undefined(operand)
            if bits == 1 and not is_condition(value.expr):
                value = Value(nonnegative(value.expr - 1), None, (value,))
            return Value(negate(value.expr), None, (value,)) if operand.negated else value
        if isinstance(operand, Immediate):
            if bits == 1:
                return Value(TRUE if operand.value else FALSE)
            literal = Word(bits, signed=True).reduce(operand.value)
            note_literal(literal)
            return Value(constant(literal))
        if isinstance(operand, Name):
            return Value(self.constants.names.get(operand.name) or self.data(operand.name, 64))
        if isinstance(operand, Address):
            base = self.value(operand.base, instruction)
            return Value(base.expr + operand.offset, None, (base,)) if operand.offset else base
        raise PtxError(f"{instruction.mnemonic} takes no list of operands there", instruction.ptx_line)

    def sources(self, instruction: Instruction, count: int) -> list[Value]:
        if len(instruction.operands) < count + 1 or not instruction.types:
            raise PtxError(f"{instruction.mnemonic} needs a type and {count + 1} operands", instruction.ptx_line)
        bits = instruction.types[-1].bits
        widths = [bits, 32 if instruction.opcode in ("shl", "shr") else bits, bits, bits]
        if "wide" in instruction.modifiers:
            widths[2] = 2 * bits
        if instruction.opcode in ("selp", "setp"):
            widths[2] = 1
        return [self.value(instruction.operands[1 + i], instruction, widths[i]) for i in range(count)]

    def _undefined(self, register: Register) -> Value:
        special = self.constants.special_registers.get(register.name)
        return Value(special or self.data(register.name, register.bits or 32))

    def predicate(self, instruction: Instruction) -> Value:
        return self.value(instruction.guard, instruction, 1) if instruction.guard else Value(TRUE)

    def assign(self, instruction: Instruction, register: Operand, value: Value) -> None:
        if not isinstance(register, Register):
            raise PtxError(f"the result of {instruction.mnemonic} must be a register", instruction.ptx_line)
        if instruction.guard is not None:
            predicate = self.predicate(instruction)
            before = self.registers.get(register.name)
            if before is None:
                # A reduction loads partial results into its first lanes, and never uses what the others hold.
                is_partial = instruction.opcode == "ld" and instruction.spaces == ("shared",)
                before = value if is_partial else Value(self.data((instruction, register), register.bits))
            value = choose(predicate.expr, value, before)
            value = Value(value.expr, None, (value, predicate))
        self.registers[register.name] = value

    def obstruct(self, instruction: Instruction, reason: str, *, may_write: bool, condition: Expr = TRUE) -> None:
        path = all_of([self.path, self.predicate(instruction).expr, condition])
        if path is not FALSE:
            self.result.obstacles.append(Obstacle(instruction, path, reason, may_write))
            if may_write:
                self.global_memory.note_write(None)
