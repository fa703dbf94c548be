"""FlashInfer's options: those that we have, checked, and those that we lack, refused."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from kernellib.ops._checks import is_whole
from kernellib.ops.paged_decode._page_table import MAX_TOKENS

HEAD_SIZES = (64, 128, 256)
DTYPES = {"float16": torch.float16, "half": torch.float16, "bfloat16": torch.bfloat16}
DTYPE_OPTIONS = ("q_data_type", "kv_data_type", "o_data_type", "data_type")

# For each option that we lack, the values that ask for nothing.
Lacking = Mapping[str, tuple[object, ...]]
LACKING_IN_CONSTRUCTOR: Lacking = {
    "backend": ("auto",),
    "jit_args": (None,),
    "jit_kwargs": (None,),
    "batch_invariant": (False,),
}
LACKING_IN_PLAN: Lacking = {
    "pos_encoding_mode": ("NONE",),
    "window_right": (0,),
    "rope_scale": (None,),
    "rope_theta": (None,),
    "block_tables": (None,),
    "seq_lens": (None,),
    "fixed_split_size": (None, -1),
    "q_len_per_req": (1,),
    "is_causal": (None, False),
    "use_token_head_sf": (False,),
    "v_sf_swizzled": (False,),
    "has_sinks": (None,),
}
LACKING_IN_RUN: Lacking = {
    "enable_pdl": (None, False),
    "sinks": (None,),
    "q_len_per_req": (None, 1),
    "skip_softmax_threshold_scale_factor": (None,),
    "kv_cache_sf": (None,),
}


def refuse_lacking(method: str, given: Mapping[str, object], lacking: Lacking) -> None:
    for name, value in given.items():
        if name not in lacking:
            raise TypeError(f"{method}() got an unexpected keyword argument {name!r}")
        is_plain = value is None or isinstance(value, int | float | str)
        if not is_plain or value not in lacking[name]:
            shown = f"={value!r}" if is_plain else ""
            raise ValueError(f"{name}{shown} is not supported; leave it at {lacking[name][0]!r}")


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not is_whole(value) or not least <= int(value) <= most:
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name} is {value!r}; expected a whole number, {limits}")
    return int(value)


def number(name: str, value: Any, default: float) -> float:
    if value is None:
        return default
    if not isinstance(value, Real):
        raise ValueError(f"{name} is a {type(value).__name__}; expected a Python number")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} is {value!r}; expected a finite number")
    return float(value)


class Settings(NamedTuple):
    """What a captured graph holds as constants, under the names that `plan` gives them."""

    num_qo_heads: int
    num_kv_heads: int
    head_dim: int
    page_size: int
    q_data_type: torch.dtype
    logits_soft_cap: float
    sm_scale: float


def read_settings(
    heads: Any, kv_heads: Any, head_dim: Any, page_size: Any, soft_cap: Any, scale: Any, dtypes: Sequence[object]
) -> Settings:
    """`dtypes` are in the order of `DTYPE_OPTIONS`."""
    heads, kv_heads = whole_number("num_qo_heads", heads, 1), whole_number("num_kv_heads", kv_heads, 1)
    if heads % kv_heads:
        raise ValueError(f"num_qo_heads is {heads}; expected a multiple of num_kv_heads = {kv_heads}")
    if (head_size := whole_number("head_dim", head_dim, 1)) not in HEAD_SIZES:
        raise ValueError(f"head_dim is {head_dim}; expected 64, 128 or 256")
    if (soft_cap := number("logits_soft_cap", soft_cap, 0.0)) < 0:
        raise ValueError(f"logits_soft_cap is {soft_cap}; expected a positive number, or 0 or None for no cap")
    return Settings(
        heads,
        kv_heads,
        head_size,
        whole_number("page_size", page_size, 1, MAX_TOKENS),
        _common_dtype(dict(zip(DTYPE_OPTIONS, dtypes, strict=True))),
        soft_cap,
        number("sm_scale", scale, head_size**-0.5),
    )


def _common_dtype(given: Mapping[str, object]) -> torch.dtype:
    """The one dtype that the `*_data_type` options name. `data_type` is upstream's older name for the first two."""
    named = {name: DTYPES.get(it, it) if isinstance(it, str) else it for name, it in given.items() if it is not None}
    for name, dtype in named.items():
        if dtype not in DTYPES.values():
            raise ValueError(f"{name} is {given[name]!r}; expected float16 or bfloat16")
    chosen: Any = named.get("q_data_type", named.get("data_type", torch.float16))
    for name, dtype in named.items():
        if dtype != chosen:
            raise ValueError(f"{name} is {dtype}; expected {chosen}, like q_data_type: mixed dtypes are not supported")
    return chosen
