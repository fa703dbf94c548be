"""FlashInfer's options: those that we have, checked, and those that we lack, refused."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch

from kernellib.ops._checks import is_whole

HEAD_SIZES = (64, 128, 256)
DTYPES = {"float16": torch.float16, "half": torch.float16, "bfloat16": torch.bfloat16}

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


def common_dtype(given: Mapping[str, object]) -> torch.dtype:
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
