"""Answers for the parts of torch's C++ that ask about the card even while they run on fake tensors."""

import ctypes
import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch._C import DispatchKey

_HOME = Path(torch.__file__).parent
# A table of virtual functions starts two words before the address that an object holds. CUDA's has under 100 entries.
_WORDS_BEFORE, _MOST_VIRTUAL_FUNCTIONS = 2, 160
_WIDEST_FLASH_HEAD, _HEAD_MULTIPLE = 256, 8


@functools.cache
def install() -> object:
    """Called before the first compilation. The cache keeps the result alive, as torch's C++ points at it."""
    attention = torch.ops.aten.scaled_dot_product_attention.default
    for key in (DispatchKey.AutogradCUDA, DispatchKey.CUDA):
        attention.py_impl(key)(_attention)
    return _claim_a_context() if torch.backends.cuda.is_built() else None


def _claim_a_context() -> object:
    """To trace a backward pass, autograd asks whether the card has a context, and that raises if there is no card.

    Python has no hook for it. So torch's CUDA hooks get a copy of their table of virtual functions, in which `isBuilt`,
    which returns true, also answers for `hasPrimaryContext`. The header that torch ships gives their places.
    """
    header = (_HOME / "include/ATen/detail/AcceleratorHooksInterface.h").read_text()
    declared = re.findall(r"^\s*virtual\s[^(]*?(~?\w+)\(", header, re.MULTILINE)
    # A virtual destructor takes two entries.
    entries = [name for name in declared for _ in range(1 + name.startswith("~"))]
    get_hooks = ctypes.CDLL(str(_HOME / "lib/libtorch_cpu.so"))["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.POINTER(ctypes.c_size_t)
    hooks, before = get_hooks(), _WORDS_BEFORE * ctypes.sizeof(ctypes.c_size_t)
    table = (ctypes.c_size_t * (_WORDS_BEFORE + _MOST_VIRTUAL_FUNCTIONS))()
    ctypes.memmove(table, hooks[0] - before, ctypes.sizeof(table))
    table[_WORDS_BEFORE + entries.index("hasPrimaryContext")] = table[_WORDS_BEFORE + entries.index("isBuilt")]
    hooks[0] = ctypes.addressof(table) + before
    return table


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Chooses among torch's precompiled attention kernels by the main conditions that its C++ tests."""
    aten, enabled, tensors = torch.ops.aten, torch.backends.cuda, (query, key, value)
    can_fuse = all(it.dim() == 4 and it.stride(-1) == 1 and it.shape[-1] % _HEAD_MULTIPLE == 0 for it in tensors)
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    fits_flash = is_half and attn_mask is None and query.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
    if can_fuse and fits_flash and enabled.flash_sdp_enabled():
        return aten._scaled_dot_product_flash_attention(*tensors, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, float("-inf")).to(query.dtype)
    fits_efficient = can_fuse and query.dtype != torch.float64 and query.shape[1] == key.shape[1]
    if fits_efficient and enabled.mem_efficient_sdp_enabled():
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.shape[2])
        keeps_sums = torch.is_grad_enabled() and any(it.requires_grad for it in tensors)
        return aten._scaled_dot_product_efficient_attention(
            *tensors, bias, keeps_sums, dropout_p, is_causal, scale=scale
        )[0]
    return aten._scaled_dot_product_attention_math(
        *tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]
