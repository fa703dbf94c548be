"""FlashInfer issue 1654: an int64 `last_page_len`, read as int32 words. Our kernel gets the misread lengths."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernellib import audit
from kernellib.audit import LaneTrace
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper, _plan, _schedule
from kernellib.ops.paged_decode._page_table import PageTable

HEADS, KV_HEADS, HEAD_SIZE = 4, 1, 128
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
        table = PageTable(self.indptr.numpy(), self.indices.numpy(), last_page_len.numpy())
        return table.lengths(self.page_size).tolist()


def make_batch(lengths: Sequence[int], page_size: int, device: str) -> Batch:
    """Requests in shuffled pages. Places that hold no token hold stale numbers, as in a server."""
    if not lengths or min(lengths) < 1 or page_size < 1:
        raise ValueError(f"the lengths are {list(lengths)} and the page size {page_size}; expected each at least 1")
    generator = torch.Generator().manual_seed(0)
    indptr = torch.tensor([0, *(-(-length // page_size) for length in lengths)]).cumsum(0).int()
    pages = int(indptr[-1]) + SPARE_PAGES
    return Batch(
        indptr,
        torch.tensor(random.Random(0).sample(range(pages), pages - SPARE_PAGES), dtype=torch.int32),
        ((torch.tensor(lengths) - 1) % page_size + 1).int(),
        torch.randn(len(lengths), HEADS, HEAD_SIZE, generator=generator).half().to(device),
        torch.randn(pages, 2, page_size, KV_HEADS, HEAD_SIZE, generator=generator).half().to(device),
    )


def misread(last_page_len: Tensor) -> Tensor:
    """What a kernel sees through an `int32_t *` to this tensor."""
    return last_page_len.view(torch.int32)[: len(last_page_len)]


def plan(batch: Batch, **changes: Any) -> BatchDecodeWithPagedKVCacheWrapper:
    workspace = torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=batch.cache.device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace)
    table = batch._replace(**changes)
    wrapper.plan(table.indptr, table.indices, table.last_page_len, HEADS, KV_HEADS, HEAD_SIZE, batch.page_size)
    return wrapper


def decode(batch: Batch) -> Tensor:
    return plan(batch).run(batch.query, batch.cache)


def decode_unchecked(batch: Batch, last_page_len: Tensor) -> Tensor:
    """The faulty twin. A misread length is never more than a page, so it stays inside the request's own pages."""
    wrapper = plan(batch)
    assert wrapper._settings is not None
    table = PageTable(batch.indptr.numpy(), batch.indices.numpy(), misread(last_page_len).numpy())
    wrapper._adopt(table, wrapper._settings, window_left=-1, may_split=True)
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


def first_keys(length: int, page_size: int) -> LaneTrace:
    """The lanes of the real kernel as it starts to load a request's keys."""
    launch = audit.launches(lambda: decode(make_batch([length], page_size, "cuda")))[0]
    return audit.trace(launch, "keys_ptr")


def shares(lengths: Sequence[int], workers: int) -> list[list[tuple[int, int]]]:
    """For each worker of the real schedule, its segments as (request, tokens)."""
    spans = torch.tensor([(0, 0, length) for length in lengths]).numpy()
    schedule = _schedule.make_schedule(spans, workers, _plan.tile_tokens(HEAD_SIZE), may_split=True)
    segments = [(request, end - first) for request, _, first, end, _ in schedule.segments.tolist()]
    return [segments[first:end] for first, end in schedule.shares]
