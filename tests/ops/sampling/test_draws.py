"""Which tokens are drawn, how often, and from which random numbers."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import kernellib
from kernellib.ops import sampling
from tests.ops.backends import CPU, TRITON_GPU
from tests.ops.sampling.rows import HOPPER, every_sampler, kept_probs, make_logits

INF, NAN = float("inf"), float("nan")
GPU_KERNELS = [TRITON_GPU, HOPPER]


def fused(order="top_k_first", **filters):
    return partial(sampling.sample, filter_apply_order=order, **filters), filters | {"order": order}


def invariant(logits, indices, seed):
    """Each output has an offset of its own, as each token of a seeded request would."""
    offsets = torch.arange(len(indices), device=logits.device)
    key = {"seed": offsets.new_tensor([seed]), "offset": offsets}
    return sampling.sample(logits, top_p=0.75, indices=indices, **key, batch_invariant=True)


# Each sampler, with the filters that it stands for.
SAMPLERS = {
    "plain": (lambda x, **call: sampling.sampling_from_probs(x.softmax(-1), **call), {}),
    "logits": (sampling.sampling_from_logits, {}),
    "top-k": (lambda x, **call: sampling.top_k_sampling_from_probs(x.softmax(-1), 3, **call), {"top_k": 3}),
    "top-p": (lambda x, **call: sampling.top_p_sampling_from_probs(x.softmax(-1), 0.6, **call), {"top_p": 0.6}),
    "min-p": (lambda x, **call: sampling.min_p_sampling_from_probs(x.softmax(-1), 0.45, **call), {"min_p": 0.45}),
    "joint": (
        lambda x, **call: sampling.top_k_top_p_sampling_from_probs(
            x.softmax(-1), 5, 0.6, filter_apply_order="joint", **call
        ),
        {"top_k": 5, "top_p": 0.6, "order": "joint"},
    ),
    "top-k first": (
        lambda x, **call: sampling.top_k_top_p_sampling_from_logits(x, 5, 0.55, **call),
        {"top_k": 5, "top_p": 0.55},
    ),
    "fused": (
        lambda x, **call: sampling.sample(x / 2, temperature=0.5, top_k=40, top_p=0.95, min_p=0.25, **call),
        {"top_k": 40, "top_p": 0.95, "min_p": 0.25},
    ),
    "as vLLM": fused("min_p_first", top_k=60, top_p=0.7, min_p=0.3),
    "as vLLM, no top-k": fused("min_p_first", top_p=0.7, min_p=0.3),
    "as SGLang": fused("joint", top_k=900, top_p=0.7, min_p=0.01),
    "wide top-k": fused(top_k=1000),
    "very wide top-k": fused(top_k=20_000, top_p=0.9),
    "tight top-p": fused(top_p=0.05),
    "batch-invariant": (invariant, {"top_p": 0.75}),
}


def assert_frequencies(name, logits, draws, batch=None):
    sampler, filters = SAMPLERS[name]
    if batch:
        tokens = torch.cat([sampler(logits.expand(batch, -1), seed=seed) for seed in range(draws // batch)])
    else:
        tokens = sampler(logits, indices=logits.new_zeros(draws, dtype=torch.int32), seed=7)
    seen = torch.bincount(tokens, minlength=logits.shape[1]).cpu().numpy()
    expected = draws * kept_probs(logits[0].softmax(-1), **filters)
    # Only a token within 1e-5 of mass from top-p's cut may come although float64 drops it.
    slack = {"top_p": filters["top_p"] + 1e-5} if "top_p" in filters else {}
    assert not seen[kept_probs(logits[0].softmax(-1), **filters | slack) == 0].any()
    # Rare tokens are pooled with their neighbours, until each cell expects about 8 draws.
    cells = np.minimum(np.cumsum(expected) // 8, draws // 8 - 1).astype(int)
    seen, expected = np.bincount(cells, seen), np.bincount(cells, expected)
    if (expected > 0).sum() > 1:
        assert chisquare(seen[expected > 0], expected[expected > 0]).pvalue > 1e-4


def staircase():
    """Seven tokens, two of them tied, that share blocks and columns."""
    probs = torch.zeros(1, 400)
    probs[0, [5, 6, 133, 140, 261, 390, 399]] = torch.tensor([0.15, 0.3, 0.05, 0.15, 0.2, 0.08, 0.07])
    return probs.log()


@pytest.mark.parametrize("name", ["logits", "top-k", "top-p", "min-p", "top-k first", "as vLLM", "as vLLM, no top-k"])
def test_frequencies_in_the_interpreter(name):
    with kernellib.backend("triton"):
        assert_frequencies(name, staircase(), 48)


def test_frequencies_of_proposals_in_the_interpreter():
    with kernellib.backend("triton"):
        assert_frequencies("top-p", staircase(), 48, batch=48)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["peaked", "flat"])
def test_frequencies_of_proposals(shape):
    """Millions of draws from one row take no proposals. With 128 rows, four programs share each."""
    with kernellib.backend("triton"):
        assert_frequencies("top-p", make_logits(shape, 32_000).cuda(), 128 * 8000, batch=128)


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(("backend", "device"), [CPU[0], *GPU_KERNELS])
def test_frequencies(name, backend, device):
    # With an offset for each output, the reference makes a generator for each.
    draws = 2_000_000 if device == "cuda" else 10_000 if name == "batch-invariant" else 200_000
    with kernellib.backend(backend):
        assert_frequencies(name, staircase().to(device), draws)
        assert_frequencies(name, make_logits("tied", 111).to(device), draws)


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize(("backend", "device"), GPU_KERNELS)
@pytest.mark.parametrize(
    ("shape", "vocabulary"), [("peaked", 32_000), ("flat", 50_257), ("tied", 151_936), ("flat", 248_320)]
)
def test_frequencies_at_real_vocabularies(name, backend, device, shape, vocabulary):
    with kernellib.backend(backend):
        assert_frequencies(name, make_logits(shape, vocabulary).to(device), 500_000)


@every_sampler
@pytest.mark.parametrize(("shape", "vocabulary"), [("peaked", 248_320), ("flat", 32_000), ("tied", 151_936)])
def test_draws_stay_in_the_kept_set(backend, device, shape, vocabulary):
    logits, filters = make_logits(shape, vocabulary).to(device).bfloat16(), {"top_k": 300, "top_p": 0.1}
    with kernellib.backend(backend):
        tokens = sampling.sample(logits, **filters, indices=torch.zeros(2, dtype=torch.int64, device=device), seed=1)
    assert tokens.dtype == torch.int64
    assert kept_probs(logits[0].float().softmax(-1), **filters)[tokens.cpu()].all()


@every_sampler
@pytest.mark.parametrize("tied", [4, 16, 17, 40])
@pytest.mark.parametrize("apart", [1, 6])
def test_ties_at_top_k_count_towards_top_p_whether_or_not_they_fit_the_shortlist(backend, device, tied, apart):
    """The shortlist holds 16 of 256 tokens. Without the ties, the likeliest token would fill top-p alone."""
    probs = torch.zeros(1, 256, device=device)
    probs[0, 3 : 3 + (tied - 1) * apart : apart], probs[0, 255] = 0.6 / (tied - 1), 0.4
    indices = torch.zeros(12, dtype=torch.int32, device=device)
    with kernellib.backend(backend):
        tokens = sampling.top_k_top_p_sampling_from_probs(probs, 2, 0.5, indices, seed=0)
    assert (probs[0, tokens] > 0).all()
    assert (tokens != 255).any()


@every_sampler
def test_the_shortlist_takes_tokens_that_share_a_column_and_those_of_a_later_tile(backend, device):
    places = [1024 * n for n in range(99)] + [151_935]
    logits = torch.full((1, 151_936), -5.0, device=device)
    logits[0, places] = torch.linspace(1, 2, 100, device=device)
    with kernellib.backend(backend):
        for best in (places[0], places[15], places[70], places[-1]):
            row = logits.index_fill(1, torch.tensor([best], device=device), 3.0)
            assert sampling.sample(row, top_k=100, top_p=0.01).item() == best


@every_sampler
@pytest.mark.parametrize(("order", "kept"), [("joint", {0, 1}), ("top_k_first", {0})])
def test_the_orders_differ(backend, device, order, kept):
    probs, indices = torch.tensor([[0.4, 0.3, 0.2, 0.1]], device=device), torch.zeros(10, device=device).int()
    with kernellib.backend(backend):
        assert set(sampling.top_k_top_p_sampling_from_probs(probs, 2, 0.5, indices, order, seed=0).tolist()) == kept


@every_sampler
@pytest.mark.parametrize(("order", "kept"), [("top_k_first", {0, 1}), ("min_p_first", {0})])
def test_min_p_changes_what_top_p_is_a_share_of_only_if_it_comes_first(backend, device, order, kept):
    logits, indices = torch.tensor([[0.4, 0.3, 0.2, 0.1]], device=device).log(), torch.zeros(10, device=device).int()
    with kernellib.backend(backend):
        tokens = sampling.sample(logits, top_p=0.5, min_p=0.7, indices=indices, filter_apply_order=order, seed=0)
    assert set(tokens.tolist()) == kept


@every_sampler
def test_a_batch_invariant_token_does_not_depend_on_the_other_rows(backend, device):
    rows, vocabulary = (200, 50_000) if device == "cuda" else (4, 300)
    logits, numbers = make_logits("flat", vocabulary, rows).to(device), torch.arange(rows, device=device)
    each = {"top_k": numbers % 2 * 40, "top_p": 0.95 - numbers % 3 * 0.25, "seed": numbers // 2, "offset": numbers % 2}

    def draw(chosen, **changes):
        with kernellib.backend(backend):
            arguments = {name: values[chosen] for name, values in each.items()} | changes
            return sampling.sample(logits[chosen], **arguments, batch_invariant=True)

    tokens = draw(numbers)
    assert torch.equal(draw(numbers.flip(0)), tokens.flip(0))
    assert torch.equal(draw(numbers[::2], top_k=None), tokens[::2])
    assert torch.equal(draw(numbers[2:3], top_k=None, top_p=each["top_p"][2].item(), seed=1, offset=0), tokens[2:3])
    assert not torch.equal(draw(numbers, offset=each["offset"] + 2), tokens)


@pytest.mark.parametrize(("seed", "message"), [(None, "seed is None"), (3, "share one seed and offset")])
def test_batch_invariant_rows_need_seeds_of_their_own(seed, message):
    with pytest.raises(ValueError, match=message):
        sampling.top_p_sampling_from_probs(torch.ones(2, 1), 0.5, seed=seed, batch_invariant=True)


@every_sampler
def test_parameters_follow_the_row_and_not_the_output(backend, device):
    logits = torch.eye(4, 300, device=device) * 0.01
    columns = torch.tensor([[0.0, 1, 0], [1, 1, 0], [1, 1e-6, 0], [1, 1, 1]], device=device)
    filters = dict(zip(("temperature", "top_p", "min_p"), columns.unbind(1), strict=True))
    indices, top_k = torch.tensor([3, 2, 1, 0, -1, 4, 1], device=device), torch.tensor([0, 1, 0, -1], device=device)
    with kernellib.backend(backend):
        tokens, valid = sampling.sample(logits, top_k=top_k, **filters, indices=indices, return_valid=True)
    assert tokens.tolist() == [3, 2, 1, 0, 0, 0, 1]
    assert valid.tolist() == [True, True, True, True, False, False, True]


@every_sampler
def test_temperature_zero_takes_the_first_largest(backend, device):
    logits = make_logits("flat", 1000, 3).to(device)
    logits[0, [900, 130, 131]], logits[1, 0] = 5.0, NAN
    with kernellib.backend(backend):
        tokens = sampling.sample(logits, temperature=0, top_k=5, top_p=0.9, min_p=0.1)
    assert tokens.dtype == torch.int32
    assert tokens.tolist() == logits.nan_to_num(-9).argmax(-1).tolist()


@every_sampler
@pytest.mark.parametrize("filters", [{}, {"top_k": 3, "top_p": 0.5, "min_p": 0.1}])
def test_rows_with_nan_and_infinity(backend, device, filters):
    logits = torch.tensor([[NAN], [-INF], [NAN], [1.0], [-INF]], device=device).repeat(1, 200)
    logits[2, 150], logits[3, 7], logits[4, 199] = -3.0, INF, -3e38
    probs = torch.tensor([[NAN, NAN], [0, 0], [1, INF], [NAN, 1], [-1, 1e-30]], device=device)
    with kernellib.backend(backend):
        tokens, valid = sampling.sample(logits, **filters, return_valid=True)
        assert (tokens.tolist(), valid.tolist()) == ([0, 0, 150, 7, 199], [False, False, True, True, True])
        tokens, valid = sampling.top_p_sampling_from_probs(probs, filters.get("top_p", 1), return_valid=True)
        assert (tokens.tolist(), valid.tolist()) == ([0, 0, 1, 1, 1], [False, False, True, True, True])


@every_sampler
def test_seeds(backend, device):
    def words(*values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=device)

    def draw(**randomness):
        with kernellib.backend(backend):
            return sampling.sampling_from_logits(torch.zeros(3, 999, device=device), **randomness).tolist()

    first = draw(seed=5, offset=0)
    assert len(set(first)) == 3
    assert first == draw(seed=5) == draw(seed=words(5)) == draw(seed=words(5), offset=words(0))
    for other in ({"seed": 5 + 2**32}, {"seed": 5, "offset": 1}, {"seed": 5, "offset": 2**32}):
        assert not set(draw(**other)) & set(first)
    assert draw(seed=2**64 - 1) == draw(seed=words(2**64 - 1, dtype=torch.uint64))
    each, changed = draw(seed=words(1, 2, 3), offset=words(9)), draw(seed=words(1, 7, 3), offset=words(9, 9, 9))
    assert [a == b for a, b in zip(each, changed, strict=True)] == [True, False, True]

    generator = torch.Generator(device).manual_seed(3)
    both = draw(generator=generator), draw(generator=generator)
    assert both[0] != both[1]
    torch.manual_seed(3)
    assert (draw(), draw()) == both
