"""TurboQuant's decode and store beside our Triton kernels and vLLM's, and beside attention on larger caches."""

import importlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kernellib
from kernellib._machine import machine
from kernellib.bench import attention_peers, timing
from kernellib.bench.attention_peers import BATCHES, TOLERANCE, USUAL, Heads, Requests
from kernellib.bench.results import WrongResultError, check_close, installed, show
from kernellib.ops import turboquant
from kernellib.ops.turboquant import TurboQuant
from kernellib.ops.turboquant._preset import PRESETS

__all__ = ["run", "show"]


class Decode(NamedTuple):
    preset: str
    heads: Heads
    batch: str

    def __str__(self) -> str:
        return f"decode {self.preset}, {self.heads}, {self.batch}"


class Store(NamedTuple):
    preset: str
    tokens: int
    head_size: int = USUAL.size

    def __str__(self) -> str:
        size = "" if self.head_size == USUAL.size else f", heads of {self.head_size}"
        return f"store {self.preset}{size}, {self.tokens:,} tokens"


OTHER_MODELS = (
    *(Heads(28, 4), Heads(32, 4), Heads(64, 4), Heads(32, 32), Heads(9, 3), Heads(16, 2, 256), Heads(64, 8, 64)),
    *(Heads(32, 8, page_size=page_size) for page_size in (1, 64)),
)
DECODES = (
    *(Decode("4bit_nc", USUAL, batch) for batch in BATCHES),
    *(Decode("4bit_nc", Heads(16, 2), batch) for batch in ("1 x 32k", "64 x 4k", "64 of 0.1k to 8k")),
    *(Decode("4bit_nc", Heads(8, 1), batch) for batch in ("1 x 32k", "16 x 1k", "64 x 4k")),
    *(Decode("4bit_nc", heads, "64 x 4k") for heads in OTHER_MODELS),
    *(
        Decode(preset, heads, batch)
        for preset in ("k8v4", "k3v4_nc", "3bit_nc")
        for heads, batch in ((USUAL, "1 x 32k"), (USUAL, "64 x 4k"), (Heads(16, 2), "64 x 4k"))
    ),
)
STORES = (
    *(Store(preset, 262_144) for preset in PRESETS),
    *(Store("4bit_nc", 65_536, head_size) for head_size in (64, 256)),
    Store("4bit_nc", 256),
)
CASES: tuple[Decode | Store, ...] = (*DECODES, *STORES)
# Each new shape costs every library a compilation, which for all the cases takes minutes. A notebook times these.
FEW_CASES = (*(case for case in DECODES if (case.preset, case.heads) == ("4bit_nc", USUAL)), Store("4bit_nc", 262_144))
# Another order of sums moves a coordinate on a cell's edge by one code.
BYTES_THAT_MAY_DIFFER = 2e-3
CHECKED_TOKENS = 4096


def run(cases: Sequence[Decode | Store] = CASES) -> dict[str, Any]:
    torch.manual_seed(0)
    peers = installed(["vllm", "flashinfer"])
    bytes_per_us = timing.copy_bytes_per_us()
    time_larger_caches = cache(partial(attention_peers.time_all, with_flashinfer="flashinfer" in peers))
    rows = []
    for case in cases:
        if isinstance(case, Decode):
            preset, lengths = TurboQuant(case.preset, case.heads.size, "cuda"), BATCHES[case.batch]
            nbytes = sum(lengths) * case.heads.kv * preset.slot_size
            times, scratch = _time_decodes(preset, case.heads, lengths, _functions("decode", "decode_attention", peers))
            times |= time_larger_caches(case.heads, lengths)
            rows.append(_row(case, times, nbytes / bytes_per_us, operation="decode", scratch_bytes=scratch))
        else:
            preset = TurboQuant(case.preset, case.head_size, "cuda")
            nbytes = case.tokens * USUAL.kv * (4 * case.head_size + preset.slot_size)
            times = _time_stores(preset, case.tokens, timing.rotation_sets(nbytes), _functions("store", "store", peers))
            rows.append(_row(case, times, nbytes / bytes_per_us, operation="store"))
    return {**machine(["cutlass", *peers]), "copy_tb_per_s": round(bytes_per_us / 1e6, 3), "rows": rows}


def _functions(module: str, function: str, peers: list[str]) -> dict[str, Callable[..., Any]]:
    ours = getattr(turboquant, f"triton_turboquant_{function}")

    def in_triton(*arguments: Any, **keywords: Any) -> Any:
        with kernellib.backend("triton"):
            return ours(*arguments, **keywords)

    functions = {"kernellib": ours, "triton": in_triton}
    if "vllm" in peers:
        theirs = importlib.import_module(f"vllm.v1.attention.ops.triton_turboquant_{module}")
        functions["vllm"] = getattr(theirs, f"triton_turboquant_{function}")
    return functions


def _row(case: Decode | Store, times: dict[str, float], floor_us: float, **details: object) -> dict[str, Any]:
    peers = {name: round(time, 1) for name, time in times.items()}
    ours = {"kernellib_us": peers.pop("kernellib"), "variants_us": {"triton": peers.pop("triton")}}
    named = {"case": str(case), "preset": case.preset}
    return {**named, **details, **ours, "peers_us": peers, "floor_us": round(floor_us, 1)}


def _random_tokens(*shape: int) -> Tensor:
    """Keys and values, along the first axis."""
    return torch.randn(2, *shape, dtype=torch.bfloat16, device="cuda")


def _time_stores(preset: TurboQuant, tokens: int, sets: int, stores: dict[str, Callable[..., Any]]) -> dict[str, float]:
    keys, values = _random_tokens(sets, tokens, USUAL.kv, preset.head_size)
    slots, checked = torch.arange(sets * tokens, device="cuda").view(sets, tokens), min(tokens, CHECKED_TOKENS)
    kv_cache, expected = (
        preset.new_cache(size // USUAL.page_size, USUAL.page_size, USUAL.kv) for size in (sets * tokens, checked)
    )
    with kernellib.backend("reference"):
        preset.store(keys[-1, -checked:], values[-1, -checked:], expected, slots[0, :checked])
    tail = (preset.rotation, preset.midpoints, *preset._format_arguments())
    times = {}
    for name, store in stores.items():
        rotation = [partial(store, keys[at], values[at], kv_cache, slots[at], *tail) for at in range(sets)]
        kv_cache.zero_()
        rotation[-1]()
        if (share := float((kv_cache[-len(expected) :] != expected).float().mean())) > BYTES_THAT_MAY_DIFFER:
            raise WrongResultError(
                f"{name}'s store of {preset.preset} differs from the reference in {share:.2%} of bytes"
            )
        times[name] = timing.device_us(rotation)
    return times


def _time_decodes(
    preset: TurboQuant, heads: Heads, lengths: tuple[int, ...], decodes: dict[str, Callable[..., Any]]
) -> tuple[dict[str, float], int]:
    requests = Requests.draw(heads, lengths, heads.kv * preset.slot_size)
    kv_cache = preset.new_cache(requests.pages.numel(), heads.page_size, heads.kv)
    for slots in torch.arange(len(kv_cache) * heads.page_size, device="cuda").split(2**18):
        key, value = _random_tokens(len(slots), heads.kv, heads.size)
        preset.store(key, value, kv_cache, slots)
    tables = requests.block_tables()
    with kernellib.backend("reference"):
        expected = preset.decode(requests.query, kv_cache, tables[0], requests.lengths)
    tail = (requests.lengths, preset.rotation, preset.centroids, heads.size**-0.5, *preset._format_arguments())
    keywords = {"norm_correction": preset.preset.endswith("_nc"), "PiT": preset.rotation}
    launches = {
        name: [partial(decode, requests.query, kv_cache, table, *tail, **keywords) for table in tables]
        for name, decode in decodes.items()
    }
    # A long request has a small output, whose error the others' norm would hide.
    norms = expected.float().norm(dim=-1, keepdim=True)
    for name, rotation in launches.items():
        check_close(f"{name}'s decode of {preset.preset}", rotation[0]() / norms, expected / norms, TOLERANCE)
    times = {name: timing.device_us(rotation) for name, rotation in launches.items()}
    return times, timing.extra_bytes(launches["kernellib"][0]) - requests.query.nbytes
