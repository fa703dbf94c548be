"""Small calls of TurboQuant's Triton kernels, for the stepper, the pictures and the check."""

import random

import torch
from torch import Tensor

from kernellib.incidents.devices import in_triton
from kernellib.ops.turboquant import TurboQuant
from kernellib.ops.turboquant._reference import compress

BLOCK_SIZE, GROUP = 16, 4
# The token of `store` whose slot is -1, as a server pads a batch.
PADDING_TOKEN = 17


def decode(
    tokens: int = 230, kv_heads: int = 8, preset_name: str = "4bit_nc", head_size: int = 128, first_page: int = 0
) -> Tensor:
    """One request, whose shuffled pages start at `first_page`. Its block table has no entry to spare."""
    generator = torch.Generator().manual_seed(0)
    pages = -(-tokens // BLOCK_SIZE)
    key, value = torch.randn(2, pages * BLOCK_SIZE, kv_heads, head_size, generator=generator).bfloat16()
    query = torch.randn(1, GROUP * kv_heads, head_size, generator=generator).half()
    table = first_page + torch.tensor([random.Random(0).sample(range(pages), pages)], dtype=torch.int32)
    on_host = TurboQuant(preset_name, head_size, "cpu")
    filled = compress(key, value, on_host.rotation, on_host.midpoints, on_host._format).unflatten(0, (pages, -1))
    cache = torch.empty(first_page + pages, *filled.shape[1:], dtype=torch.uint8, device="cuda")
    cache[first_page:] = filled.to("cuda")
    length = torch.tensor([tokens], dtype=torch.int32)
    with in_triton():
        preset = TurboQuant(preset_name, head_size, "cuda")
        return preset.decode(query.to("cuda"), cache, table.to("cuda"), length.to("cuda"))


def store(preset_name: str = "4bit_nc", head_size: int = 128, first_page: int = 0) -> Tensor:
    """Store 20 tokens of 8 KV heads, from the fifth place of `first_page` on. Returns the two pages that they fill."""
    generator = torch.Generator().manual_seed(0)
    key, value = torch.randn(2, 20, 8, head_size, generator=generator).bfloat16()
    slots = first_page * BLOCK_SIZE + 4 + torch.arange(len(key), dtype=torch.int32)
    slots[PADDING_TOKEN] = -1
    preset = TurboQuant(preset_name, head_size, "cuda")
    cache = preset.new_cache(first_page + 2, BLOCK_SIZE, 8)
    with in_triton():
        preset.store(key.to("cuda"), value.to("cuda"), cache, slots.to("cuda"))
    return cache[first_page:]
