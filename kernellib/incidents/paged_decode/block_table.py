"""A batch in the form in which the engines pass it: a block table, with lengths and query offsets on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kernellib.incidents.paged_decode import lengths as paged

PAGE_SIZE = 16


class TableBatch(NamedTuple):
    query: Tensor
    keys: Tensor
    values: Tensor
    query_offsets: Tensor
    lengths: Tensor
    table: Tensor


def make_batch(
    lengths: Sequence[int], queries: Sequence[int], kv_heads: int = 2, first_page: int = 0, fp8: bool = False
) -> TableBatch:
    """Request b has `lengths[b]` tokens, of which the last `queries[b]` are its query tokens. Spare entries are -1."""
    batch = paged.make_batch(lengths, PAGE_SIZE, "cuda", kv_heads, first_page)
    keys, values = (batch.cache.to(torch.float8_e4m3fn) if fp8 else batch.cache).unbind(1)
    query = torch.randn(sum(queries), *batch.query.shape[1:], generator=torch.Generator().manual_seed(1)).half()
    table = pad_sequence([torch.tensor(pages) for pages in batch.pages()], batch_first=True, padding_value=-1)
    indices = (torch.tensor([0, *queries]).cumsum(0), torch.tensor(lengths), table)
    return TableBatch(query.to("cuda"), keys, values, *(each.int().to("cuda") for each in indices))
