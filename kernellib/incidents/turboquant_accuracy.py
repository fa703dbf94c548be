"""What each preset keeps of a cache, measured on seeded random data, for the TurboQuant notebook."""

import torch
from torch import Tensor

from kernellib.ops.turboquant import TurboQuant, _reference

TOKENS, KV_HEADS, BLOCK_SIZE = 256, 8, 16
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


def errors(preset: TurboQuant) -> tuple[float, dict[str, float]]:
    """The bits that a number takes, and the relative L2 errors against uncompressed attention."""
    generator = torch.Generator().manual_seed(0)
    size, slot = preset.head_size, preset._format
    key, value = torch.randn(2, TOKENS, KV_HEADS, size, generator=generator).bfloat16()
    query = torch.randn(1, 4 * KV_HEADS, size, generator=generator)
    cache = preset.new_cache(TOKENS // BLOCK_SIZE, BLOCK_SIZE, KV_HEADS)
    preset.store(key, value, cache, torch.arange(TOKENS))
    output = preset.decode(query, cache, torch.arange(len(cache))[None], torch.tensor([TOKENS]))
    by_head = [each.float().transpose(0, 1) for each in (key, value)]
    exact = torch.nn.functional.scaled_dot_product_attention(query.view(KV_HEADS, 4, size), *by_head)
    kept_key, kept_value = _reference.expand(cache.flatten(0, 1), preset.centroids, True, slot)
    pairs = {
        "keys": (kept_key if slot.key_fp8 else kept_key @ preset.rotation, key.float()),
        "values": (kept_value, value.float()),
        "attention output": (output.view_as(exact), exact),
    }
    return 8 * slot.size / (2 * size), {name: float((a - b).norm() / b.norm()) for name, (a, b) in pairs.items()}
