"""Which tensor an address belongs to, and what a load from it yields."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from kernellib.audit.analysis.execution.pointer_tables import PointerTables
from kernellib.audit.analysis.symbolic import contents
from kernellib.audit.analysis.symbolic.arithmetic import divide, multiply
from kernellib.audit.analysis.symbolic.derived import Elements
from kernellib.audit.analysis.symbolic.expression import TRUE, WRAP, Atom, Expr, atoms_in, remembered
from kernellib.audit.analysis.symbolic.logic import all_of, negate
from kernellib.audit.analysis.symbolic.sizes import as_expression
from kernellib.audit.analysis.symbolic.words import Word, cast, pack
from kernellib.audit.model.ranges.launches import VaryingProgression
from kernellib.audit.model.ranges.varying import Varying
from kernellib.audit.model.records import TensorArgument, ValueRange
from kernellib.audit.model.written import NOTE_BYTES

# Enough for a table of a thousand tensors, whose choices form a balanced tree.
_MAX_POINTER_CHOICES = 12


def element_word(tensor: TensorArgument) -> Word | None:
    """None unless the tensor holds integers."""
    dtype = tensor.dtype.removeprefix("torch.")
    if dtype == "bool" or dtype.startswith(("int", "uint")):
        return Word(8 * tensor.itemsize, signed=dtype.startswith("int"))
    return None


def initial_range(tensor: TensorArgument) -> tuple[int, int] | None:
    """Bounds on what the tensor's storage holds when the kernel starts."""
    word, storage = element_word(tensor), tensor.storage
    if word is not None and storage.contents:
        elements = _elements(tensor, word).elements
        return int(elements.min()), int(elements.max())
    if word is not None and storage.values is not None and storage.values.itemsize == tensor.itemsize:
        return storage.values.low, storage.values.high
    return None


def targets(address: Expr, depth: int = 0) -> Iterator[tuple[Expr, TensorArgument | str | None, Expr]]:
    """Each `(condition, target, offset)` that the address may be. A target is a tensor, a state space or unknown."""
    pointers = [(atom, c) for atom, c in address.terms if atom.op == "pointer"]
    if len(pointers) == 1 and pointers[0][1] == 1:
        pointer = pointers[0][0]
        offset = address - pointer.expr
        if not offset.uses & WRAP:
            offset = cast(offset, Word(64, signed=True))
        if not any(_chooses_pointer(atom) for atom, _ in offset.terms):
            yield TRUE, pointer.data if isinstance(pointer.data, str) else pointer.data.tensor, offset
            return
    choice = next((atom for atom, c in address.terms if c == 1 and _chooses_pointer(atom)), None)
    if choice is None or depth == _MAX_POINTER_CHOICES:
        yield TRUE, None, address
        return
    condition, chosen, otherwise = choice.args
    for holds, branch in ((condition, chosen), (negate(condition), otherwise)):
        for inner, target, offset in targets(address - choice.expr + branch, depth + 1):
            yield all_of([holds, inner]), target, offset


def _chooses_pointer(atom: Atom) -> bool:
    if atom.op != "select":
        return False
    return any(inner.op == "pointer" for inner in atoms_in(atom.args[1:], lambda inner: inner.op == "select"))


class GlobalMemory:
    """Programs are taken not to race, so a load that no store of its own program precedes sees the initial contents."""

    def __init__(self, final_ranges: Mapping[int, tuple[int, int]], tensors: Sequence[TensorArgument] = ()) -> None:
        self._tables = PointerTables(tensors)
        self._derived = Elements(tensors, self._tables.lookup)
        # Bounds on a storage's integers at any time during the launch, from an earlier execution of it.
        self._final_ranges = final_ranges
        self.written: set[int | None] = set()
        self.reread: set[int] = set()

    def note_write(self, tensor: TensorArgument | None) -> None:
        """None stands for any storage."""
        self.written.add(None if tensor is None else tensor.storage.address)

    def is_unchanged(self, tensor: TensorArgument) -> bool:
        return self.written.isdisjoint((tensor.storage.address, None))

    def read(self, tensor: TensorArgument, offset: Expr, nbytes: int, invent: Callable[[int, int, int], Expr]) -> Expr:
        """A value congruent to the bytes at `offset`. `invent(part, low, high)` makes one that is only bounded."""
        word, anything = element_word(tensor), Word(8 * nbytes, signed=True)
        position = offset + (tensor.address - tensor.storage.address)
        if word is None and self.is_unchanged(tensor) and (note := _note_at(tensor, position, nbytes)):
            return note
        # Narrower than an element is fine at the element's start: compilers load only the half that they use.
        if word is None or (nbytes < tensor.itemsize and 1 << min(position.zeros, 8) < tensor.itemsize):
            return invent(0, anything.low, anything.high)
        first = divide(position, tensor.itemsize)
        parts = [
            self._element(tensor, word, first + i) or invent(i, *self._bounds(tensor, word))
            for i in range(max(1, nbytes // tensor.itemsize))
        ]
        return parts[0] if len(parts) == 1 else pack(parts, word.bits)

    def _bounds(self, tensor: TensorArgument, word: Word) -> tuple[int, int]:
        self.reread.add(tensor.storage.address)
        return self._final_ranges.get(tensor.storage.address, (word.low, word.high))

    def _element(self, tensor: TensorArgument, word: Word, index: Expr) -> Expr | None:
        storage = tensor.storage
        if not self.is_unchanged(tensor):
            return None
        if storage.contents is not None and len(storage.contents) >= tensor.itemsize:
            return self._tables.lookup(_elements(tensor, word), index)
        if storage.derivation is not None:
            return self._derived.at(storage.derivation, index)
        values = storage.values
        if (
            values is None
            or values.itemsize != tensor.itemsize
            or not word.low <= values.low <= values.high <= word.high
        ):
            high = 1 if tensor.dtype.endswith("bool") else word.high
            values = ValueRange(word.low, high, tensor.itemsize, attained=False)
        if isinstance(values, VaryingProgression):
            return multiply(index, as_expression(values.difference)) + as_expression(values.first)
        if values.ordered:
            return index * values.step + values.low
        step = max(values.step, 1)
        low, offset = divmod(values.low, step)
        high = (values.high - offset) // step
        length = 0 if isinstance(storage.nbytes, Varying) else storage.nbytes // tensor.itemsize
        span = contents.Span(tensor.name, low, high, step, offset, values.attained, values.distinct, length)
        return contents.load(remembered((storage.address, word), lambda: span), index) * step + offset


def _note_at(tensor: TensorArgument, position: Expr, nbytes: int) -> Expr | None:
    notes = tensor.storage.written and tensor.storage.written.notes
    if not notes or nbytes != NOTE_BYTES or 1 << min((position - notes.start).zeros, 8) < NOTE_BYTES:
        return None
    if not position.within(notes.start, notes.start + len(notes.data) - NOTE_BYTES):
        return None
    words = remembered(notes, lambda: contents.Contents(tensor.name, np.frombuffer(notes.data, "<i4")))
    return contents.lookup(words, divide(position - notes.start, NOTE_BYTES))


def _elements(tensor: TensorArgument, word: Word) -> contents.Contents:
    def decode() -> contents.Contents:
        data = tensor.storage.contents or b""
        dtype = f"<{'i' if word.signed else 'u'}{tensor.itemsize}"
        return contents.Contents(tensor.name, np.frombuffer(data, dtype, len(data) // tensor.itemsize))

    return remembered(("contents", tensor.storage.address, word), decode)
