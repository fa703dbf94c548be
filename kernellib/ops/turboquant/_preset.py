"""One of vLLM's presets, with the tables and sizes that its two functions would otherwise need by hand."""

import torch
from torch import Tensor

from kernellib.ops.turboquant import _codebook
from kernellib.ops.turboquant._format import FP8_BITS, HEAD_SIZES, SlotFormat
from kernellib.ops.turboquant._functions import triton_turboquant_decode_attention, triton_turboquant_store

PREFIX = "turboquant_"
# Key bits and value bits. Every preset with coded keys corrects their norm.
PRESETS = {"k8v4": (FP8_BITS, 4), "4bit_nc": (4, 4), "k3v4_nc": (3, 4), "3bit_nc": (3, 3)}


class TurboQuant:
    """`preset` is "turboquant_k8v4", "turboquant_4bit_nc", "turboquant_k3v4_nc" or "turboquant_3bit_nc".

    The prefix may be left out. With FP8 keys nothing is rotated, and `centroids` and `midpoints` are empty.
    """

    def __init__(self, preset: str, head_size: int = 128, device: torch.device | str | None = None) -> None:
        name = str(preset).removeprefix(PREFIX)
        if name not in PRESETS:
            raise ValueError(f"preset is {preset!r}; expected one of {', '.join(PREFIX + each for each in PRESETS)}")
        if head_size not in HEAD_SIZES:
            raise ValueError(f"head_size is {head_size!r}; expected 64, 128 or 256")
        head_size = int(head_size)
        self._format = SlotFormat(head_size, *PRESETS[name])
        self.preset, self.head_size, self.slot_size = PREFIX + name, head_size, self._format.size
        device = torch.get_default_device() if device is None else device
        levels = torch.empty(0) if self._format.key_fp8 else _codebook.centroids(head_size, self._format.key_bits)
        self.rotation = _codebook.hadamard(head_size).to(device)
        self.centroids = levels.to(device)
        self.midpoints = ((levels[:-1] + levels[1:]) / 2).to(device)

    def __repr__(self) -> str:
        return f"TurboQuant({self.preset!r}, head_size={self.head_size})"

    def new_cache(self, num_blocks: int, block_size: int, kv_heads: int) -> Tensor:
        shape = (num_blocks, block_size, kv_heads, self.slot_size)
        return torch.zeros(shape, dtype=torch.uint8, device=self.rotation.device)

    def store(self, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor) -> None:
        self._check_slots(kv_cache)
        slot = self._format_arguments()
        triton_turboquant_store(key, value, kv_cache, slot_mapping, self.rotation, self.midpoints, *slot)

    def decode(
        self, query: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, scale: float | None = None
    ) -> Tensor:
        """`scale` is head_size ** -0.5 by default."""
        self._check_slots(kv_cache)
        return triton_turboquant_decode_attention(
            query,
            kv_cache,
            block_table,
            seq_lens,
            self.rotation,
            self.centroids,
            self.head_size**-0.5 if scale is None else scale,
            *self._format_arguments(),
            norm_correction=not self._format.key_fp8,
            PiT=self.rotation,
        )

    def _check_slots(self, kv_cache: Tensor) -> None:
        """The functions take any slot that is wide enough, so they would read another preset's cache in silence."""
        if isinstance(kv_cache, Tensor) and kv_cache.shape[-1:] != (self.slot_size,):
            raise ValueError(
                f"kv_cache has shape {list(kv_cache.shape)}; expected the {self.slot_size}-byte slots of {self!r}. "
                f"If they are only padded, pass kv_cache[..., :{self.slot_size}]"
            )

    def _format_arguments(self) -> tuple[int, int, int, bool]:
        """vLLM's mse_bits, key_packed_size, value_quant_bits and key_fp8."""
        slot = self._format
        return 0 if slot.key_fp8 else slot.key_bits, slot.values_at, slot.value_bits, slot.key_fp8
