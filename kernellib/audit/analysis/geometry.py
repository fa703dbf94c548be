"""Where a tensor's bytes lie. Offsets count bytes from the start of the view."""

from kernellib.audit.analysis.symbolic.arithmetic import modulo
from kernellib.audit.analysis.symbolic.expression import FALSE, Expr
from kernellib.audit.analysis.symbolic.logic import any_of, at_least, less
from kernellib.audit.analysis.symbolic.sizes import as_expression
from kernellib.audit.model.records import TensorArgument


def storage_extent(tensor: TensorArgument) -> tuple[int, int]:
    """The first offset inside the storage, and the first after it."""
    start = tensor.storage.address - tensor.address
    return start, start + tensor.storage.nbytes


def view_extent(tensor: TensorArgument) -> tuple[int, int]:
    """From the view's lowest element to just after its highest. Gaps between its rows count as inside."""
    if 0 in tensor.shape:
        return 0, 0
    reaches = [(size - 1) * stride * tensor.itemsize for size, stride in zip(tensor.shape, tensor.strides, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + tensor.itemsize


def in_a_gap(offset: Expr, nbytes: Expr, tensor: TensorArgument) -> Expr:
    """Of an access within the view's extent: that it touches an element which the view's strides step over.

    If the view's axes interleave, or it has a negative stride, its gaps are not worked out.
    """
    axes = sorted(
        (stride, size) for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size > 1 and stride
    )
    reach, periods = 1, []
    for stride, size in axes:
        if stride < reach:
            return FALSE
        periods.append((stride * tensor.itemsize, reach * tensor.itemsize))
        reach += (size - 1) * stride
    ways = []
    for period, filled in reversed(periods):
        offset = modulo(offset, period)
        ways += [at_least(offset + nbytes, filled + 1)] if filled < period else []
    return any_of(ways)


def ways_out(offset: Expr, nbytes: Expr, extent: tuple[int, int]) -> tuple[Expr, Expr]:
    """The conditions that an access ends after the extent, and that it starts before it."""
    return at_least(offset + nbytes, as_expression(extent[1]) + 1), less(offset, extent[0])
