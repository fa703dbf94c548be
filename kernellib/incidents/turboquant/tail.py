"""vLLM PR 40074: do the masked lanes of a block-table load need a clamp? A small decode kernel, in four variants.

Like vLLM's, it gives each token of a tile a lane, and each lane loads its own table entry. It reads a k8v4 cache.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

import kernellib
from kernellib import stepping
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.turboquant import TurboQuant, _decode_plan
from kernellib.stepping import Access

VARIANTS = ("mask only", "page index clamped", "token offset clamped", "no mask")
HEAD_SIZE = 128
BLOCK_SIZE = 16
TILE = 64
# Up to here each split of the tuned kernel has its least size, which says where the last tile is.
MAX_TRACED_LENGTH = 32 * _decode_plan.MIN_SPLIT


@triton.jit
def tail_kernel(
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    length_ptr: tl.tensor,
    output_ptr: tl.tensor,
    D: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    VARIANT: tl.constexpr,
) -> None:
    SLOT: tl.constexpr = D + D // 2 + 4
    dims = tl.arange(0, D)
    query = tl.load(query_ptr + dims).to(tl.float32)
    length = tl.load(length_ptr)
    peak, total, output = -1e38, 0.0, tl.zeros([D], tl.float32)
    for start in range(0, length, TILE):
        tokens = start + tl.arange(0, TILE)
        live = tokens < length
        if VARIANT == "mask only":
            page = tl.load(table_ptr + tokens // BLOCK_SIZE, live, other=0)
        elif VARIANT == "page index clamped":
            page = tl.load(table_ptr + tl.where(live, tokens // BLOCK_SIZE, 0), live, other=0)
        elif VARIANT == "token offset clamped":
            page = tl.load(table_ptr + tl.where(live, tokens, length - 1) // BLOCK_SIZE, live, other=0)
        else:
            page = tl.load(table_ptr + tokens // BLOCK_SIZE)

        # Multiplied out: Triton 3.6 takes `page * 16 + tokens % 16` for a multiple of 16, and misaligns its loads.
        slot_ptr = cache_ptr + (page.to(tl.int64) * BLOCK_SIZE * SLOT + tokens % BLOCK_SIZE * SLOT)[:, None]
        keys = tl.load(slot_ptr + dims[None, :], live[:, None], other=0).to(tl.float8e4nv, bitcast=True)
        codes = tl.load(slot_ptr + D + dims[None, :] // 2, live[:, None], other=0) >> 4 * (dims[None, :] % 2) & 15
        step_ptr = (slot_ptr + D + D // 2).to(tl.pointer_type(tl.float16))
        step, minimum = tl.load(step_ptr, live[:, None], other=0.0), tl.load(step_ptr + 1, live[:, None], other=0.0)
        scores = tl.where(live, tl.sum(keys.to(tl.float32) * query[None, :], 1) / D**0.5, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        weights, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        output = output * fade + tl.sum(weights[:, None] * (codes.to(tl.float32) * step + minimum), 0)
        total, peak = total * fade + tl.sum(weights), new_peak
    tl.store(output_ptr + dims, output / total)


def request(length: int, device: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The query, cache, table and length of one request with one head. The table has no entry to spare."""
    if length < 1:
        raise ValueError(f"the sequence length is {length}; expected at least 1")
    generator = torch.Generator().manual_seed(0)
    pages = -(-length // BLOCK_SIZE)
    cache = torch.randint(0, 60, (pages, BLOCK_SIZE, 1, TurboQuant("k8v4").slot_size), generator=generator)
    query = torch.randn(1, 1, HEAD_SIZE, generator=generator)
    table = torch.randperm(pages, generator=generator)[None].int()
    return query.to(device), cache.byte().to(device), table.to(device), torch.tensor([length]).int().to(device)


def decode(length: int, variant: str, device: str = "cuda") -> Tensor:
    """One of the variants, or "kernellib" for our Triton kernel. "no mask" reads past the table: audit it instead."""
    query, cache, table, lengths = request(length, device)
    if variant == "kernellib":
        with kernellib.backend("triton"):
            return TurboQuant("k8v4", HEAD_SIZE, device).decode(query, cache, table, lengths)
    if variant not in VARIANTS:
        raise ValueError(f"variant is {variant!r}; expected one of {', '.join(VARIANTS)}, or kernellib")
    output = torch.empty_like(query)
    sizes = {"D": HEAD_SIZE, "BLOCK_SIZE": BLOCK_SIZE, "TILE": TILE}
    launch = bind(tail_kernel, torch.device(device), (1,), **sizes, VARIANT=variant, num_stages=1)
    launch(query, cache, table, lengths, output)
    return output


def every_variant(length: int) -> None:
    """A case for the auditor: the four variants in order, and then the tuned kernel."""
    for variant in (*VARIANTS, "kernellib"):
        decode(length, variant)


def slider_lengths(length: int) -> list[int]:
    """`length`, the start, middle and end of each page of its last tile, and the lengths of one and two whole tiles."""
    tile_start = (length - 1) // TILE * TILE
    pages = range(tile_start, tile_start + TILE, BLOCK_SIZE)
    return sorted({length, TILE, 2 * TILE, *(page + end for page in pages for end in (1, BLOCK_SIZE // 2, BLOCK_SIZE))})


def last_tiles(lengths: Sequence[int]) -> dict[int, dict[str, Access]]:
    """For each length and variant, the load of the block table for the last tile."""
    if not lengths or min(lengths) < 1 or max(lengths) > MAX_TRACED_LENGTH:
        raise ValueError(f"cannot trace these lengths; expected a length from 1 to {MAX_TRACED_LENGTH:,}")
    return {
        length: {variant: _last_tile(length, variant) for variant in (*VARIANTS, "kernellib")} for length in lengths
    }


def _last_tile(length: int, variant: str) -> Access:
    if variant == "kernellib":
        # Each iteration loads the pages of the next tile, so the last load is for a tile that does not exist.
        kernel, split, place = "turboquant_decode_kernel", (length - 1) // _decode_plan.MIN_SPLIT, -2
    else:
        kernel, split, place = "tail_kernel", 0, -1
    accesses = stepping.accesses(lambda: decode(length, variant, "cpu"), kernel, programs=[split])
    return [access for access in accesses if access.tensor.name == "table_ptr"][place]
