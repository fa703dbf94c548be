"""Probabilities of +inf share all the mass, and finite ones keep their proportions when their sum overflows."""

from functools import partial

import pytest
import torch
from scipy.stats import binomtest

import kernellib
from kernellib.ops import sampling
from tests.ops.sampling.rows import every_backend, every_sampler

INF, NAN = float("inf"), float("nan")
both = sampling.top_k_top_p_sampling_from_probs
SAMPLERS = {
    "plain": sampling.sampling_from_probs,
    "top-k": partial(sampling.top_k_sampling_from_probs, top_k=2),
    "top-p": partial(sampling.top_p_sampling_from_probs, top_p=0.5),
    "min-p": partial(sampling.min_p_sampling_from_probs, min_p=0.1),
    "joint": partial(both, top_k=2, top_p=0.5, filter_apply_order="joint"),
    "top-k first, shortlist": partial(both, top_k=2, top_p=0.5),
    "top-k first, search": partial(both, top_k=90, top_p=0.5),
}


def row_with(values, device, background=0.0):
    probs = torch.full((1, 260), background, device=device)
    probs[0, list(values)] = torch.tensor(list(values.values()), device=device)
    return probs


def draws(sampler, probs, count):
    """A GPU can afford enough draws to see a small bias."""
    indices = probs.new_zeros(100_000 if probs.is_cuda else count, dtype=torch.int32)
    return sampler(probs, indices=indices, seed=3).tolist()


@every_sampler
@pytest.mark.parametrize("name", SAMPLERS)
def test_an_infinity_is_always_drawn(backend, device, name):
    """The long row takes the proposals of top-p, and its finite values are as large as they can be."""
    with kernellib.backend(backend):
        for probs, token in [
            (torch.tensor([[0, INF, 1]], device=device, dtype=torch.float16), 1),
            (row_with({0: NAN, 1: -INF, 259: INF}, device, background=3.4e38), 259),
        ]:
            tokens, valid = SAMPLERS[name](probs, return_valid=True)
            assert (tokens.item(), valid.item()) == (token, True)


@every_sampler
@pytest.mark.parametrize("name", ["plain", "top-k first, shortlist"])
@pytest.mark.parametrize("value", [INF, 3e38])
def test_tied_tokens_are_equally_likely_however_they_fall_into_blocks(backend, device, name, value):
    with kernellib.backend(backend):
        tokens = draws(SAMPLERS[name], row_with(dict.fromkeys([3, 4, 5, 200], value), device), 12)
    assert set(tokens) <= {3, 4, 5, 200}
    assert len(set(tokens)) > 2
    assert binomtest(tokens.count(200), len(tokens), 0.25).pvalue > 1e-3


@every_backend
@pytest.mark.parametrize("scale", [1e-9, 1e-30])
def test_tiny_probabilities_are_renormalised_too(backend, device, scale):
    shares = row_with({7: 0.75, 135: 0.25}, device)
    with kernellib.backend(backend):
        torch.testing.assert_close(sampling.top_k_renorm_probs(shares * scale, 2), shares)
        torch.testing.assert_close(sampling.top_p_renorm_probs(shares * scale, 1.0), shares)


@every_sampler
def test_a_refused_draw_is_repeated_among_sums_that_overflow(backend, device):
    """Nearly every first draw is refused. Tokens 7 and 135 share a column, whose sum overflows too."""
    probs = row_with({7: 3e38, 135: 3e38, 140: 2e38}, device, background=1e38)
    with kernellib.backend(backend):
        tokens = draws(partial(sampling.top_k_sampling_from_probs, top_k=3), probs, 3)
    assert set(tokens) <= {7, 135, 140}
    assert binomtest(tokens.count(140), len(tokens), 0.25).pvalue > 1e-3


@every_backend
@pytest.mark.parametrize("top_k", [1, 2, 3, 90, 0])
def test_top_k_renormalises(backend, device, top_k):
    infinite = row_with({3: INF, 4: INF, 200: INF, 9: 3e38, 10: NAN, 11: -INF}, device, background=0.5)
    shares = row_with({7: 3.0, 135: 2.0, 136: 1.0}, device)
    with kernellib.backend(backend):
        renormed = sampling.top_k_renorm_probs(torch.cat([infinite, shares * 1e38, shares]), top_k)
    kept = shares * (shares > 3 - top_k) if top_k else shares
    torch.testing.assert_close(renormed, torch.cat([(infinite == INF) / 3, kept / kept.sum(), kept / kept.sum()]))


@every_backend
def test_top_p_renormalises(backend, device):
    probs = torch.tensor([[0, INF, 1, INF], [1e38, 3e38, 0, 3e38]], device=device).repeat(2, 1)
    with kernellib.backend(backend):
        renormed = sampling.top_p_renorm_probs(probs, torch.tensor([0.9, 0.9, 1, 1], device=device))
    torch.testing.assert_close(renormed.cpu(), torch.tensor([[0, 0.5, 0, 0.5]] * 3 + [[1 / 7, 3 / 7, 0, 3 / 7]]))
