"""Which program touches what: the tiles of a launch on their tensors."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from kernellib import stepping
from kernellib.viz.drawing.indices import AxisNames
from kernellib.viz.explorers.tiles import explore_tiles
from kernellib.viz.fragments import Fragment

# A grid of up to 128 programs is listed whole. Of a larger one the last programs are listed too, since that is where
# tiles are cut short and offsets are largest.
_WHOLE_GRID, _FIRST, _LAST = 128, 48, 16


def tiles(
    case: Callable[..., object],
    /,
    kernel: Any = None,
    tensors: Sequence[str] | None = None,
    axes: AxisNames = None,
    programs: int | Iterable[Any] | None = None,
    **sizes: Any,
) -> Fragment:
    """Call `case(**sizes)` in Triton's interpreter, and show each program's tiles beside a map of all programs.

    Args:
        case: A function that makes its tensors and launches its kernels, as it would on a GPU.
        kernel: The launch to show, as for `stepping.record`. The default is the first.
        tensors: The names of the kernel's parameters to show. The default is all that it loads or stores.
        axes: The names of each tensor's dimensions, such as `{"keys_ptr": ("page", "token", "head", "channel")}`.
        programs: The programs to list, or how many from the first on. The default is a grid of up to 128 programs
            whole, and otherwise its first 48 and its last 16.
    """
    found = stepping.accesses(case, kernel, _FIRST if programs is None else programs, **sizes)
    if programs is None and (total := math.prod(found.grid)) > _FIRST:
        rest = stepping.accesses(case, kernel, range(_FIRST if total <= _WHOLE_GRID else total - _LAST, total), **sizes)
        found = replace(found, programs=found.programs + rest.programs, accesses=found.accesses + rest.accesses)
    return explore_tiles(found, tensors, axes)
