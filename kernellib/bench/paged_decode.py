"""Paged decode as a share of the card's read bandwidth, beside FlashInfer's two kernels and torch's attention."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from rich.console import Console
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import kernellib
from kernellib._machine import machine
from kernellib.bench import results, timing
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper

HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 32, 8, 128, 16
BATCHES = {
    "64 x 4k": [4096] * 64,
    "8 x 32k": [32_768] * 8,
    "1 x 32k": [32_768],
    "1,024 x 256": [256] * 1024,
    "128k + 127 x 1,000": [131_072] + [1000] * 127,
}
# 1.07 GB. A smaller batch rotates through it.
PAGES = 16_384
WORKSPACE_BYTES = 128 * 2**20
TOLERANCE = 1e-2  # Outputs are rounded to bf16.
READ_BYTES = 2**31


def run() -> dict[str, Any]:
    torch.manual_seed(0)
    peers = results.installed(["flashinfer"])
    wrappers: dict[str, Callable[[Tensor], Any]] = {"kernellib": BatchDecodeWithPagedKVCacheWrapper}
    if peers:
        theirs = importlib.import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper
        wrappers |= {"flashinfer": theirs, "flashinfer, tensor cores": partial(theirs, use_tensor_cores=True)}
    bytes_per_us = read_bytes_per_us()
    cache = torch.randn(PAGES, 2, PAGE_SIZE, KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16, device="cuda")
    rows = []
    for case, lengths in BATCHES.items():
        query = torch.randn(len(lengths), HEADS, HEAD_SIZE, dtype=cache.dtype, device="cuda")
        times = time_wrappers(wrappers, query, cache, lengths)
        if len(set(lengths)) == 1:
            times["SDPA, contiguous"] = _time_sdpa(query, cache, lengths[0])
        ours, floor_us = times.pop("kernellib"), sum(lengths) * cache[0].nbytes / PAGE_SIZE / bytes_per_us
        rows.append(
            {
                "case": case,
                "kernellib_us": round(ours, 1),
                "peers_us": {name: round(time, 1) for name, time in times.items()},
                "floor_us": round(floor_us, 1),
                "share_of_read_bandwidth": round(floor_us / ours, 3),
            }
        )
    return {**machine(peers), "read_tb_per_s": round(bytes_per_us / 1e6, 3), "rows": rows}


def show(result: dict[str, Any]) -> None:
    results.show(result)
    shares = "; ".join(f"{row['case']}, {row['share_of_read_bandwidth']:.1%}" for row in result["rows"])
    Console().print(f"The card reads {result['read_tb_per_s']} TB/s. Our share of that: {shares}.", highlight=False)


def time_wrappers(
    wrappers: dict[str, Callable[[Tensor], Any]], query: Tensor, cache: Tensor, lengths: list[int]
) -> dict[str, float]:
    """The time of `run`, on pages in random order. `plan` is left out, since one serves every layer."""
    tokens = torch.tensor(lengths, device=cache.device)
    indptr = torch.nn.functional.pad(-(-tokens // PAGE_SIZE), (1, 0)).cumsum(0).int()
    last_page_len, used = ((tokens - 1) % PAGE_SIZE + 1).int(), int(indptr[-1])
    tables = torch.randperm(len(cache), device=cache.device).int().split(used)[: len(cache) // used]

    def planned(wrapper_type: Callable[[Tensor], Any], indices: Tensor) -> Callable[[], Tensor]:
        wrapper = wrapper_type(torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=cache.device))
        wrapper.plan(indptr, indices, last_page_len, HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE, q_data_type=cache.dtype)
        return partial(wrapper.run, query, cache)

    with kernellib.backend("reference"):
        expected = planned(BatchDecodeWithPagedKVCacheWrapper, tables[0])()
    times = {}
    for name, wrapper_type in wrappers.items():
        rotation = [planned(wrapper_type, indices) for indices in tables]
        # A long request has a small output, whose error the others' norm would hide.
        norms = expected.float().norm(dim=-1, keepdim=True)
        results.check_close(f"{name}'s paged decode", rotation[0]() / norms, expected / norms, TOLERANCE)
        times[name] = timing.device_us(rotation)
    return times


def _time_sdpa(query: Tensor, cache: Tensor, length: int) -> float:
    """The same bytes as a contiguous cache, with no pages to follow."""
    keys, values = cache.view(2, -1, len(query), KV_HEADS, length, HEAD_SIZE)
    attend = partial(scaled_dot_product_attention, query[:, :, None], enable_gqa=True)
    weights = (query[0, :1].float() @ keys[0, 0, 0].float().T / HEAD_SIZE**0.5).softmax(-1)
    results.check_close("SDPA", attend(keys[0], values[0])[0, 0], weights @ values[0, 0, 0].float(), TOLERANCE)
    return timing.device_us([partial(attend, *pair) for pair in zip(keys, values, strict=True)])


@triton.jit
def _sum_kernel(source_ptr: tl.tensor, sums_ptr: tl.tensor, BLOCK: tl.constexpr) -> None:
    program = tl.program_id(0).to(tl.int64)
    tl.store(sums_ptr + program, tl.sum(tl.load(source_ptr + program * BLOCK + tl.arange(0, BLOCK))))


def read_bytes_per_us() -> float:
    """The roofline: the best rate at which a sum reads 2 GiB. A copy is slower, and would flatter the share."""
    source = torch.randn(READ_BYTES // 4, device="cuda")
    times = [timing.device_us([source.sum])]
    for block, warps in [(4096, 4), (8192, 8), (16_384, 8)]:
        sums = source.new_empty(len(source) // block)
        launch = partial(_sum_kernel[(len(sums),)], source, sums, block, num_warps=warps)
        launch()
        results.check_close("the read of memory", sums, source.view(-1, block).sum(1), 1e-4)
        times.append(timing.device_us([launch]))
    return source.nbytes / min(times)
