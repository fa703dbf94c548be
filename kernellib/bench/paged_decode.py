"""Paged decode as a share of the card's read bandwidth, beside FlashInfer and FlashAttention 3."""

import importlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.console import Console
from torch import Tensor

import kernellib
from kernellib._machine import machine
from kernellib.bench import attention_peers, results, timing
from kernellib.bench.attention_peers import BATCHES, TOLERANCE, USUAL, Heads, Requests
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper, flash_attn_varlen_func

# It takes a batch and its cache, and gives a launch for each set of pages.
Kernel = Callable[[Requests, Tensor], list[Callable[[], Tensor]]]


class Case(NamedTuple):
    heads: Heads
    batch: str
    query_tokens: int = 1
    is_fp8: bool = False

    def __str__(self) -> str:
        queries = f", {self.query_tokens} query tokens" if self.query_tokens > 1 else ""
        return f"{self.heads}, {self.batch}{queries}{', FP8' * self.is_fp8}"


OTHER_MODELS = (
    *(Heads(28, 4), Heads(32, 4), Heads(32, 32), Heads(16, 2, 256), Heads(64, 8, 64)),
    *(Heads(32, 8, page_size=page_size) for page_size in (1, 64)),
)
# Each new shape costs every library a compilation, which for all the cases takes minutes. A notebook times these.
FEW_CASES = tuple(Case(USUAL, batch) for batch in BATCHES)
CASES = (
    *FEW_CASES,
    *(Case(Heads(16, 2), batch) for batch in ("1 x 32k", "64 x 4k", "64 of 0.1k to 8k")),
    *(Case(Heads(8, 1), batch) for batch in ("1 x 32k", "16 x 1k", "64 x 4k")),
    *(Case(heads, "64 x 4k") for heads in OTHER_MODELS),
    Case(Heads(32, 2, page_size=64), "8 x 32k"),
    *(Case(USUAL, "64 x 4k", query_tokens) for query_tokens in (4, 8)),
    *(Case(heads, "64 x 4k", is_fp8=True) for heads in (USUAL, Heads(16, 2))),
)
PLANNED_LENGTHS = (4096,) * 128


def run(cases: Sequence[Case] = CASES) -> dict[str, Any]:
    torch.manual_seed(0)
    peers = results.installed(["flashinfer", "vllm"])
    wrappers: dict[str, Callable[[Tensor], Any]] = {"kernellib": BatchDecodeWithPagedKVCacheWrapper}
    if "flashinfer" in peers:
        wrappers["flashinfer"] = attention_peers.flashinfer_wrapper
    bytes_per_us = timing.read_bytes_per_us()
    rows = [_measure(case, wrappers, "vllm" in peers, bytes_per_us) for case in cases]
    rate = {"read_tb_per_s": round(bytes_per_us / 1e6, 3)}
    return {**machine(["cutlass", *peers]), **rate, "plan_host_us": _time_plans(wrappers), "rows": rows}


def show(result: dict[str, Any]) -> None:
    results.show(result)
    share = statistics.median(row["share_of_read_bandwidth"] for row in result["rows"])
    lines = [f"The card reads {result['read_tb_per_s']} TB/s, and our median share of that is {share:.1%}."]
    lines += [f"{name}'s plan takes {time} µs of host time." for name, time in result.get("plan_host_us", {}).items()]
    Console().print(" ".join(lines), highlight=False)


def _measure(case: Case, wrappers: Mapping[str, Any], with_vllm: bool, bytes_per_us: float) -> dict[str, Any]:
    heads, lengths = case.heads, BATCHES[case.batch]
    dtype = torch.float8_e4m3fn if case.is_fp8 else torch.bfloat16
    token_bytes = 2 * heads.kv * heads.size * dtype.itemsize
    requests = Requests.draw(heads, lengths, token_bytes, case.query_tokens)
    shape = (requests.pages.numel(), 2, heads.page_size, heads.kv, heads.size)
    cache = torch.randn(shape, dtype=torch.bfloat16, device="cuda").to(dtype)
    kernels: dict[str, Kernel] = {"kernellib": from_table, "triton": partial(from_table, function=_in_triton)}
    if case.query_tokens == 1:
        named = {"wrapper" if name == "kernellib" else name: wrapper for name, wrapper in wrappers.items()}
        if case.is_fp8:
            del named["wrapper"]
        kernels |= {name: partial(attention_peers.planned, wrapper) for name, wrapper in named.items()}
    if with_vllm:
        kernels["FlashAttention 3"] = _flash_attention_3
    times = {name: round(time, 1) for name, time in time_kernels(kernels, requests, cache).items()}
    ours, floor_us = times.pop("kernellib"), sum(lengths) * token_bytes / bytes_per_us
    return {
        "case": str(case),
        "kernellib_us": ours,
        "variants_us": {name: times.pop(name) for name in ("wrapper", "triton") if name in times},
        "peers_us": times,
        "floor_us": round(floor_us, 1),
        "share_of_read_bandwidth": round(floor_us / ours, 3),
    }


def time_kernels(kernels: Mapping[str, Kernel], requests: Requests, cache: Tensor) -> dict[str, float]:
    with kernellib.backend("reference"):
        expected = from_table(requests, cache)[0]()
    # A long request has a small output, whose error the others' norm would hide.
    norms = expected.float().norm(dim=-1, keepdim=True)
    # FlashAttention 3 rounds its softmax weights to the cache's type.
    tolerance = TOLERANCE if cache.itemsize > 1 else attention_peers.FP8_TOLERANCE
    times = {}
    for name, kernel in kernels.items():
        rotation = kernel(requests, cache)
        results.check_close(f"{name}'s paged decode", rotation[0]() / norms, expected / norms, tolerance)
        times[name] = timing.device_us(rotation)
    return times


def from_table(
    requests: Requests, cache: Tensor, function: Callable[..., Tensor] = flash_attn_varlen_func
) -> list[Callable[[], Tensor]]:
    """The call that vLLM makes."""
    sizes = (requests.query_tokens, requests.query_offsets(), int(requests.lengths.max()))
    attend = partial(function, requests.query, *cache.unbind(1), *sizes, seqused_k=requests.lengths, causal=True)
    return [partial(attend, block_table=table) for table in requests.block_tables()]


def _in_triton(*arguments: Any, **keywords: Any) -> Any:
    with kernellib.backend("triton"):
        return flash_attn_varlen_func(*arguments, **keywords)


def _flash_attention_3(requests: Requests, cache: Tensor) -> list[Callable[[], Tensor]]:
    """Its schedule is not timed, since one serves every layer. It needs FP8 queries for an FP8 cache."""
    library = importlib.import_module("vllm.vllm_flash_attn")
    schedule = library.get_scheduler_metadata(
        len(requests.lengths),
        requests.query_tokens,
        int(requests.lengths.max()),
        requests.query.shape[1],
        *cache.shape[3:],
        requests.lengths,
        qkv_dtype=cache.dtype,
        cu_seqlens_q=requests.query_offsets(),
        page_size=cache.shape[2],
        causal=True,
    )
    function = partial(library.flash_attn_varlen_func, scheduler_metadata=schedule, fa_version=3)
    return from_table(requests._replace(query=requests.query.to(cache.dtype)), cache, function)


def _time_plans(wrappers: Mapping[str, Callable[[Tensor], Any]]) -> dict[str, float]:
    """The offsets are on the host and the pages on the device, as an engine has them."""
    requests = Requests.draw(USUAL, PLANNED_LENGTHS, timing.ROTATION_BYTES)
    indptr, last_page_len = (each.cpu() for each in requests.page_table(USUAL.page_size))
    table = (indptr, requests.pages[0], last_page_len)
    plans = {
        name: partial(wrapper(attention_peers.workspace("cuda")).plan, *table, *USUAL, q_data_type=torch.bfloat16)
        for name, wrapper in wrappers.items()
    }
    return {name: round(time) for name, time in timing.host_us(plans).items()}
