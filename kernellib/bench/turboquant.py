"""TurboQuant's decode and store beside vLLM's, and beside torch's attention on an uncompressed bf16 cache."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import kernellib
from kernellib._machine import machine
from kernellib.bench import timing
from kernellib.bench.results import WrongResultError, check_close, installed, show
from kernellib.ops import turboquant
from kernellib.ops.turboquant import TurboQuant
from kernellib.ops.turboquant._preset import PRESETS

__all__ = ["run", "show"]

HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE = 32, 8, 128, 16
DECODE_SHAPES = ((1, 32_768), (8, 32_768), (64, 4096))
# The cache holds this many tokens, 214 MB at the least. A smaller batch rotates through it.
TOKENS = 262_144
TOLERANCE = 1e-2  # Outputs are rounded to bf16.
# Another order of sums moves a coordinate on a cell's edge by one code.
BYTES_THAT_MAY_DIFFER = 2e-3
CHECKED_TOKENS = 4096


def run() -> dict[str, Any]:
    torch.manual_seed(0)
    peers = installed(["vllm"])
    bytes_per_us = timing.copy_bytes_per_us()
    key, value = torch.randn(2, TOKENS, KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16, device="cuda")
    uncompressed_us = {shape: _time_uncompressed(key, value, *shape) for shape in DECODE_SHAPES}
    decodes, stores = [], []
    for name in PRESETS:
        preset = TurboQuant(name, HEAD_SIZE, "cuda")
        cache = preset.new_cache(TOKENS // BLOCK_SIZE, BLOCK_SIZE, KV_HEADS)
        times = _time_stores(preset, key, value, cache, _functions("store", "store", peers))
        floor_us = (key.nbytes + value.nbytes + cache.nbytes) / bytes_per_us
        stores.append(_row(f"store {name}, {TOKENS:,} tokens", times, floor_us, operation="store", preset=name))
        for batch, length in DECODE_SHAPES:
            times, scratch = _time_decodes(
                preset, cache, batch, length, _functions("decode", "decode_attention", peers)
            )
            times["bf16 SDPA"] = uncompressed_us[batch, length]
            floor_us = batch * length * KV_HEADS * preset.slot_size / bytes_per_us
            details = {"operation": "decode", "preset": name, "scratch_bytes": scratch}
            decodes.append(_row(f"decode {name}, {batch} x {length // 1024}k", times, floor_us, **details))
    return {**machine(peers), "copy_tb_per_s": round(bytes_per_us / 1e6, 3), "rows": decodes + stores}


def _functions(module: str, function: str, peers: list[str]) -> dict[str, Callable[..., Any]]:
    libraries = {"kernellib": turboquant}
    if "vllm" in peers:
        libraries["vllm"] = importlib.import_module(f"vllm.v1.attention.ops.triton_turboquant_{module}")
    return {name: getattr(library, f"triton_turboquant_{function}") for name, library in libraries.items()}


def _row(case: str, times: dict[str, float], floor_us: float, **details: object) -> dict[str, Any]:
    peers = {name: round(time, 1) for name, time in times.items()}
    ours = peers.pop("kernellib")
    return {"case": case, **details, "kernellib_us": ours, "peers_us": peers, "floor_us": round(floor_us, 1)}


def _time_stores(
    preset: TurboQuant, key: Tensor, value: Tensor, cache: Tensor, stores: dict[str, Callable[..., Any]]
) -> dict[str, float]:
    slots = torch.arange(TOKENS, device="cuda")
    expected = preset.new_cache(CHECKED_TOKENS // BLOCK_SIZE, BLOCK_SIZE, KV_HEADS)
    with kernellib.backend("reference"):
        preset.store(key[-CHECKED_TOKENS:], value[-CHECKED_TOKENS:], expected, slots[:CHECKED_TOKENS])
    times = {}
    for name, store in stores.items():
        launch = partial(
            store, key, value, cache, slots, preset.rotation, preset.midpoints, *preset._format_arguments()
        )
        cache.zero_()
        launch()
        if (share := float((cache[-len(expected) :] != expected).float().mean())) > BYTES_THAT_MAY_DIFFER:
            raise WrongResultError(
                f"{name}'s store of {preset.preset} differs from the reference in {share:.2%} of bytes"
            )
        times[name] = timing.device_us([launch])
    return times


def _time_decodes(
    preset: TurboQuant, cache: Tensor, batch: int, length: int, decodes: dict[str, Callable[..., Any]]
) -> tuple[dict[str, float], int]:
    query = torch.randn(batch, HEADS, HEAD_SIZE, dtype=torch.bfloat16, device="cuda")
    tables = torch.randperm(len(cache), dtype=torch.int32, device="cuda").view(-1, batch, length // BLOCK_SIZE)
    lengths = torch.full((batch,), length, dtype=torch.int32, device="cuda")
    with kernellib.backend("reference"):
        expected = preset.decode(query, cache, tables[0], lengths)
    tail = (preset.rotation, preset.centroids, HEAD_SIZE**-0.5, *preset._format_arguments())
    keywords = {"norm_correction": preset.preset.endswith("_nc"), "PiT": preset.rotation}
    launches = {
        name: [partial(decode, query, cache, table, lengths, *tail, **keywords) for table in tables]
        for name, decode in decodes.items()
    }
    for name, rotation in launches.items():
        check_close(f"{name}'s decode of {preset.preset}", rotation[0](), expected, TOLERANCE)
    times = {name: timing.device_us(rotation) for name, rotation in launches.items()}
    return times, timing.extra_bytes(launches["kernellib"][0]) - query.nbytes


def _time_uncompressed(key: Tensor, value: Tensor, batch: int, length: int) -> float:
    """torch's attention gets a contiguous cache, with no pages to follow."""
    query = torch.randn(batch, HEADS, 1, HEAD_SIZE, dtype=torch.bfloat16, device="cuda")
    keys, values = (each.view(-1, batch, KV_HEADS, length, HEAD_SIZE) for each in (key, value))
    attend = partial(scaled_dot_product_attention, query, enable_gqa=True)
    scores = query[0, 0].float() @ keys[0, 0, 0].float().T / HEAD_SIZE**0.5
    check_close("SDPA", attend(keys[0], values[0])[0, 0], scores.softmax(-1) @ values[0, 0, 0].float(), TOLERANCE)
    return timing.device_us([partial(attend, *pair) for pair in zip(keys, values, strict=True)])
