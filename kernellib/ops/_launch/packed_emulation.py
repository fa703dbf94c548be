"""The instructions of `ops/_packed.py` in numpy, for Triton's interpreter, which runs no inline PTX."""

from collections.abc import Callable

import numpy as np
import torch

from kernellib.ops import _packed


def _permute(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    source = high.astype(np.uint64) << 32 | low
    result = np.zeros_like(low)
    for position in range(4):
        nibble = selector >> 4 * position & 15
        byte = (source >> 8 * (nibble & 7) & 0xFF).astype(np.uint32)
        result |= np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


def _fma_halves(*words: np.ndarray) -> np.ndarray:
    a, b, c = (each.view(np.float16).astype(np.float64) for each in words)
    return (a * b + c).astype(np.float16).view(np.uint32)


def _widen_e4m3(words: np.ndarray) -> np.ndarray:
    return (
        torch.from_numpy(words.astype(np.uint16).view(np.uint8))
        .view(torch.float8_e4m3fn)
        .half()
        .numpy()
        .view(np.uint32)
    )


INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    _packed.COPY.value: np.copy,
    _packed.CHOOSE_BITS.value: lambda mask, where_set, where_clear: mask & where_set | ~mask & where_clear,
    _packed.PERMUTE.value: _permute,
    _packed.FMA_HALVES.value: _fma_halves,
    _packed.WIDEN_E4M3.value: _widen_e4m3,
}
