"""Keeps a case at production size from filling the machine's memory."""

import math
import mmap
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernellib.stepping.errors import SteppingError

# From this size on, an empty or zero tensor takes address space only, and costs just the pages that are written.
LAZY_BYTES = 16 * 2**20
MAX_FILLED_BYTES = 2**30
_MAP_NORESERVE = 0x4000  # Python names it from 3.13.
_BLANK = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "zeros", "zeros_like", "new_zeros"}
# These touch only the elements that they are given, however large their tensor is.
_SPARSE = ("index", "_index", "gather", "scatter", "take", "embedding", "set_", "_unsafe_view", "new_")


class Allocations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler at the first call, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if device.type != "cpu":
            return func(*args, **kwargs)
        if name in _BLANK and "out" not in kwargs and kwargs.get("layout") in (None, torch.strided):
            return _blank(func(*args, **kwargs | {"device": torch.device("meta")}))
        named = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        if (filled := _bytes_filled(name, named, tensors)) > MAX_FILLED_BYTES:
            raise SteppingError(
                f"The case calls {name.strip('_')} on {filled / 1e9:,.1f} GB, and the interpreter's tensors are in the "
                "CPU's memory. Make a tensor of that size with torch.empty or torch.zeros, which cost only what is "
                "written to them, and fill just the part that the program reads, as in pool[slot].normal_()."
            )
        return func(*args, **kwargs)


def _blank(layout: torch.Tensor) -> torch.Tensor:
    """Zeros, even for `torch.empty`, so that a page never shows what this process's memory held before."""
    nbytes = layout.untyped_storage().nbytes()
    if nbytes < LAZY_BYTES:
        storage = torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
    else:
        pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=layout.dtype, device="cpu").set_(storage, 0, layout.shape, layout.stride())


def _bytes_filled(name: str, arguments: dict[str, Any], tensors: list[torch.Tensor]) -> float:
    dtype = arguments.get("dtype") or (torch.int64 if name in ("arange", "randint", "randperm") else torch.float32)
    if isinstance(arguments.get("size"), list):
        return math.prod(arguments["size"]) * dtype.itemsize
    if name in ("arange", "randperm"):
        count = arguments.get("end", arguments.get("n", 0)) - arguments.get("start", 0)
        return count / (arguments.get("step") or 1) * dtype.itemsize
    if name == "repeat":
        return tensors[0].nbytes * math.prod(arguments["repeats"])
    return 0 if name.startswith(_SPARSE) else max((each.numel() * each.itemsize for each in tensors), default=0)
