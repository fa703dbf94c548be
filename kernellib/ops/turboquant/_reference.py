"""TurboQuant in plain torch, in fp32."""

from typing import Any

import torch
from torch import Tensor

from kernellib.ops._precision import in_full_precision
from kernellib.ops.turboquant._arguments import DecodeOptions, DecodeTensors, StoreTensors, table_capacity
from kernellib.ops.turboquant._format import CORRECTION_EPSILON, MIN_STEP, NORM_EPSILON, SlotFormat

FP8_MAX = 448.0


def compress(key: Tensor, value: Tensor, rotation: Any, midpoints: Any, slot: SlotFormat) -> Tensor:
    """Keys and values [..., D] as slots [..., bytes]."""
    key, value = key.float(), value.float()
    if slot.key_fp8:
        key_fields = [key.clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).contiguous().view(torch.uint8)]
    else:
        norm = key.norm(dim=-1, keepdim=True)
        rotated = (key / (norm + NORM_EPSILON)) @ rotation
        key_codes = (midpoints <= rotated[..., None]).sum(-1)
        key_fields = [_pack(key_codes, slot.key_bits), _half_bytes(norm)]
    top_code = 2**slot.value_bits - 1
    minimum = value.amin(-1, keepdim=True)
    step = ((value.amax(-1, keepdim=True) - minimum) / top_code).clamp(min=MIN_STEP)
    value_codes = ((value - minimum) / step + 0.5).nan_to_num(0).clamp(0, top_code).long()
    return torch.cat([*key_fields, _pack(value_codes, slot.value_bits), _half_bytes(step), _half_bytes(minimum)], -1)


def expand(slots: Tensor, centroids: Any, norm_correction: bool, slot: SlotFormat) -> tuple[Tensor, Tensor]:
    """Slots as keys and values. Coded keys stay rotated."""
    if slot.key_fp8:
        key = slots[..., : slot.norm_at].view(torch.float8_e4m3fn).float()
    else:
        key = centroids[_unpack(slots[..., : slot.norm_at], slot.key_bits)]
        if norm_correction:
            key = key * torch.rsqrt(key.square().sum(-1, keepdim=True) + CORRECTION_EPSILON)
        key = key * _half_at(slots, slot.norm_at).nan_to_num(torch.nan, posinf=torch.nan)
    value_codes = _unpack(slots[..., slot.values_at : slot.step_at], slot.value_bits)
    return key, value_codes * _half_at(slots, slot.step_at) + _half_at(slots, slot.step_at + 2)


@in_full_precision
def store(call: StoreTensors, slot: SlotFormat) -> None:
    blocks, block_size = call.kv_cache.shape[:2]
    slots = call.slot_mapping.long()
    kept = (slots >= 0) & (slots < blocks * block_size)
    compressed = compress(call.key[kept], call.value[kept], call.rotation, call.midpoints, slot)
    call.kv_cache[slots[kept] // block_size, slots[kept] % block_size, :, : slot.size] = compressed


@in_full_precision
def decode(call: DecodeTensors, options: DecodeOptions, slot: SlotFormat) -> None:
    blocks, block_size, kv_heads, _ = call.kv_cache.shape
    query = call.query.float() if call.rotation is None else call.query.float() @ call.rotation
    lse = query.new_empty(query.shape[:2]) if call.lse is None else call.lse
    for request, length in enumerate(call.seq_lens.tolist()):
        pages = call.block_table[request, : -(-max(length, 0) // block_size)].long()
        if length > table_capacity(call) or (pages >= blocks).any():
            call.output[request], lse[request] = torch.nan, torch.nan
        elif length <= 0 or (pages < 0).any():
            call.output[request], lse[request] = 0.0, -torch.inf
        else:
            slots = call.kv_cache[pages].flatten(0, 1)[:length]
            key, value = expand(slots, call.centroids, options.norm_correction, slot)
            scores = options.scale * torch.einsum("hgd,thd->hgt", query[request].unflatten(0, (kv_heads, -1)), key)
            call.output[request] = torch.einsum("hgt,thd->hgd", scores.softmax(-1), value).flatten(0, 1)
            lse[request] = scores.logsumexp(-1).flatten()


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Eight codes fill `bits` bytes."""
    positions = torch.arange(8, device=codes.device)
    groups = (codes.unflatten(-1, (-1, 8)) << bits * positions).sum(-1, keepdim=True)
    return (groups >> 8 * positions[:bits]).to(torch.uint8).flatten(-2)


def _unpack(data: Tensor, bits: int) -> Tensor:
    positions = torch.arange(8, device=data.device)
    groups = (data.unflatten(-1, (-1, bits)).long() << 8 * positions[:bits]).sum(-1, keepdim=True)
    return (groups >> bits * positions & 2**bits - 1).flatten(-2)


def _half_bytes(numbers: Tensor) -> Tensor:
    return numbers.half().flatten().view(torch.uint8).view(*numbers.shape[:-1], 2)


def _half_at(slots: Tensor, offset: int) -> Tensor:
    return slots[..., offset : offset + 2].contiguous().view(torch.float16).float()
