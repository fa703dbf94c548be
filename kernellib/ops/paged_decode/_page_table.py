"""The page table that `plan` is given: what makes it valid, and the tokens that it names."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor

# Token positions are int32 in the kernel, and its prefetch runs past the last one.
MAX_TOKENS = 2**30


class PageTable(NamedTuple):
    """On the host."""

    indptr: np.ndarray
    indices: np.ndarray
    last_page_len: np.ndarray

    def lengths(self, page_size: int) -> np.ndarray:
        pages = np.diff(self.indptr.astype(np.int64))
        return np.where(pages > 0, (pages - 1) * page_size + self.last_page_len, 0)

    def spans(self, page_size: int, window_left: int) -> np.ndarray:
        """For each request: where its pages start in `indices`, the first token that it attends to, and its length."""
        ends = self.lengths(page_size)
        firsts = np.zeros_like(ends) if window_left < 0 else np.maximum(ends - min(window_left, MAX_TOKENS) - 1, 0)
        return np.stack([self.indptr[:-1], firsts, ends], 1)

    def top_page(self) -> int:
        return int(self.indices[self.indptr[0] :].max(initial=-1))


def check_index_vector(name: str, tensor: Tensor) -> None:
    check_is_tensor(name, tensor)
    if tensor.dtype != torch.int32:
        raise ValueError(f"{name} has dtype {tensor.dtype}; expected torch.int32")
    if tensor.ndim != 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected one dimension")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; expected a CUDA device or the CPU")


def read_page_table(indptr: Tensor, indices: Tensor, last_page_len: Tensor, page_size: int) -> PageTable:
    """Check every value. Entries of `indices` that no request owns may hold anything."""
    for name, tensor in [("indptr", indptr), ("indices", indices), ("last_page_len", last_page_len)]:
        check_index_vector(name, tensor)
    if len(indptr) != len(last_page_len) + 1:
        raise ValueError(
            f"indptr has {len(indptr)} entries; expected one more than last_page_len's {len(last_page_len)}"
        )

    offsets = indptr.cpu().numpy()
    if offsets[0] < 0:
        raise ValueError(f"indptr[0] is {offsets[0]}; expected 0 or more")
    if (at := _first(offsets[1:] < offsets[:-1])) is not None:
        raise ValueError(f"indptr[{at + 1}] is {offsets[at + 1]}; expected at least the {offsets[at]} before it")
    if offsets[-1] > len(indices):
        raise ValueError(f"indices has {len(indices)} entries; expected at least indptr[-1] = {offsets[-1]}")

    table = PageTable(offsets, indices[: int(offsets[-1])].cpu().numpy(), last_page_len.cpu().numpy())
    if (at := _first(table.indices[offsets[0] :] < 0)) is not None:
        raise ValueError(f"indices[{offsets[0] + at}] is {table.indices[offsets[0] + at]}; expected a page, 0 or more")
    # Servers pad a batch with requests that have no page. Some give those a last page of 0 tokens, and some of 1.
    least = (offsets[1:] > offsets[:-1]).astype(np.int32)
    if (at := _first((table.last_page_len < least) | (table.last_page_len > page_size))) is not None:
        raise ValueError(
            f"last_page_len[{at}] is {table.last_page_len[at]}; expected {least[at]} to page_size = {page_size}"
        )
    lengths = table.lengths(page_size)
    if (at := _first(lengths > MAX_TOKENS)) is not None:
        raise ValueError(f"indptr gives request {at} {lengths[at]:,} tokens; expected at most {MAX_TOKENS:,}")
    return table


def _first(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None
