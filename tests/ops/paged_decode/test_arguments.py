"""Each bad argument raises, names itself, and changes nothing."""

import math
import re

import numpy as np
import pytest
import torch

import kernellib
from kernellib.ops.paged_decode import BatchDecodeWithPagedKVCacheWrapper, CUDAGraphBatchDecodeWithPagedKVCacheWrapper
from tests.ops.paged_decode.calls import Requests, assert_rows_close, int32, new_wrapper

# indptr is (0, 2, 3), and the cache has 5 pages.
REQUESTS = Requests([20, 3])
Q, CACHE = REQUESTS.q, REQUESTS.cache
BUFFERS = {
    "use_cuda_graph": True,
    "paged_kv_indptr_buffer": int32([0] * 3),
    "paged_kv_indices_buffer": int32([0] * 9),
    "paged_kv_last_page_len_buffer": int32([0] * 2),
}


def cases(*rows):
    return pytest.mark.parametrize(("changes", "message"), rows, ids=[message for _, message in rows])


def refuses(message):
    return pytest.raises(ValueError, match=re.escape(message))


@cases(
    ({"float_workspace_buffer": None}, "float_workspace_buffer is None"),
    ({"float_workspace_buffer": torch.empty(9)[1:]}, "a multiple of 16 bytes"),
    ({"float_workspace_buffer": torch.empty(9)[::2]}, "expected a contiguous tensor"),
    ({"float_workspace_buffer": torch.empty(9, device="meta")}, "float_workspace_buffer is on meta"),
    ({"kv_layout": "nhd"}, "kv_layout is 'nhd'"),
    ({"use_cuda_graph": True}, "paged_kv_indptr_buffer is None"),
    (BUFFERS | {"paged_kv_indices_buffer": torch.zeros(9).long()}, "paged_kv_indices_buffer has dtype torch.int64"),
    (BUFFERS | {"paged_kv_indices_buffer": int32([0] * 9)[::2]}, "paged_kv_indices_buffer has stride 2"),
    (BUFFERS | {"paged_kv_indptr_buffer": int32([0] * 2)}, "paged_kv_indptr_buffer has 2 entries"),
    ({"backend": "fa3"}, "backend='fa3' is not supported"),
    ({"jit_args": ["name"]}, "jit_args is not supported"),
    ({"jit_kwargs": {}}, "jit_kwargs is not supported"),
    ({"batch_invariant": True}, "batch_invariant=True is not supported"),
)
def test_the_constructor_refuses(changes, message):
    with refuses(message):
        BatchDecodeWithPagedKVCacheWrapper(**{"float_workspace_buffer": torch.empty(9)} | changes)


@cases(
    *[
        ({name: getattr(REQUESTS, name).to(dtype)}, f"{name} has dtype {dtype}; expected torch.int32")
        for name in ("indptr", "indices", "last_page_len")
        for dtype in (torch.int64, torch.uint32, torch.float32)
    ],
    ({"indices": [0, 1, 2]}, "indices is a list"),
    ({"indices": int32([[0, 1, 2]])}, "indices has shape [1, 3]"),
    ({"indices": int32([0, 1, 2], "meta")}, "indices is on meta"),
    ({"indptr": int32([0, 3])}, "indptr has 2 entries; expected one more than last_page_len's 2"),
    ({"indptr": int32([-1, 2, 3])}, "indptr[0] is -1"),
    ({"indptr": int32([0, 3, 2])}, "indptr[2] is 2; expected at least the 3 before it"),
    ({"indptr": int32([0, 2**31 - 1, -(2**31)])}, "indptr[2] is -2147483648"),  # In int32, that step is +1.
    ({"indptr": int32([0, 2, 4])}, "indices has 3 entries; expected at least indptr[-1] = 4"),
    ({"indices": int32([0, 1, -1])}, "indices[2] is -1"),
    ({"last_page_len": int32([4, 0])}, "last_page_len[1] is 0; expected 1 to page_size = 16"),
    ({"last_page_len": int32([17, 3])}, "last_page_len[0] is 17"),
    ({"indptr": int32([0, 3, 3]), "last_page_len": int32([4, -1])}, "last_page_len[1] is -1; expected 0 to"),
    ({"page_size": 2**30}, "indptr gives request 0 1,073,741,828 tokens"),
    ({"page_size": 0}, "page_size is 0"),
    ({"page_size": 16.0}, "page_size is 16.0"),
    ({"num_kv_heads": 0}, "num_kv_heads is 0"),
    ({"num_qo_heads": True}, "num_qo_heads is True"),
    ({"num_qo_heads": 7}, "num_qo_heads is 7; expected a multiple of num_kv_heads = 2"),
    ({"num_qo_heads": 2048}, "float_workspace_buffer has 1,048,576 bytes; expected at least 2,113,536"),
    ({"head_dim": 96}, "head_dim is 96"),
    ({"window_left": -2}, "window_left is -2"),
    ({"logits_soft_cap": -1}, "logits_soft_cap is -1.0"),
    ({"sm_scale": math.nan}, "sm_scale is nan"),
    ({"sm_scale": torch.tensor(1.0)}, "sm_scale is a Tensor"),
    ({"q_data_type": "float32"}, "q_data_type is 'float32'"),
    ({"kv_data_type": torch.float8_e4m3fn}, "kv_data_type is torch.float8_e4m3fn"),
    ({"o_data_type": "bfloat16"}, "o_data_type is torch.bfloat16; expected torch.float16"),
    ({"pos_encoding_mode": "ALIBI"}, "pos_encoding_mode='ALIBI' is not supported"),
    *[({name: int32([1, 1])}, f"{name} is not supported") for name in ("block_tables", "seq_lens")],
    *[({name: 1e4}, f"{name}=10000.0 is not supported") for name in ("rope_scale", "rope_theta")],
    *[({name: 2}, f"{name}=2 is not supported") for name in ("window_right", "fixed_split_size", "q_len_per_req")],
    *[
        ({name: True}, f"{name}=True is not supported")
        for name in ("is_causal", "use_token_head_sf", "v_sf_swizzled", "has_sinks")
    ],
)
def test_plan_refuses_and_the_last_plan_stands(changes, message):
    wrapper = REQUESTS.plan()
    with refuses(message):
        REQUESTS.plan(wrapper, **changes)
    assert_rows_close(wrapper.run(Q, CACHE), REQUESTS.expected()[0])


@cases(
    ({"indptr": int32([0, 2]), "last_page_len": int32([4])}, "use_cuda_graph fixes the batch size"),
    ({"indptr": int32([0, 2, 4]), "indices": int32([0] * 4)}, "expected at most the 3 of paged_kv_indices_buffer"),
    ({"indices": int32([0] * 3), "sm_scale": 1}, "sm_scale is 1.0; expected the 0.088"),
    ({"page_size": 32}, "page_size is 32; expected the 16 of the first plan"),
)
def test_a_graph_refuses_a_plan_that_it_could_not_follow(changes, message):
    wrapper = REQUESTS.plan(new_wrapper(graph_batch=2, graph_pages=3))
    with refuses(message):
        REQUESTS.plan(wrapper, **changes)
    assert_rows_close(wrapper.run(Q, CACHE), REQUESTS.expected()[0])


@cases(
    ({"q": None}, "q is None"),
    ({"q": Q.bfloat16()}, "q has dtype torch.bfloat16; expected torch.float16, the q_data_type that was planned"),
    ({"q": Q[:1]}, "q has shape [1, 8, 128]; expected [batch=2, num_qo_heads=8, head_dim=128]"),
    ({"q": Q[0, 0, 0]}, "q has shape []"),
    ({"q": Q.to("meta")}, "q is on meta; expected cpu, where float_workspace_buffer is"),
    ({"paged_kv_cache": CACHE[:, 0]}, "paged_kv_cache is [5, 16, 2, 128]; expected [pages, 2, page_size,"),
    ({"paged_kv_cache": CACHE.transpose(0, 1)}, "paged_kv_cache is [2, 5, 16, 2, 128]"),
    ({"paged_kv_cache": (CACHE[:, 0], None)}, "paged_kv_cache is ([5, 16, 2, 128], a NoneType)"),
    ({"paged_kv_cache": CACHE.transpose(2, 3)}, "paged_kv_cache's K has shape [5, 2, 16, 128]"),
    ({"paged_kv_cache": (CACHE[:, 0], CACHE[:4, 1])}, "paged_kv_cache's V has shape [4, 16, 2, 128]"),
    ({"paged_kv_cache": CACHE.float()}, "paged_kv_cache's K has dtype torch.float32"),
    ({"paged_kv_cache": CACHE.repeat(1, 1, 1, 1, 2)[..., ::2]}, "expected a last stride of 1"),
    ({"paged_kv_cache": CACHE[: REQUESTS.indices.max()]}, f"since indices names page {REQUESTS.indices.max()}"),
    ({"out": Q.float()}, "out has dtype torch.float32"),
    ({"out": "there"}, "out is a str"),
    ({"out": Q[:1].expand(2, -1, -1)}, "out is written, but its elements overlap"),
    ({"lse": torch.zeros(2, 7)}, "lse has shape [2, 7]"),
    ({"lse": torch.zeros(8).expand(2, -1)}, "lse is written, but its elements overlap"),
    ({"k_scale": torch.tensor(2.0)}, "k_scale is a Tensor"),
    ({"v_scale": math.inf}, "v_scale is inf"),
    ({"window_left": 4}, "window_left is 4; expected the -1 that was planned"),
    ({"enable_pdl": True}, "enable_pdl=True is not supported"),
    ({"sinks": torch.zeros(8)}, "sinks is not supported"),
    ({"q_len_per_req": 2}, "q_len_per_req=2 is not supported"),
    ({"skip_softmax_threshold_scale_factor": 0.5}, "skip_softmax_threshold_scale_factor=0.5 is not supported"),
    ({"kv_cache_sf": (Q, Q)}, "kv_cache_sf is not supported"),
)
def test_run_refuses_and_writes_nothing(changes, message):
    wrapper, out = REQUESTS.plan(), torch.ones_like(Q)
    with kernellib.backend("triton"), refuses(message):
        wrapper.run(**{"q": Q, "paged_kv_cache": CACHE, "out": out} | changes)
    assert (out == 1).all()


def test_dtypes_are_checked_in_upstreams_order():
    with refuses("indices has dtype"):
        REQUESTS.plan(indices=REQUESTS.indices.long(), last_page_len=REQUESTS.last_page_len.long())


def test_run_needs_a_plan():
    with refuses("run() was called before plan()"):
        new_wrapper().run(Q, CACHE)


def test_an_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match=r"plan\(\) got an unexpected keyword argument 'window'"):
        REQUESTS.plan(window=3)


def test_the_cute_kernel_needs_a_gpu():
    with kernellib.backend("cute"), refuses("'cute' back end"):
        REQUESTS.plan().run(Q, CACHE)


def test_upstreams_spellings_and_idle_values_are_accepted():
    buffers = list(BUFFERS.values())[1:]
    wrapper = CUDAGraphBatchDecodeWithPagedKVCacheWrapper(torch.empty(2**20, dtype=torch.uint8), *buffers, "NHD", True)
    table = (REQUESTS.indptr, REQUESTS.indices, REQUESTS.last_page_len)
    idle = {"rope_scale": None, "fixed_split_size": -1, "q_len_per_req": 1, "non_blocking": False}
    wrapper.begin_forward(*table, np.int64(8), 2, 128, 16, "NONE", -1, 0, data_type="bfloat16", **idle)
    output = wrapper.run(Q.bfloat16(), CACHE.bfloat16(), sinks=None, enable_pdl=False, window_left=-1)
    assert_rows_close(output, REQUESTS.expected()[0])
    assert wrapper.is_cuda_graph_enabled
    assert all(torch.equal(buffer[: len(given)], given) for buffer, given in zip(buffers, table, strict=True))


@pytest.mark.parametrize("name", ["indptr", "indices"])
def test_an_argument_may_overlap_the_buffers_that_a_plan_fills(name):
    memory = int32([0] * 20)
    wrapper = CUDAGraphBatchDecodeWithPagedKVCacheWrapper(new_wrapper()._workspace, memory[:3], memory[8:], memory[3:5])
    memory[1:4] = getattr(REQUESTS, name)
    REQUESTS.plan(wrapper, **{name: memory[1:4]})
    assert_rows_close(wrapper.run(Q, CACHE), REQUESTS.expected()[0])
