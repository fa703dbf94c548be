"""The functions that return whole rows show each cut exactly."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernellib
from kernellib.ops import sampling
from tests.ops.sampling.rows import above, every_backend, every_kernel, kept_probs, make_logits

INF, NAN = float("inf"), float("nan")


def assert_top_p_set(kept, probs, top_p):
    mass, kept = above(probs)[1], kept.cpu().numpy()
    assert kept[(mass < top_p - 1e-5) & (probs.cpu().numpy() > 0)].all()
    assert not kept[mass >= top_p + 1e-5].any()
    assert probs[kept].min() > probs[~kept].max() if not kept.all() else True, "a tie was split"


@every_backend
@pytest.mark.parametrize("vocabulary", [111, 32_000, 151_936, 248_320])
@pytest.mark.parametrize("shape", ["peaked", "flat"])
def test_real_vocabularies(backend, device, vocabulary, shape):
    # Half of the sizes have ties at the cut.
    logits = make_logits(shape, vocabulary).to(torch.bfloat16 if vocabulary in (111, 151_936) else torch.float32)
    probs = logits.float().softmax(-1).to(device)
    with kernellib.backend(backend):
        by_k, by_p = sampling.top_k_renorm_probs(probs, 50), sampling.top_p_renorm_probs(probs, 0.9)
    expected = kept_probs(probs[0], top_k=50)
    assert np.array_equal(by_k[0].cpu() > 0, expected > 0)
    np.testing.assert_allclose(by_k[0].cpu(), expected, rtol=1e-5)
    assert_top_p_set(by_p[0] > 0, probs[0], 0.9)
    torch.testing.assert_close(by_p, probs * (by_p > 0) / probs[by_p > 0].double().sum().float(), rtol=1e-5, atol=0)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_top_k_for_each_row(backend, device, dtype):
    # Beyond the 16 blocks, one short of everything, everything, and three ways of saying "off".
    top_k = torch.tensor([1, 16, 17, 1998, 1999, 0, -5, 2**32 + 1])
    logits = make_logits("tied", 1999, len(top_k)).to(device, dtype)
    with kernellib.backend(backend):
        masked = sampling.top_k_mask_logits(logits, top_k.to(device))
    assert masked.dtype == dtype
    for row, result, k in zip(logits.cpu(), masked.cpu(), top_k.tolist(), strict=True):
        assert torch.equal(result, row.where(torch.from_numpy(above(row)[0] < k) | (k <= 0), -INF))


@every_kernel
@settings(max_examples=15)
@given(
    palette=st.lists(st.floats(width=32) | st.sampled_from([0.0, -0.0, -INF]), min_size=1, max_size=12),
    vocabulary=st.integers(1, 700),
    k=st.integers(1, 700),
    step=st.integers(1, 3),
)
def test_top_k_of_any_floats_in_any_view(backend, device, palette, vocabulary, k, step):
    choice = torch.randint(len(palette), (1, vocabulary * step + 1), generator=torch.Generator().manual_seed(k))
    logits = torch.tensor(palette)[choice].to(device)[:, 1::step]
    with kernellib.backend(backend):
        masked = sampling.top_k_mask_logits(logits, k)
    clean = logits.where(~logits.isnan(), -INF)
    assert torch.equal(masked, clean.where((clean[:, None, :] > clean[:, :, None]).sum(-1) < k, -INF))


@every_backend
def test_the_token_that_carries_the_sum_across_is_kept_with_its_ties(backend, device):
    probs = torch.tensor([[0.125, 0.5, 0.125, 0.25]], device=device).expand(7, 4)
    top_p = torch.tensor([0.5, 0.501, 0.75, 0.751, 1.0, 0.0, 2.0], device=device)
    with kernellib.backend(backend):
        renormed = sampling.top_p_renorm_prob(probs.half(), top_p)
    assert renormed.dtype == torch.float32
    assert (renormed > 0).sum(-1).tolist() == [1, 2, 2, 4, 4, 1, 4]


@every_backend
def test_softmax(backend, device):
    logits = make_logits("peaked", 5000, 7).to(device).bfloat16()
    logits[2, 100:] = -INF
    logits[3, 4321], logits[4] = NAN, -INF
    logits[5, [3, 4000]], logits[6, [7, 300]] = 99.0, INF
    temperature = torch.tensor([1.0, 0.3, 2.0, 1.0, 1.0, 0.0, 1.0], device=device)
    with kernellib.backend(backend):
        probs = sampling.softmax(logits, temperature)
        assert torch.equal(sampling.softmax(logits[:1]), probs[:1])
    expected = (logits.double() / temperature[:, None]).softmax(-1).float()
    expected[5:] = (logits[5:] >= 99) / 2
    torch.testing.assert_close(probs, expected, rtol=2e-5, atol=1e-30, equal_nan=True)


@every_backend
def test_a_row_with_nothing_to_keep_gives_zeros(backend, device):
    probs = torch.tensor([[NAN] * 3, [0.0] * 3, [NAN, 0.5, -1.0]], device=device)
    with kernellib.backend(backend):
        for renormed in (sampling.top_k_renorm_prob(probs, 2), sampling.top_p_renorm_probs(probs, 0.3)):
            assert renormed.tolist() == [[0, 0, 0], [0, 0, 0], [0, 1, 0]]
