"""The engines' call, on every back end, against torch's attention in float64."""

import math

import pytest
import torch

import kernellib
from kernellib.incidents.gdn.overflow import allocate
from kernellib.ops.paged_decode import flash_attn_varlen_func, flash_attn_with_kvcache
from tests.ops.paged_decode.calls import assert_rows_close, every_backend, every_kernel, int32
from tests.ops.paged_decode.table_calls import FP8, Batch, assert_same, refuses

# A padded row, one token, fewer tokens than queries, no query, and a request that is split.
LENGTHS, QUERIES = [0, 1, 2, 17, 530], [1, 1, 3, 0, 2]


@every_backend
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "head_size", "group", "page_size", "tokens"),
    [
        (torch.bfloat16, None, 128, 4, 16, 1),
        (torch.float16, None, 64, 7, 1, 3),
        (torch.float16, None, 256, 5, 64, 8),  # Several programs or warps share the rows of a KV head.
        (torch.bfloat16, FP8, 128, 8, 5, 2),
        (torch.float16, FP8, 256, 1, 16, 1),
        (FP8, FP8, 64, 2, 64, 4),
    ],
)
def test_agrees_with_torch(backend, device, dtype, cache_dtype, head_size, group, page_size, tokens):
    queries = [min(count, tokens) for count in QUERIES[:-1]] + [tokens]
    batch = Batch(LENGTHS, queries, 2, group, head_size, page_size, dtype, cache_dtype, device)
    batch.assert_attends(backend, **batch.scales(), **batch.sinks())


@every_backend
@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"causal": False, "window_size": (0, 0)},
        {"causal": False, "window_size": (300, -1), "softcap": 1.5},
        {"window_size": (1, -1), "softmax_scale": 3.0},  # Scores in the hundreds.
    ],
    ids=str,
)
def test_masks_caps_and_scales(backend, device, options):
    Batch(LENGTHS, QUERIES, kv_heads=1, device=device).assert_attends(backend, **options)


@every_backend
def test_every_fp8_number_is_read_exactly(backend, device):
    batch = Batch([1], head_size=256, kv_heads=1, group=1, cache_dtype=FP8, device=device)
    numbers = torch.arange(256, device=device).to(torch.uint8)
    batch.values.view(torch.uint8)[1, 0, 0] = numbers
    torch.testing.assert_close(batch.attend(backend)[0][0, 0], numbers.view(FP8).half(), atol=0, rtol=0, equal_nan=True)


@every_backend
@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40])
def test_a_query_beyond_the_range_of_fp16_with_an_fp8_cache(backend, device, factor):
    batch = Batch([40], dtype=torch.bfloat16, cache_dtype=FP8, device=device)
    batch.q *= factor
    batch.assert_attends(backend, softmax_scale=0.1 / factor)


@every_backend
def test_bad_pages_and_lengths_touch_no_memory(backend, device):
    batch = Batch([530, 530, 40, 40, 530, 9, 9, 40], kv_heads=1, device=device)
    expected = batch.expected()
    table, lengths = batch.table, int32(batch.lengths, device)
    table[0, 33], table[1, 20], table[2, 0], table[3, 2] = -(2**31), len(batch.keys), -1, 2**31 - 1
    table[4, 0], table[4, 30], lengths[5], lengths[6] = -1, len(batch.keys), -(2**31), table.shape[1] * 16 + 1
    output, lse = batch.attend(backend, seqused_k=lengths)
    assert (output[[0, 2, 5]] == 0).all()
    assert (lse[:, [0, 2, 5]] == -math.inf).all()
    assert output[[1, 3, 4, 6]].isnan().all()
    assert lse[:, [1, 3, 4, 6]].isnan().all()
    assert_rows_close(output[7], expected[0][7])


@every_backend
def test_pages_behind_the_window_may_have_been_freed(backend, device):
    batch = Batch([100, 100], [1, 3], kv_heads=1, device=device)
    batch.table[0, :4], batch.table[1, :3] = -1, 2**30
    with kernellib.checked():
        batch.assert_attends(backend, window_size=(35, 0))


@every_backend
def test_rows_of_no_request_stay_and_bad_offsets_give_nan(backend, device):
    batch = Batch([9, 9, 9], [2, 3, 2], kv_heads=1, device=device)
    room = torch.full((9, 4, 128), 7.0, dtype=torch.float16, device=device)
    batch.attend(backend, cu_seqlens_q=int32([0, 2, 6, 2**31 - 1], device), out=room[1:-1])
    assert_rows_close(room[1:3], batch.expected()[0][:2])
    assert room[[3, 4, 5, 7]].isnan().all()
    assert (room[[0, 6, 8]] == 7).all()


@every_backend
def test_strided_views_and_separate_caches(backend, device):
    batch = Batch([5, 300], [2, 2], device=device)
    scale, out = torch.full((1,), 0.5, device=device), torch.empty_like(batch.q).mT.contiguous().mT
    options = {"k_descale": scale.expand(2, 2), "s_aux": torch.randn(8, 2, device=device)[:, 0]}
    views = {
        "q": torch.stack([batch.q, batch.q], -1)[..., 1],
        "k": batch.keys.transpose(1, 2).contiguous().transpose(1, 2),
        "v": batch.values.contiguous(),
        "block_table": batch.table.repeat(1, 2)[:, : batch.table.shape[1]],
        "seqused_k": int32([5, 0, 300], device)[::2],
        "cu_seqlens_q": int32([0, 0, 2, 0, 4], device)[::2],
    }
    results = batch.attend(backend, **options, **views, out=out)
    assert results[0] is out
    assert_same(results, batch.expected(**options))


@every_backend
def test_the_call_that_sglang_makes(backend, device):
    batch = Batch([70, 70], [3, 3], page_size=1, device=device)
    given, sinks = batch.arguments(), batch.sinks()
    common = {"page_table": batch.table, "causal": True, "sinks": sinks["s_aux"], "return_softmax_lse": True, "ver": 3}
    ragged = {"cu_seqlens_q": given["cu_seqlens_q"], "cu_seqlens_k_new": int32([0, 70, 140], device), "max_seqlen_q": 3}
    caches = (batch.keys, batch.values)
    with kernellib.backend(backend):
        flat = flash_attn_with_kvcache(batch.q, *caches, cache_seqlens=given["seqused_k"], **ragged, **common)
        output, lse = flash_attn_with_kvcache(batch.q.unflatten(0, (2, 3)), *caches, cache_seqlens=70, **common)
    assert (output.shape, lse.shape) == ((2, 3, 8, 128), (2, 8, 3))
    assert_same(flat, batch.expected(**sinks))
    assert_same((output.flatten(0, 1), lse.transpose(0, 1).flatten(1)), batch.expected(**sinks))


@every_backend
def test_an_empty_batch(backend, device):
    output, lse = Batch([], device=device).attend(backend)
    assert (output.shape, lse.shape) == ((0, 8, 128), (8, 0))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_one_split_a_request_has_the_same_bits_in_any_batch(device):
    batch = Batch([400, 9], kv_heads=1, device=device)
    alone = {name: tensor[:-1] for name, tensor in batch.arguments().items() if name in ("seqused_k", "cu_seqlens_q")}
    first = batch.attend("triton", num_splits=1, block_table=batch.table[:1], **alone)[0][0]
    assert torch.equal(first, batch.attend("triton", num_splits=1)[0][0])


@every_kernel
@pytest.mark.parametrize("dtype", [torch.float16, FP8])
def test_a_cache_past_2_to_the_32_bytes(backend, device, dtype):
    """The same tokens in a small cache, and in the pages around elements 2**31 and 2**32 of a large one."""
    batch = Batch([48], kv_heads=3, group=1, cache_dtype=dtype, device=device)
    page_elements = 16 * 3 * 256
    pages = [2**31 // page_elements, 2**32 // page_elements, 2**32 // page_elements + 9]
    large = allocate((pages[-1] + 1) * page_elements * dtype.itemsize // 2, torch.float16, device)
    keys, values = large.view(dtype).view(-1, 16, 3, 256).split(128, -1)
    for page, small_page in zip(pages, batch.table[0].tolist(), strict=False):
        keys[page], values[page] = batch.keys[small_page], batch.values[small_page]
    assert_same(batch.attend(backend, k=keys, v=values, block_table=int32([pages], device)), batch.expected())


@every_backend
def test_torch_compile_traces_the_whole_call(backend, device):
    torch.compiler.reset()
    batch = Batch([70, 3], [2, 1], cache_dtype=FP8, device=device)
    step = torch.compile(flash_attn_varlen_func, fullgraph=True, backend="aot_eager")
    options = batch.scales() | {"window_size": [50, 0]}
    with kernellib.backend(backend):
        results = step(**batch.arguments(), **options, return_softmax_lse=True, fa_version=3, alibi_slopes=None)
    assert_same(results, batch.expected(**options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": None}, "q is None"),
        ({"q": torch.zeros(2, 7, 128).half()}, "q has 7 heads; expected a multiple of the 2 of k"),
        ({"q": torch.zeros(2, 8, 128)}, "q has dtype torch.float32"),
        ({"k": torch.zeros(4, 16, 2, 128).bfloat16()}, "k has dtype torch.bfloat16; expected torch.float16 or"),
        ({"v": torch.zeros(4, 16, 2, 256).half()[..., ::2]}, "v has strides"),
        ({"block_table": None}, "block_table is None"),
        ({"block_table": torch.zeros(2, 3).long()}, "block_table has dtype torch.int64"),
        ({"block_table": int32([[0]]).expand(2, 2**27)}, "block_table has room for"),
        ({"seqused_k": int32([1])}, r"block_table has shape \[2, 3\]; expected \[batch=1"),
        ({"cu_seqlens_q": int32([0, 1])}, "cu_seqlens_q has shape"),
        ({"k_descale": torch.ones(1)}, "k_descale has shape"),
        ({"s_aux": torch.ones(2)}, "s_aux has shape"),
        ({"out": torch.zeros(1, 8, 128).half().expand(2, -1, -1)}, "out is written"),
        ({"max_seqlen_q": 9}, "max_seqlen_q is 9; expected a whole number, from 1 to 8"),
        ({"window_size": 5}, "window_size is 5"),
        ({"window_size": (5, 1), "causal": False, "max_seqlen_q": 4}, r"window_size\[1\] is 1"),
        ({"softcap": -1}, "softcap is -1"),
        ({"dropout_p": 0.1}, "dropout_p=0.1 is not supported"),
        ({"alibi_slopes": torch.ones(8)}, "alibi_slopes is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(changes, message):
    with refuses(message):
        Batch([20, 3]).attend("triton", **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seqused_k": int32([20, 49])}, r"seqused_k\[1\] is 49; expected at most the 48"),
        ({"seqused_k": int32([20, 17])}, r"block_table\[1, 1\] is 1073741824"),
        ({"cu_seqlens_q": int32([0, 2, 2])}, "gives request 0 the rows from 0 up to 2"),
    ],
)
def test_bad_contents_are_named_on_request(changes, message):
    with kernellib.checked(), refuses(message):
        Batch([20, 3]).attend("triton", **changes)


def test_sglangs_names_are_in_the_messages():
    batch = Batch([20, 3])
    with refuses("cache_seqlens is None"):
        flash_attn_with_kvcache(batch.q[:, None], batch.keys, batch.values, page_table=batch.table)
    with refuses("k is not supported"):
        flash_attn_with_kvcache(batch.q[:, None], batch.keys, batch.values, page_table=batch.table, k=batch.q)
