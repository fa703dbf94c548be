"""The speed ladder of paged decode, on a batch of one long request among many short ones."""

from torch import Tensor

import kernellib
from kernellib.ladders.ladder import Ladder, Rung, against_reference
from kernellib.ladders.paged_decode import _fixed_splits, _per_kv_head, _per_query_head
from kernellib.ladders.paged_decode._problem import Batch, make, traffic
from kernellib.ops.paged_decode import _plan


def shipped(batch: Batch) -> list[Tensor]:
    return [batch.wrapper.run(batch.query, (batch.keys, batch.values))]


def shipped_in_triton(batch: Batch) -> list[Tensor]:
    with kernellib.backend("triton"):
        return shipped(batch)


LADDER = Ladder(
    family="paged_decode",
    problem="One request of 131,072 tokens and 127 of 1,000, with 32 query heads and 8 KV heads of 128, in bf16",
    make=make,
    traffic=traffic,
    error=against_reference(shipped),
    tolerance=1e-2,
    rungs=[
        Rung(
            "a program for each query head",
            "Each program walks through all the tokens of one request, for one query head.",
            _per_query_head.decode,
            [_per_query_head.decode_kernel, _per_query_head.decode],
        ),
        Rung(
            "a program for each KV head",
            "The query heads that share a KV head become the rows of a matrix. Each tile is then loaded once for all "
            "of them, and both products run on the tensor cores.",
            _per_kv_head.decode,
            [_per_kv_head.decode_kernel, _per_kv_head.decode],
        ),
        Rung(
            "split every request",
            f"Each request is cut into {_fixed_splits.SPLITS} splits that run side by side, and a second kernel "
            "merges their results.",
            _fixed_splits.decode,
            [_fixed_splits.decode_kernel, _fixed_splits.decode],
        ),
        Rung(
            "equal shares (shipped in Triton)",
            "The host lays the requests end to end and cuts that line into equal shares, exactly as many as the card "
            "can run at once. Only the requests that a cut falls in need a merge.",
            shipped_in_triton,
            [_plan.count_workers, shipped_in_triton],
        ),
        Rung(
            "a ring of stages in shared memory (shipped for Hopper)",
            "One block stays on each SM. Four of its warps copy pages into shared memory without a pause, even between "
            "requests, while the others compute. The blocks work out their equal shares themselves.",
            shipped,
            [shipped],
            needs_gpu=True,
        ),
    ],
)
