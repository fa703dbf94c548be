"""Every back end against torch's attention in float64."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernellib
from tests.ops.paged_decode.calls import (
    Requests,
    assert_attends,
    assert_rows_close,
    every_backend,
    int32,
    new_wrapper,
    without_cute,
)

# No token, one, a full page, one more, a full tile, and a request that several workers share.
LENGTHS = [0, 1, 16, 17, 64, 900]


def assert_decodes(requests, backend, **options):
    with kernellib.backend(backend):
        results = requests.plan(**options).run(requests.q, requests.cache, return_lse=True)
    assert_attends(results, requests.expected(**options))


@every_backend
@pytest.mark.parametrize(
    ("dtype", "head_size", "group", "page_size"),
    [
        (torch.float16, 128, 4, 16),
        (torch.bfloat16, 128, 1, 1),
        (torch.bfloat16, 64, 7, 5),  # Neither is a power of two.
        (torch.float16, 256, 8, 256),  # A page of several tiles.
        (torch.float16, 128, 20, 48),  # Two programs for each KV head.
    ],
)
def test_agrees_with_torch(backend, device, dtype, head_size, group, page_size):
    assert_decodes(Requests(LENGTHS, 2, group, head_size, page_size, dtype, device), backend)


@every_backend
@pytest.mark.parametrize(
    "options",
    [
        {"window_left": 0},
        {"window_left": 16},
        {"window_left": 700, "logits_soft_cap": 1.5},
        {"window_left": 2**70, "sm_scale": 3.0},  # Scores in the hundreds.
        {"logits_soft_cap": 1e7},  # tanh must keep its digits near 0.
        {"sm_scale": 0},
    ],
    ids=str,
)
def test_windows_caps_and_scales(backend, device, options):
    requests = Requests(LENGTHS, kv_heads=1, device=device)
    with kernellib.backend(backend):
        results = requests.plan(**options).run_return_lse(requests.q, requests.cache)
    assert_attends(results, requests.expected(**options | {"window_left": min(options.get("window_left", -1), 10**6)}))


@every_backend
@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(0, 40) | st.integers(0, 700), min_size=1, max_size=5),
    page_size=st.sampled_from([3, 16]),
    window_left=st.integers(-1, 400),
)
def test_any_batch(backend, device, lengths, page_size, window_left):
    assert_decodes(Requests(lengths, 1, page_size=page_size, device=device), backend, window_left=window_left)


@every_backend
@pytest.mark.parametrize("layout", ["NHD", "HND"])
@pytest.mark.parametrize("page_size", [1, 16])
def test_every_form_of_the_cache_gives_the_same_bits(backend, device, layout, page_size):
    requests = Requests([70], page_size=page_size, device=device)
    cache = requests.cache if layout == "NHD" else requests.cache.transpose(2, 3).contiguous()
    keys, values = cache.unbind(1)
    forms = [(keys.contiguous(), values), [keys, values.contiguous()]]
    if page_size == 1:
        forms = [cache.flatten(2, 3), (keys.flatten(1, 2), values.flatten(1, 2))]
    wrapper = requests.plan(new_wrapper(device, layout))
    with kernellib.backend(backend):
        output = wrapper.run(requests.q, cache)
        assert all(torch.equal(wrapper.run(requests.q, form), output) for form in forms)
    assert_rows_close(output, requests.expected()[0])


@without_cute
def test_strided_and_misaligned_views(backend, device):
    def spread(tensor, step):
        """The same values, from an odd address, and with rows of an odd length."""
        room = tensor.new_full((*tensor.shape[:-1], step * tensor.shape[-1] + 1), math.nan)
        return room[..., 1::step].copy_(tensor)

    requests = Requests([5, 600], device=device)
    out, lse = spread(requests.q, 2), torch.zeros(8, 2, device=device).T
    table = {name: getattr(requests, name).to(device) for name in ("indptr", "indices", "last_page_len")}
    with kernellib.backend(backend):
        wrapper = requests.plan(**{name: tensor.repeat_interleave(2)[::2] for name, tensor in table.items()})
        results = wrapper.run(spread(requests.q, 3), spread(requests.cache, 1), out=out, lse=lse, return_lse=True)
    assert results[0] is out
    assert results[1] is lse
    assert_attends(results, requests.expected())
    assert out._base[..., ::2].isnan().all()


@every_backend
def test_the_three_scales(backend, device):
    requests = Requests([9, 600], kv_heads=1, device=device)
    with kernellib.backend(backend):
        wrapper = requests.plan(logits_soft_cap=4.0)
        results = wrapper.run_return_lse(requests.q, requests.cache, q_scale=0.5, k_scale=3, v_scale=-2.0)
    output, lse = requests.expected(logits_soft_cap=4.0, sm_scale=1.5 * 128**-0.5)
    assert_attends(results, (-2 * output, lse))


@every_backend
def test_entries_that_no_request_owns_are_never_used(backend, device):
    requests = Requests([20, 0, 3], device=device)
    table = {"indptr": requests.indptr + 1, "indices": int32([-5, *requests.indices, 2**31 - 1])}
    with kernellib.backend(backend), kernellib.checked():
        wrapper = requests.plan(**table, last_page_len=int32([4, 1, 3]))
        assert_attends(wrapper.run_return_lse(requests.q, requests.cache), requests.expected())


@every_backend
def test_a_nan_reaches_the_heads_that_read_it_and_no_others(backend, device):
    requests = Requests([600, 9], device=device)
    requests.cache[requests.indices[20], 0, 3, 1, 0] = math.nan
    with kernellib.backend(backend):
        output = requests.plan().run(requests.q, requests.cache)
    assert output[0, 4:].isnan().all()
    assert output.isnan().sum() == 4 * 128


@every_backend
def test_an_empty_batch(backend, device):
    requests = Requests([], device=device)
    with kernellib.backend(backend):
        output, lse = requests.plan().run_return_lse(requests.q, requests.cache)
    assert (output.shape, lse.shape) == ((0, 8, 128), (0, 8))


@without_cute
def test_without_splits_a_request_has_the_same_bits_in_any_batch(backend, device):
    requests = Requests([700, 300], kv_heads=1, device=device)
    with kernellib.backend(backend):
        together = requests.plan(disable_split_kv=True).run_return_lse(requests.q, requests.cache)
        wrapper = requests.plan(indptr=requests.indptr[:2], last_page_len=int32([12]), disable_split_kv=True)
        alone = wrapper.run_return_lse(requests.q[:1], requests.cache)
    assert all(torch.equal(one[:1], other) for one, other in zip(together, alone, strict=True))
    assert_attends(together, requests.expected())


def test_autocast_changes_nothing():
    requests = Requests([40, 3])
    with torch.autocast("cpu"):
        output = requests.plan().run(requests.q, requests.cache)
    assert torch.equal(output, requests.plan().run(requests.q, requests.cache))
