"""FlashInfer issue 1654: an int64 `last_page_len`, read as int32 words. Our kernel gets the misread lengths."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernellib.incidents.devices import in_triton
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper, _plan, _schedule
from kernellib.ops.paged_decode._page_table import PageTable

# Four query heads share each KV head, as in Llama 3 8B.
GROUP, HEAD_SIZE = 4, 128
SPARE_PAGES = 3
WORKSPACE_BYTES = 2**23


class Batch(NamedTuple):
    indptr: Tensor
    indices: Tensor
    last_page_len: Tensor
    query: Tensor
    cache: Tensor

    @property
    def page_size(self) -> int:
        return self.cache.shape[2]

    def pages(self) -> list[list[int]]:
        return [each.tolist() for each in self.indices.split(self.indptr.diff().tolist())]

    def lengths(self, last_page_len: Tensor) -> list[int]:
        table = PageTable(self.indptr.numpy(), last_page_len.numpy())
        return table.lengths(self.page_size).tolist()


def make_batch(lengths: Sequence[int], page_size: int, device: str, kv_heads: int = 1, first_page: int = 0) -> Batch:
    """Requests in shuffled pages. Places that hold no token hold stale numbers, as in a server.

    The pages before `first_page` are never written, so on a CPU they take no memory.
    """
    if not lengths or min(lengths) < 1 or page_size < 1:
        raise ValueError(f"the lengths are {list(lengths)} and the page size {page_size}; expected each at least 1")
    generator = torch.Generator().manual_seed(0)
    indptr = torch.tensor([0, *(-(-length // page_size) for length in lengths)]).cumsum(0).int()
    pages = int(indptr[-1]) + SPARE_PAGES
    query = torch.randn(len(lengths), GROUP * kv_heads, HEAD_SIZE, generator=generator).half().to(device)
    page_shape = (2, page_size, kv_heads, HEAD_SIZE)
    cache = torch.empty(first_page + pages, *page_shape, dtype=torch.float16, device=device)
    cache[first_page:] = torch.randn(pages, *page_shape, generator=generator).half().to(device)
    return Batch(
        indptr,
        first_page + torch.tensor(random.Random(0).sample(range(pages), pages - SPARE_PAGES), dtype=torch.int32),
        ((torch.tensor(lengths) - 1) % page_size + 1).int(),
        query,
        cache,
    )


def misread(last_page_len: Tensor) -> Tensor:
    """What a kernel sees through an `int32_t *` to this tensor."""
    return last_page_len.view(torch.int32)[: len(last_page_len)]


def plan(batch: Batch, **changes: Any) -> BatchDecodeWithPagedKVCacheWrapper:
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=batch.cache.device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace)
    table = batch._replace(**changes)
    heads, kv_heads = batch.query.shape[1], batch.cache.shape[3]
    wrapper.plan(table.indptr, table.indices, table.last_page_len, heads, kv_heads, HEAD_SIZE, batch.page_size)
    return wrapper


def decode(batch: Batch) -> Tensor:
    with in_triton():
        return plan(batch).run(batch.query, batch.cache)


def decode_unchecked(batch: Batch, last_page_len: Tensor) -> Tensor:
    """The buggy variant. A misread length is never more than a page, so it stays inside the request's own pages."""
    wrapper = plan(batch)
    table = PageTable(batch.indptr.numpy(), misread(last_page_len).numpy())
    spans = table.spans(batch.page_size, window_left=-1)
    schedule = _schedule.make_schedule(spans, wrapper._workers, _plan.tile_tokens(HEAD_SIZE), may_split=True)
    wrapper._upload(table, batch.indices[: table.entries], [spans, *schedule])
    return wrapper.run(batch.query, batch.cache)


def relative_errors(output: Tensor, expected: Tensor) -> list[float]:
    output, expected = output.float().flatten(1), expected.float().flatten(1)
    return ((output - expected).norm(dim=1) / expected.norm(dim=1)).tolist()


def refusals(batch: Batch) -> dict[str, str]:
    """What the public wrapper says to each mistake."""
    mistakes = {
        "int64 lengths": {"last_page_len": batch.last_page_len.long()},
        "the same words, already misread": {"last_page_len": misread(batch.last_page_len.long())},
        "a length past the page": {"last_page_len": batch.last_page_len + batch.page_size},
        "offsets that decrease": {"indptr": batch.indptr.flip(0)},
        "a negative page": {"indices": -1 - batch.indices},
        "a page past the cache": {"indices": batch.indices + len(batch.cache)},
    }
    messages = {}
    for mistake, changes in mistakes.items():
        try:
            plan(batch, **changes).run(batch.query, batch.cache)
        except ValueError as error:
            messages[mistake] = str(error)
        else:
            messages[mistake] = "accepted"
    return messages


def segments(lengths: Sequence[int], workers: int) -> list[dict[str, int]]:
    """The rows of the real schedule's `segments` table, each with the worker that it is given to."""
    spans = torch.tensor([(0, 0, length) for length in lengths]).numpy()
    schedule = _schedule.make_schedule(spans, workers, _plan.tile_tokens(HEAD_SIZE), may_split=True)
    return [
        {"worker": worker, "request": request, "first": first, "end": end, "slot": slot}
        for worker, share in enumerate(schedule.shares)
        for request, _, first, end, slot in schedule.segments[slice(*share)].tolist()
    ]


def shares(lengths: Sequence[int], workers: int) -> list[list[tuple[int, int]]]:
    """For each worker of the real schedule, its segments as (request, tokens)."""
    rows = segments(lengths, workers)
    return [
        [(row["request"], row["end"] - row["first"]) for row in rows if row["worker"] == worker]
        for worker in range(workers)
    ]
