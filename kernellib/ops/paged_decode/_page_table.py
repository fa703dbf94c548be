"""The page table that `plan` is given: what makes it valid, and the tokens that it names."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor

# Token positions are int32 in the kernel, and its prefetch runs past the last one.
MAX_TOKENS = 2**30


class PageTable(NamedTuple):
    """The requests' part of it, on the host."""

    indptr: np.ndarray
    last_page_len: np.ndarray

    @property
    def entries(self) -> int:
        """Those of `indices` up to the last that a request owns."""
        return int(self.indptr[-1])

    def lengths(self, page_size: int) -> np.ndarray:
        pages = np.subtract(self.indptr[1:], self.indptr[:-1], dtype=np.int64)
        # Without a page, that is at most 0.
        return np.maximum((pages - 1) * page_size + self.last_page_len, 0)

    def spans(self, page_size: int, window_left: int) -> np.ndarray:
        """For each request: where its pages start in `indices`, the first token that it attends to, and its length."""
        spans = np.zeros((3, len(self.last_page_len)), np.int64)
        spans[0], spans[2] = self.indptr[:-1], self.lengths(page_size)
        if window_left >= 0:
            spans[1] = np.maximum(spans[2] - min(window_left, MAX_TOKENS) - 1, 0)
        return spans.T


def check_index_vector(name: str, tensor: Tensor) -> None:
    check_is_tensor(name, tensor)
    if tensor.dtype != torch.int32:
        raise ValueError(f"{name} has dtype {tensor.dtype}; expected torch.int32")
    if tensor.ndim != 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected one dimension")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; expected a CUDA device or the CPU")


def read_page_table(indptr: Tensor, indices: Tensor, last_page_len: Tensor, page_size: int) -> PageTable:
    """Check every value but the pages, which `PageReader` checks."""
    for name, tensor in [("indptr", indptr), ("indices", indices), ("last_page_len", last_page_len)]:
        check_index_vector(name, tensor)
    # These are copies, since on the CPU the arguments may be parts of the buffers that a plan fills.
    offsets, last = indptr.cpu().numpy().copy(), last_page_len.cpu().numpy().copy()
    if len(offsets) != len(last) + 1:
        raise ValueError(f"indptr has {len(offsets)} entries; expected one more than last_page_len's {len(last)}")

    start, end, entries = int(offsets[0]), int(offsets[-1]), indices.shape[0]
    if start < 0:
        raise ValueError(f"indptr[0] is {start}; expected 0 or more")
    if (at := _first(offsets[1:] < offsets[:-1])) is not None:
        raise ValueError(f"indptr[{at + 1}] is {offsets[at + 1]}; expected at least the {offsets[at]} before it")
    if end > entries:
        raise ValueError(f"indices has {entries} entries; expected at least indptr[-1] = {end}")

    table = PageTable(offsets, last)
    # Servers pad a batch with requests that have no page. Some give those a last page of 0 tokens, and some of 1.
    has_page = offsets[1:] > offsets[:-1]
    if (at := _first((last < has_page) | (last > page_size))) is not None:
        raise ValueError(f"last_page_len[{at}] is {last[at]}; expected {int(has_page[at])} to page_size = {page_size}")
    if (end - start) * page_size > MAX_TOKENS and (at := _first(table.lengths(page_size) > MAX_TOKENS)) is not None:
        tokens = table.lengths(page_size)[at]
        raise ValueError(f"indptr gives request {at} {tokens:,} tokens; expected at most {MAX_TOKENS:,}")
    return table


class PageReader:
    """Brings the pages to the host through pinned memory, so that `plan` can work while they travel."""

    def __init__(self) -> None:
        self._pinned: Tensor | None = None

    def start(self, owned: Tensor) -> Callable[[int], int]:
        """`owned` ends with the last request's pages. The result is `top_page` for those from a given entry on."""
        if not owned.is_cuda:
            return lambda first: _top_page(owned.numpy(), first)
        if self._pinned is None or self._pinned.shape[0] < owned.shape[0]:
            with torch.inference_mode(False):
                self._pinned = torch.empty(2 * owned.shape[0], dtype=torch.int32, device="cpu", pin_memory=True)
        pages = self._pinned[: owned.shape[0]].copy_(owned, non_blocking=True)

        def finish(first: int) -> int:
            torch.accelerator.current_stream(owned.device.index).synchronize()
            return _top_page(pages.numpy(), first)

        return finish


def _top_page(pages: np.ndarray, first: int) -> int:
    """Entries that no request owns may hold anything."""
    # Read as unsigned, a negative page is the highest, so one pass finds both.
    top_page = int(np.maximum.reduce(pages[first:].view(np.uint32))) if first < len(pages) else -1
    if top_page >= 2**31:
        at = first + int(np.argmax(pages[first:] < 0))
        raise ValueError(f"indices[{at}] is {pages[at]}; expected a page, 0 or more")
    return top_page


def _first(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if np.count_nonzero(flags) else None
