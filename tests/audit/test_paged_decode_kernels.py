"""Paged decode is proved clean at production sizes, through its wrapper, and compiles to the loads it was built for."""

import re

import pytest
import torch

from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper

CACHE_BYTES = 10**11


def decode(lengths, layout, heads, kv_heads, head_size, page_size, **options):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="cuda")

    counts = torch.tensor([0, *(-(-length // page_size) for length in lengths)])
    indptr, last_page_len = counts.cumsum(0).int(), ((torch.tensor(lengths) - 1) % page_size + 1).int()
    buffers = [empty(size, dtype=torch.int32) for size in (len(indptr), int(indptr[-1]), len(lengths))]
    wrapper = BatchDecodeWithPagedKVCacheWrapper(empty(2**26), layout, True, False, *buffers)
    sizes = (heads, kv_heads, head_size, page_size)
    wrapper.plan(indptr, torch.arange(int(indptr[-1])).int(), last_page_len, *sizes, q_data_type="bfloat16", **options)
    # An uninitialised index stands for every value that its type can hold.
    buffers[1].copy_(torch.empty_like(buffers[1]))
    page = (page_size, kv_heads) if layout == "NHD" else (kv_heads, page_size)
    cache = empty(CACHE_BYTES // (4 * page_size * kv_heads * head_size), 2, *page, head_size)
    wrapper.run(empty(len(lengths), heads, head_size), cache, return_lse=True)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (([4096] * 56 + [32_768] * 7 + [0], "NHD", 32, 8, 128, 16), {}),
        (([131_072, 77, 5000], "HND", 40, 2, 256, 48), {"window_left": 100_000, "logits_soft_cap": 50}),
    ],
)
def test_any_page_with_a_100_gb_cache(run_case, arguments, options):
    attend, _ = (audited.launch for audited in run_case(lambda: decode(*arguments, **options)).launches)
    assert next(it for it in attend.tensors if it.name == "indices_ptr").storage.contents is None
    # One tile of K and V ahead of the loop and one in it, each as 8 asynchronous loads of 16 bytes a thread.
    assert len(re.findall(r"cp\.async\.cg\.shared\.global.* 0x10,", attend.ptx)) == 2 * 2 * 8
    assert "mma.sync" in attend.ptx
