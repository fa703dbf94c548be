"""Reductions and scans with a combining function of the kernel's own, on whole tiles at a time.

The interpreter calls such a function once for each element, which takes seconds for one tile.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from kernellib.stepping._language import Language, TileAsCondition

Arrays = list[np.ndarray]


def reduce_tiles(language: Language, reduction: Any, tiles: tuple[Any, ...]) -> list[Any]:
    axis, combine = reduction.axis, _combiner(language, reduction, tiles)
    arrays = [tile.handle.data.ravel() if axis is None else np.moveaxis(tile.handle.data, axis, 0) for tile in tiles]
    while len(arrays[0]) > 1:
        arrays = combine([each[0::2] for each in arrays], [each[1::2] for each in arrays])
    results: list[Any] = [each[0] for each in arrays]
    if reduction.keep_dims:
        axes = tuple(range(len(tiles[0].shape))) if axis is None else axis
        results = [np.expand_dims(each, axes) for each in results]
    return [reduction.to_tensor(each, tile.dtype) for each, tile in zip(results, tiles, strict=True)]


def scan_tiles(language: Language, scan: Any, tiles: tuple[Any, ...]) -> list[Any]:
    combine = _combiner(language, scan, tiles)
    arrays = [np.moveaxis(tile.handle.data, scan.axis, 0) for tile in tiles]
    distance = 1
    while distance < len(arrays[0]):
        # Triton's tiles have a power of two of elements, so the lanes that need no partner take one too.
        combined = combine([np.roll(each, distance, 0) for each in arrays], arrays)
        arrays = [np.concatenate([old[:distance], new[distance:]]) for old, new in zip(arrays, combined, strict=True)]
        distance *= 2
    return [scan.to_tensor(np.moveaxis(it, 0, scan.axis), tile.dtype) for it, tile in zip(arrays, tiles, strict=True)]


def _combiner(language: Language, operation: Any, tiles: tuple[Any, ...]) -> Callable[[Arrays, Arrays], Arrays]:
    dtypes = [tile.dtype for tile in tiles]

    def call(arrays: Arrays) -> Arrays:
        operands = [
            tl.tensor(TensorHandle(each, dtype), tl.block_type(dtype, [each.size]) if each.size > 1 else dtype)
            for each, dtype in zip(arrays, dtypes * 2, strict=True)
        ]
        outcome = language.call(operation.combine_fn, *operands)
        results = outcome if isinstance(outcome, tuple | tl.tuple) else (outcome,)
        return [
            np.broadcast_to(language.assigned(each).to(dtype).handle.data, arrays[0].shape)
            for each, dtype in zip(results, dtypes, strict=True)
        ]

    def combine(left: Arrays, right: Arrays) -> Arrays:
        arrays = [each.ravel() for each in (*left, *right)]
        reports, language.reports = language.reports, False
        try:
            results = call(arrays)
        except TileAsCondition:
            # The function is written for scalars, and branches on them.
            lanes = [call([each[lane : lane + 1] for each in arrays]) for lane in range(arrays[0].size)]
            results = [np.concatenate(each) for each in zip(*lanes, strict=True)]
        finally:
            language.reports = reports
        return [each.reshape(left[0].shape) for each in results]

    return combine
