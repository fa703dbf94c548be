"""What each kind of cache keeps of keys and values, for the TurboQuant notebook."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernellib.ops.turboquant import TurboQuant, _reference
from kernellib.ops.turboquant._preset import PRESETS

# An FP8 cache holds e4m3 numbers, here with the scale of 1 that vLLM uses by default.
CACHES = ("FP8", *PRESETS)
TOKENS, KV_HEADS, GROUP = 256, 8, 4
# The keys of real models have a few channels that are much larger than the rest.
OUTLIER_CHANNELS, OUTLIER_SIZE = 6, 8.0


def fields(preset: TurboQuant) -> dict[str, int]:
    slot = preset._format
    ends = {"key": slot.norm_at, "norm": slot.values_at, "value": slot.step_at, "step, minimum": slot.size}
    return {name: end - start for (name, end), start in zip(ends.items(), (0, *ends.values()), strict=False)}


def unit_keys_with_outliers(head_size: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    keys = torch.randn(2048, head_size, generator=generator)
    keys[:, torch.randperm(head_size, generator=generator)[:OUTLIER_CHANNELS]] *= OUTLIER_SIZE
    return keys / keys.norm(dim=-1, keepdim=True)


def bits_per_number(cache: str, head_size: int) -> float:
    return 8.0 if cache == "FP8" else 8 * TurboQuant(cache, head_size).slot_size / (2 * head_size)


def read_back(cache: str, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values [..., D] as they come back from one of the `CACHES`, in fp32 and with the rotation undone."""
    if cache == "FP8":
        both = torch.stack([keys, values]).clamp(-_reference.FP8_MAX, _reference.FP8_MAX)
        keys, values = both.to(torch.float8_e4m3fn).float()
        return keys, values
    preset = TurboQuant(cache, keys.shape[-1])
    slots = _reference.compress(keys, values, preset.rotation, preset.midpoints, preset._format)
    keys, values = _reference.expand(slots, preset.centroids, True, preset._format)
    return keys if preset._format.key_fp8 else keys @ preset.rotation.T, values


def relative_errors(kept: Sequence[Tensor], exact: Sequence[Tensor]) -> dict[str, Tensor]:
    """Of keys, values and the attention's output in L2 norm, for each index of the first axis."""
    return {
        name: (ours - theirs).flatten(1).norm(dim=1) / theirs.flatten(1).norm(dim=1)
        for name, ours, theirs in zip(("keys", "values", "attention output"), kept, exact, strict=True)
    }


def errors(cache: str, head_size: int) -> dict[str, Tensor]:
    """For each of several heads of seeded random data."""
    generator = torch.Generator().manual_seed(0)
    exact = torch.randn(2, KV_HEADS, TOKENS, head_size, generator=generator).bfloat16().float().unbind()
    query = torch.randn(KV_HEADS, GROUP, head_size, generator=generator)
    kept = read_back(cache, *exact)
    outputs = [torch.nn.functional.scaled_dot_product_attention(query, key, value) for key, value in (kept, exact)]
    return relative_errors((*kept, outputs[0]), (*exact, outputs[1]))
