"""Work out what a launch leaves in a small integer tensor, by trying every program, iteration and thread.

Kernels build index tables for the next launch, which can be decided only if the table is known.
"""

import numpy as np

from kernellib.audit.analysis.execution.global_memory import element_word
from kernellib.audit.analysis.execution.results import MemoryAccess
from kernellib.audit.analysis.proof.evaluation import (
    Evaluator,
    all_points,
    count_points,
    distinct_threads,
    variables_in,
)
from kernellib.audit.analysis.symbolic.expression import Expr
from kernellib.audit.analysis.symbolic.logic import all_of
from kernellib.audit.analysis.symbolic.rewrite import machine
from kernellib.audit.analysis.symbolic.words import Word, cast, field
from kernellib.audit.model.ranges.varying import Varying

# A cell is one thread at one point, counted over all the stores to one storage. This many take some 50 ms.
_MAX_CELLS = 1 << 20


def stored_elements(access: MemoryAccess, word: Word) -> list[Expr]:
    """What a store writes, element by element. Empty if its values were not followed, or are parts of elements."""
    register_bits = access.instruction.types[-1].bits if access.stored else 0
    starts = range(0, register_bits - word.bits + 1, word.bits)
    return [
        cast(field(machine(register), start, word.bits), word) for register in access.stored or () for start in starts
    ]


def outcome(stores: list[MemoryAccess]) -> tuple[bool, bytes | None]:
    """Whether these stores, which are all those to one storage, write every element; and its contents if known."""
    tensor = stores[0].tensor
    if isinstance(tensor.storage.nbytes, Varying):
        return False, None
    word, n_elements = element_word(tensor), tensor.storage.nbytes // tensor.itemsize
    plain = all(store.operation == "store" and store.tensor.dtype == tensor.dtype for store in stores)
    if word is None or not plain or n_elements > _MAX_CELLS or tensor.storage.nbytes % tensor.itemsize:
        return False, None
    places: list[np.ndarray] = []
    values: list[np.ndarray | None] = []
    for store in stores:
        if not _enumerate(store, word, _MAX_CELLS // len(stores), places, values):
            return False, None
    positions = np.concatenate(places)
    if positions.size == 0 or positions.min() < 0 or positions.max() >= n_elements:
        return False, None
    complete = bool(np.bincount(positions, minlength=n_elements).all())
    known = [column for column in values if column is not None]
    if len(known) < len(values) or not (complete or tensor.storage.contents):
        return complete, None
    dtype = np.dtype(f"<{'i' if word.signed else 'u'}{tensor.itemsize}")
    elements = np.frombuffer(tensor.storage.contents or bytes(tensor.storage.nbytes), dtype).copy()
    stored = np.concatenate([column.astype(dtype) for column in known])
    elements[positions] = stored
    # Where two stores disagree, the order of the threads would decide.
    return complete, elements.tobytes() if np.array_equal(elements[positions], stored) else None


def _enumerate(
    store: MemoryAccess, word: Word, max_cells: int, places: list[np.ndarray], values: list[np.ndarray | None]
) -> bool:
    """Append the elements that a store hits and, if known, their values. False if the elements are not known."""
    tensor, elements = store.tensor, stored_elements(store, word)
    live, offset = machine(all_of([store.path, store.mask])), machine(store.offset)
    if not elements or any(atom.op != "symbol" for atom in variables_in([live, offset])):
        return False
    exact = all(atom.op == "symbol" for atom in variables_in(elements))
    exprs = [live, offset + (tensor.address - tensor.storage.address), *(elements if exact else ())]
    symbols, threads = variables_in(exprs), distinct_threads(exprs)
    if count_points(symbols) * len(threads) > max_cells:
        return False
    evaluate = Evaluator(all_points(symbols), threads)
    holds, offsets, *columns = np.broadcast_arrays(*map(evaluate, exprs))
    first = np.clip(offsets[holds != 0] // tensor.itemsize, -len(elements), _MAX_CELLS).astype(np.int64)
    places += [first + i for i in range(len(elements))]
    values += [column[holds != 0] for column in columns] if exact else [None]
    return True
