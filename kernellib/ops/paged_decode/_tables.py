"""What a plan keeps on the device."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor
from kernellib.ops._launch.operation import VECTOR_BYTES
from kernellib.ops.paged_decode._page_table import PageTable, check_index_vector

BUFFER_NAMES = ("paged_kv_indptr_buffer", "paged_kv_indices_buffer", "paged_kv_last_page_len_buffer")


class GraphBuffers(NamedTuple):
    """The caller's copy of the page table, at addresses that a captured graph can keep."""

    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor

    def check(self, device: torch.device) -> None:
        for name, buffer in zip(BUFFER_NAMES, self, strict=True):
            check_index_vector(name, buffer)
            if buffer.device != device:
                raise ValueError(f"{name} is on {buffer.device}; expected {device}, where float_workspace_buffer is")
            if not buffer.is_contiguous():
                raise ValueError(f"{name} has stride {buffer.stride(0)}; expected 1")
        if len(self.indptr) != len(self.last_page_len) + 1:
            raise ValueError(
                f"{BUFFER_NAMES[0]} has {len(self.indptr)} entries; "
                f"expected one more than {BUFFER_NAMES[2]}'s {len(self.last_page_len)}"
            )

    def check_room(self, table: PageTable) -> None:
        if len(table.last_page_len) != len(self.last_page_len):
            raise ValueError(
                f"last_page_len has {len(table.last_page_len)} requests; expected the {len(self.last_page_len)} of "
                f"{BUFFER_NAMES[2]}, since use_cuda_graph fixes the batch size. Pad it with requests that have no page"
            )
        if table.entries > len(self.indices):
            raise ValueError(
                f"indptr[-1] is {table.entries}; expected at most the {len(self.indices)} of {BUFFER_NAMES[1]}"
            )

    def fill(self, table: PageTable, pages: Tensor) -> None:
        """The pages go first, since the caller may hold them in memory that the others are written to."""
        # torch refuses a copy between parts of one buffer that overlap.
        is_own = pages.untyped_storage().data_ptr() == self.indices.untyped_storage().data_ptr()
        self.indices[: table.entries].copy_(pages.clone() if is_own else pages)
        self.indptr.copy_(torch.from_numpy(table.indptr))
        self.last_page_len.copy_(torch.from_numpy(table.last_page_len))


def room_for_pages(entries: int, old: Tensor | None, device: torch.device) -> Tensor:
    """A power of two, so that growing requests keep the layouts that `run` was planned for."""
    room = 1 << entries.bit_length()
    if old is not None and old.shape[0] == room:
        return old
    with torch.inference_mode(False):
        return torch.zeros(room, dtype=torch.int32, device=device)


class Tables:
    """Arrays of fixed shapes in one int32 allocation, so that a plan uploads them with one copy."""

    def __init__(self, shapes: list[tuple[int, ...]], device: torch.device) -> None:
        self.shapes = shapes
        # Each starts on a 16-byte boundary, or else a new batch size would make Triton compile again.
        step = VECTOR_BYTES // 4
        starts = np.cumsum([0, *(-(-math.prod(shape) // step) * step for shape in shapes)]).tolist()

        def carve(memory: Tensor) -> list[Tensor]:
            return [memory[at : at + math.prod(shape)].view(shape) for at, shape in zip(starts, shapes, strict=False)]

        # A plan made under inference mode may be filled again outside it.
        with torch.inference_mode(False):
            self._memory = torch.zeros(starts[-1], dtype=torch.int32, device=device)
            self._staged = torch.zeros(starts[-1], dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
            self.views = carve(self._memory)
            self._staged_views = [view.numpy() for view in carve(self._staged)]

    def fill(self, arrays: list[np.ndarray]) -> None:
        """This waits for the device, and so also for the copies before it."""
        for view, array in zip(self._staged_views, arrays, strict=True):
            view[...] = array
        self._memory.copy_(self._staged)


def check_workspace(workspace: Tensor) -> None:
    name = "float_workspace_buffer"
    check_is_tensor(name, workspace)
    if workspace.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {workspace.device}; expected a CUDA device or the CPU")
    if not workspace.is_contiguous() or workspace.data_ptr() % VECTOR_BYTES:
        raise ValueError(
            f"{name} has strides {list(workspace.stride())} and offset {workspace.storage_offset()}; "
            f"expected a contiguous tensor that starts at a multiple of {VECTOR_BYTES} bytes"
        )


def carve_partial(workspace: Tensor, shape: tuple[int, ...]) -> Tensor:
    needed = 4 * math.prod(shape)
    if workspace.nbytes < needed:
        raise ValueError(f"float_workspace_buffer has {workspace.nbytes:,} bytes; expected at least {needed:,}")
    return workspace.detach().view(-1).view(torch.uint8)[:needed].view(torch.float32).view(shape)
