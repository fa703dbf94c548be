"""Paged decode is proved clean at production sizes through both calls, and compiles to the intended loads."""

import re
from dataclasses import replace

import pytest
import torch

import kernellib
from kernellib.audit.checks.run import analyse
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper, flash_attn_varlen_func
from kernellib.survey.field import own_cases

CACHE_BYTES = 10**11
# An arrival that does not wait for the copies, and computing warps that do not wait for one another.
MISTAKES = [
    (r"cp\.async\.mbarrier\.arrive\S* ", "mbarrier.arrive.shared.b64 _, "),
    (r"bar(rier)?\.sync\s+\S+, \S+;", ""),
]


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def decode(backend, lengths, layout, heads, kv_heads, head_size, page_size, **options):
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
    with kernellib.backend(backend):
        wrapper.run(empty(len(lengths), heads, head_size), cache, return_lse=True)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (([4096] * 56 + [32_768] * 7 + [0], "NHD", 32, 8, 128, 16), {}),
        (([131_072, 77, 5000], "HND", 40, 2, 256, 48), {"window_left": 100_000, "logits_soft_cap": 50}),
    ],
)
def test_any_page_with_a_100_gb_cache(run_case, arguments, options):
    attend, _ = (audited.launch for audited in run_case(lambda: decode("triton", *arguments, **options)).launches)
    assert next(it for it in attend.tensors if it.name == "indices_ptr").storage.contents is None
    # One tile of K and V ahead of the loop and one in it, each as 8 asynchronous loads of 16 bytes a thread.
    assert len(re.findall(r"cp\.async\.cg\.shared\.global.* 0x10,", attend.ptx)) == 2 * 2 * 8
    assert "mma.sync" in attend.ptx


def test_the_hopper_kernel_behind_the_wrapper(run_case):
    # Some blocks share a request, and some have several.
    lengths = [4096, 77, 0, 1, 2000, 300]
    attend, _ = (it.launch for it in run_case(lambda: decode("cute", lengths, "HND", 32, 8, 128, 16)).launches)
    assert "cp.async.mbarrier.arrive" in attend.ptx
    assert "cache_hint" not in attend.ptx, "with a hint, ptxas 12.9 can turn the copy into an illegal instruction"
    assert ".local" not in attend.ptx, "the sums stay in registers"
    for right, wrong in MISTAKES:
        faulty = replace(attend, ptx=re.sub(right, wrong, attend.ptx))
        assert [it.kind for it in analyse(faulty, quick=True).faults] == ["race"], right


@pytest.mark.parametrize("backend", ["cute", "triton"])
@pytest.mark.parametrize(
    ("tokens", "head_size", "page_size", "dtype"), [(1, 128, 1, torch.bfloat16), (3, 64, 64, torch.float8_e4m3fn)]
)
def test_any_table_lengths_and_offsets_with_a_100_gb_cache(run_case, backend, tokens, head_size, page_size, dtype):
    def case(batch=256, kv_heads=8):
        pages = CACHE_BYTES // (2 * page_size * kv_heads * head_size * dtype.itemsize)
        keys, values = empty(pages, page_size, kv_heads, 2 * head_size, dtype=dtype).split(head_size, -1)
        # An uninitialised index stands for every value that its type can hold.
        shapes = {"cu_seqlens_q": [batch + 1], "seqused_k": [batch], "block_table": [batch, 2**17 // page_size]}
        indices = {name: empty(*shape, dtype=torch.int32) for name, shape in shapes.items()}
        options = {"k_descale": empty(batch, kv_heads, dtype=torch.float32), "s_aux": empty(64), "causal": True}
        with kernellib.backend(backend):
            query = empty(batch * tokens, 64, head_size)
            flash_attn_varlen_func(query, keys, values, tokens, **indices, **options, return_softmax_lse=True)

    # With any offsets at all, two requests may have the same rows.
    assert len(run_case(case, skip=("race", "uninitialised")).launches) == 2


@pytest.mark.parametrize(("backend", "known"), [("cute", True), ("triton", False)])
def test_a_block_table_with_rising_offsets_under_every_check(run_case, backend, known):
    assert len(run_case(lambda: own_cases.block_table(1_000_000, 32, 8, backend, known)).launches) == 2
