"""Reads a tensor map from the bytes that the hardware reads, as CuTe DSL's host code writes them into a parameter.

NVIDIA does not document this layout. It is that of the code which CuTe DSL generates, and a test holds it to the
installed release. A map with any bit set whose meaning is not known here is not read.
"""

from kernellib.audit.analysis.execution.parameters import LaunchConstants
from kernellib.audit.analysis.symbolic.expression import Expr
from kernellib.audit.analysis.symbolic.words import Word
from kernellib.audit.model.records import TensorMap

# The second half of a map's 128 bytes is not used by a tiled copy.
_USED_BYTES = 64
_MAX_RANK = 5
# By the code of the element type. The types after these are narrower than a byte.
_ITEMSIZES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2)
_STRIDE_UNIT = 16
# Each field has its first bit, its width and its number of entries.
_FIELDS = {
    "address": (0, 64, 1),
    "tiled": (64, 4, 1),
    "last axis": (68, 3, 1),
    "type": (71, 4, 1),
    "swizzle": (77, 2, 1),
    # The value that fills a clipped box, rounding to tf32, the size of L2's reads, and the swizzle's unit.
    "data": (79, 6, 1),
    "is large": (85, 1, 1),
    "stride": (96, 32, _MAX_RANK - 1),
    "top of stride": (224, 4, _MAX_RANK - 1),
    "last index": (256, 32, _MAX_RANK),
    "last index in box": (440, 8, _MAX_RANK),
}
_TILED = 2
_KNOWN_BITS = sum(((1 << width * count) - 1) << first for first, width, count in _FIELDS.values())


def in_parameters(constants: LaunchConstants, place: Expr) -> TensorMap | None:
    """The map at this address among the parameters. Its `parameter` is not filled in."""
    parts = [constants.parameter(place + start, Word(32, signed=False)) for start in range(0, _USED_BYTES, 4)]
    numbers = [part.constant for part in parts if part is not None and part.is_constant]
    if len(numbers) < len(parts) or max(numbers) >> 32:
        return None
    return _decode(sum(number << 32 * i for i, number in enumerate(numbers)))


def _decode(bits: int) -> TensorMap | None:
    fields = {
        name: [bits >> first + i * width & (1 << width) - 1 for i in range(count)]
        for name, (first, width, count) in _FIELDS.items()
    }
    rank, (code,) = fields["last axis"][0] + 1, fields["type"]
    if bits & ~_KNOWN_BITS or fields["tiled"] != [_TILED] or rank > _MAX_RANK or code >= len(_ITEMSIZES):
        return None
    strides = [
        (top << 32 | low) * _STRIDE_UNIT for low, top in zip(fields["stride"], fields["top of stride"], strict=True)
    ]
    shape, box = (tuple(last + 1 for last in fields[name][:rank]) for name in ("last index", "last index in box"))
    (swizzle,) = fields["swizzle"]
    if swizzle and box[0] * _ITEMSIZES[code] != 16 << swizzle:
        # Such a box is not one run of bytes in shared memory.
        return None
    return TensorMap(-1, _ITEMSIZES[code], shape, tuple(strides[: rank - 1]), box)
