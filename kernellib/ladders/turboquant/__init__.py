"""The speed ladder of TurboQuant's decode, on a cache of 4-bit keys and values."""

from torch import Tensor

import kernellib
from kernellib.ladders.ladder import Ladder, Rung, against_reference
from kernellib.ladders.turboquant import _packed_unpacking, _per_kv_head, _per_query_head
from kernellib.ladders.turboquant._problem import Batch, decode, make, traffic
from kernellib.ops.turboquant import _decode_plan

# The first two rungs hold a pointer for every code. With the shipped tile of 64 tokens, their registers would spill.
NARROW_TILE = 16


def public_decode(batch: Batch) -> list[Tensor]:
    return [batch.preset.decode(batch.query, batch.cache, batch.block_table, batch.seq_lens)]


def shipped_in_triton(batch: Batch) -> list[Tensor]:
    with kernellib.backend("triton"):
        return public_decode(batch)


LADDER = Ladder(
    family="turboquant",
    problem="8 requests of 32,768 tokens, with 32 query heads and 8 KV heads of 128, in 4-bit codes",
    make=make,
    traffic=traffic,
    error=against_reference(public_decode),
    tolerance=1e-2,
    rungs=[
        Rung(
            "a program for each query head",
            "Each program unpacks one split's tokens for one query head. It loads a byte for every code, and looks "
            "up every centroid in memory.",
            lambda batch: decode(batch, _per_query_head.decode_kernel, batch.query.shape[1], NARROW_TILE),
            [_per_query_head.load_codes, _per_query_head.load_fp16, _per_query_head.decode_kernel],
        ),
        Rung(
            "unpack once for each KV head",
            "The query heads that share a KV head become the columns of a matrix. Each tile is then unpacked once "
            "for all of them, and both products run on the tensor cores.",
            lambda batch: decode(batch, _per_kv_head.decode_kernel, batch.cache.shape[2], NARROW_TILE),
            [_per_query_head.load_codes, _per_query_head.load_fp16, _per_kv_head.decode_kernel],
        ),
        Rung(
            "unpack whole words in registers",
            "The centroids stay in registers, and each instruction unpacks two or four codes. The query is read in "
            "the order in which the codes come out. This frees enough "
            f"registers for a tile of {_decode_plan.TILE} tokens in place of {NARROW_TILE}.",
            lambda batch: decode(
                batch,
                _packed_unpacking.decode_kernel,
                batch.cache.shape[2],
                _decode_plan.TILE,
                maxnreg=_decode_plan.REGISTERS,
            ),
            [_packed_unpacking.decode_kernel],
        ),
        Rung(
            "wide loads (shipped in Triton)",
            "Each thread loads 16 bytes at a time in place of 2, from an aligned window that starts just before the "
            "field. The pages are looked up one tile ahead, so that those loads do not wait for the block table.",
            shipped_in_triton,
            [_decode_plan.load_width, shipped_in_triton],
        ),
        Rung(
            "whole pages through shared memory (shipped for Hopper)",
            "Bulk copies bring whole pages into shared memory while other warps compute. A table there turns a byte "
            "of a key into two centroids, and the values' codes go to the tensor cores as they are.",
            public_decode,
            [public_decode],
            needs_gpu=True,
        ),
    ],
)
