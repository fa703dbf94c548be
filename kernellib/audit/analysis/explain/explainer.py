"""Turn counterexamples and unproved conditions into findings that a person can read."""

from collections.abc import Sequence
from dataclasses import replace

from kernellib.audit.analysis.execution.results import UNBOUNDED, LoopBound, MemoryAccess, Pass, PureFunction, Value
from kernellib.audit.analysis.explain import blame, source_text
from kernellib.audit.analysis.geometry import storage_extent
from kernellib.audit.analysis.proof.replay import Replay
from kernellib.audit.analysis.proof.solver import Answer, is_unbounded
from kernellib.audit.analysis.symbolic import sizes, words
from kernellib.audit.analysis.symbolic.expression import Atom, Expr
from kernellib.audit.model.cells import short_place
from kernellib.audit.model.findings import Finding, Gap, Iteration, Kind, Landing, LoadedValue, Witness
from kernellib.audit.model.numerals import size_in_words
from kernellib.audit.model.ranges.launches import RangedLaunch, SuspectSize
from kernellib.audit.model.records import Launch, SourceLine
from kernellib.audit.ptx.slicing import is_float_arithmetic
from kernellib.audit.ptx.syntax import Instruction, Location

_MAX_LOADED_VALUES = 8
_NOUNS = {"load": "load from", "store": "store to", "atomic": "atomic update of"}
VERBS = {"load": "reads", "store": "writes", "atomic": "updates"}


def location_of(instruction: Instruction | None, launch: Launch) -> Location:
    return instruction.location if instruction and instruction.location else Location(launch.site)


def gap(launch: Launch, instruction: Instruction | None, reason: str, covered: str = "") -> Gap:
    source = location_of(instruction, launch).source
    return Gap(launch.kernel, source.file, source.line, reason, covered)


def name_of(access: MemoryAccess) -> str:
    return f"{_NOUNS[access.operation]} {access.tensor.name}"


def why_unproved(answer: Answer, launch: Launch) -> str:
    if answer.doubts:
        return describe_doubts(answer.doubts, launch)
    return "the solver found neither a proof nor a counterexample"


def describe_doubts(doubts: Sequence[Atom], launch: Launch) -> str:
    """Name the value of which too little is known. The one with the widest range is the likeliest cause."""
    atom = max(doubts, key=lambda doubt: doubt.high - doubt.low)
    if atom.op == "load":
        span = atom.data
        if is_unbounded(atom):
            return f"it depends on an index of unknown range, loaded from {span.name}"
        low, high = (n * span.step + span.offset for n in (span.low, span.high))
        return f"it depends on values loaded from {span.name}, known only to lie in {low:,}..{high:,}"
    origin = atom.data[0] if isinstance(atom.data, tuple) else atom.data
    if isinstance(origin, PureFunction):
        return "it depends on floating-point data"
    if isinstance(origin, str):
        return f"it depends on {origin}"
    if not isinstance(origin, Instruction):
        return "it depends on a loop whose variables have no closed form"
    source = location_of(origin, launch).source
    place = short_place(source.file, source.line)
    if is_float_arithmetic(origin):
        return f"it depends on floating-point data ({place})"
    if origin.opcode in ("ld", "atom", "cp") and "shared" not in origin.spaces[-1:] and atom.high < UNBOUNDED:
        return f"it depends on a value that the kernel itself may have written, or on float data ({place})"
    return f"it depends on the result of {origin.mnemonic} ({place}), which is not followed"


class Explainer:
    def __init__(self, launch: Launch, programs: tuple[Expr, ...]) -> None:
        self._launch, self._programs = launch, programs

    def rests_on_stray_load(self, access: MemoryAccess, replay: Replay) -> bool:
        """Whether the counterexample uses what an earlier load found outside its tensor, which could be anything."""
        for step, read in blame.reads((access.address, *access.controls), replay):
            start, end = storage_extent(read.tensor)
            if not start <= replay.machine(step.translate(read.offset)) < replay.machine(sizes.as_expression(end)):
                return True
        return False

    def access(self, kind: Kind, access: MemoryAccess, replay: Replay) -> Finding:
        """A finding whose line is the access itself."""
        location, landing = location_of(access.instruction, self._launch), self._landing(access, replay)
        witness = self.witness(replay, access.passes, (access.address, *access.controls))
        name, verb = access.tensor.name, VERBS[access.operation]
        message, advice = f"An unmasked lane {verb} {landing.description}.", ""
        if kind == "masked-lanes":
            message = f"Some lanes point outside {name}, but they are masked off and touch no memory."
        elif kind == "outside-view":
            message = f"An unmasked lane {verb} the storage of {name} outside the view that was passed."
            advice = f"Check that the kernel uses the shape and strides of {name}, {list(access.tensor.shape)}."
        elif kind == "out-of-bounds":
            advice = _bounds_advice(access, witness, landing)
        return Finding(
            kind,
            self._launch.kernel,
            location.source.file,
            location.source.line,
            message,
            advice,
            location.inlined_at,
            location.source,
            access.operation,
            name,
            witness,
            landing=landing,
        )

    def overflow(self, access: MemoryAccess, replay: Replay) -> Finding:
        finding = self.access("overflow", access, replay)
        assert finding.landing is not None
        runs, should_run = (
            all(read(c) for c in (access.path, access.mask)) for read in (replay.machine, replay.intended)
        )
        where = f"the {name_of(access)}"
        roots = (access.address, *access.controls)
        if runs and should_run:
            effect = f"{where} lands {finding.landing.description}"
        elif runs:
            effect = f"a lane of {where} that should be masked off is not, and lands {finding.landing.description}"
        else:
            effect = f"a lane of {where} that should be unmasked is masked off"
        overflow = blame.find_overflow(
            roots if runs == should_run else roots[1:], replay, [p.loop for p in access.passes]
        )
        return self._blamed(finding, overflow, effect)

    def loop_overflow(self, bound: LoopBound, replay: Replay) -> Finding:
        source = location_of(bound.branch, self._launch).source
        witness = self.witness(replay, bound.passes, bound.controls)
        finding = Finding("overflow", self._launch.kernel, source.file, source.line, "", witness=witness)
        outcome = "goes on when it should end" if replay.machine(bound.tested) else "ends too soon"
        overflow = blame.find_overflow(bound.controls, replay)
        return self._blamed(finding, overflow, f"the loop at {short_place(source.file, source.line)} {outcome}")

    def fragile(self, access: MemoryAccess, offset: Value, replay: Replay) -> Finding:
        location = location_of(offset.instruction or access.instruction, self._launch)
        return replace(
            self.access("fragile", access, replay),
            file=location.source.file,
            line=location.source.line,
            inlined_at=location.inlined_at,
            message=f"A 32-bit offset into {access.tensor.name} reaches {replay.intended(offset.expr):,}, "
            "and is right only because the compiled code reads it as unsigned.",
            advice="Unless it is unsigned in the source, widen it to int64: another compiler may read it as negative.",
        )

    def _refer_to_one_size(self, replay: Replay) -> None:
        """A launch that stands for many sizes has no findings of its own."""
        if isinstance(self._launch, RangedLaunch):
            raise SuspectSize(replay.machine(sizes.size()))

    def _blamed(self, finding: Finding, overflow: blame.Overflow | None, effect: str) -> Finding:
        if overflow is None:
            return replace(finding, message=f"Integer arithmetic wraps, so {effect}.", advice="Widen it to int64.")
        what = f"A value is narrowed to {overflow.word}" if overflow.narrowed else f"{overflow.word} arithmetic wraps"
        message, location = (
            f"{what}, so {effect}.",
            Location(SourceLine(finding.file, finding.line), finding.inlined_at),
        )
        if overflow.blamed is not None and overflow.blamed.location is not None:
            location = overflow.blamed.location
        source = location.source
        if overflow.displaced and (product := source_text.product_used_by(source)):
            source = product
        elif overflow.culprit and overflow.culprit.location and not overflow.culprit.location.exact:
            message += " The compiler kept no line for the operation, which may be further up."
        return replace(
            finding,
            file=source.file,
            line=source.line,
            inlined_at=location.inlined_at,
            message=message,
            advice=self._advice(overflow, source),
            arithmetic=_arithmetic(overflow),
        )

    def _advice(self, overflow: blame.Overflow, blamed: SourceLine) -> str:
        if overflow.narrowed:
            return f"Keep the value in a type wider than {overflow.word}."
        wider = "int64" if overflow.word.bits >= 32 else "int32"
        advice = f"Widen an operand to {wider} before this operation."
        if line := source_text.late_cast(blamed, location_of(overflow.reader, self._launch).source):
            return f"{advice} The cast on line {line} comes too late: the value has already wrapped."
        return f"{advice} A cast of its result comes too late."

    def _landing(self, access: MemoryAccess, replay: Replay) -> Landing:
        self._refer_to_one_size(replay)
        tensor, offset = access.tensor, replay.machine(access.offset)
        (start, end), nbytes = storage_extent(tensor), max(replay.machine(access.nbytes), 1)
        intended = replay.intended(access.offset)
        if offset < start:
            description = f"{size_in_words(start - offset)} before the start of {tensor.name}"
        elif offset + nbytes > end:
            description = f"{size_in_words(offset + nbytes - end)} past the end of {tensor.name}"
        else:
            description = f"inside {tensor.name}, at element {offset // tensor.itemsize:,}"
            description += f" and not {intended // tensor.itemsize:,}" * (intended != offset)
        if not replay.is_certain(access.offset):
            description += " (for one possible value of the data)"
        return Landing(
            offset, intended, tensor.itemsize, tensor.storage.nbytes, start <= offset <= end - nbytes, description
        )

    def witness(self, replay: Replay, passes: tuple[Pass, ...], roots: Sequence[Value]) -> Witness:
        self._refer_to_one_size(replay)
        x, y, z = (replay.machine(program) for program in self._programs)
        width, height, _ = self._launch.block
        thread = (replay.thread % width, replay.thread // width % height, replay.thread // (width * height))
        iterations = tuple(Iteration(p.loop, replay.machine(p.index)) for p in passes)
        loaded: dict[tuple[str, int], LoadedValue] = {}
        for step, read in blame.reads(roots, replay):
            first = replay.machine(step.translate(read.offset)) // read.tensor.itemsize
            source = location_of(step.value.instruction, self._launch).source
            parts = atom.args if (atom := words.packed(read.value)) else (read.value,)
            for i, part in enumerate(parts):
                value = LoadedValue(read.tensor.name, first + i, replay.machine(step.translate(part)), source)
                loaded.setdefault((value.tensor, value.element), value)
            if len(loaded) >= _MAX_LOADED_VALUES:
                break
        return Witness((x, y, z), thread, iterations, tuple(loaded.values()))


def _bounds_advice(access: MemoryAccess, witness: Witness, landing: Landing) -> str:
    negative = next((loaded for loaded in witness.loaded if loaded.value < 0), None)
    if negative is not None and landing.offset_bytes < 0:
        return f"{negative.tensor} holds {negative.value:,}. Mask the {access.operation} where that index is negative."
    if witness.loaded:
        index = witness.loaded[0].tensor
        return f"Check the values of {index} against the size of {access.tensor.name}, or mask the lanes outside it."
    # One mask on the flat offset would keep the lane inside the tensor, and let it spill into the next row.
    tensor = access.tensor
    return (
        f"Mask each index of the {name_of(access)} against the size of its own axis; the shape is {list(tensor.shape)}."
    )


def _arithmetic(overflow: blame.Overflow) -> str:
    wrapped = overflow.word.reduce(overflow.exact)
    if overflow.narrowed:
        return f"{overflow.exact:,} as {overflow.word} is {wrapped:,}"
    texts = [
        "{:,} x {:,}".format(*overflow.products[i]) if i in overflow.products else f"{value:,}"
        for i, value in enumerate(overflow.operands)
    ]
    values, formula = overflow.operands, None
    opcode = overflow.culprit.opcode if overflow.culprit else "add"
    if len(values) == 3 and opcode == "mad":
        formula = f"{values[0]:,} x {values[1]:,} + {texts[2]}"
    elif len(values) == 2 and opcode == "shl" and 0 <= values[1] < 64:
        formula = f"{texts[0]} x {1 << values[1]:,}"
    elif len(values) == 2 and values[0] + values[1] == overflow.exact:
        formula = " + ".join(sorted((text for text in texts if text != "0"), key=lambda text: " x " not in text))
    elif len(values) == 2 and opcode in ("mul", "sub"):
        formula = f"{texts[0]} x {texts[1]}" if opcode == "mul" else f"{texts[0]} - {texts[1]}"
    total = f"{overflow.exact:,}"
    return f"{total if formula in (None, total) else f'{formula} = {total}'}, wraps to {wrapped:,}"
