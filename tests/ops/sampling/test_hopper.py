"""What is particular to the cluster kernel: rows of any length and layout, and every way to the cut of top-k."""

import numpy as np
import pytest
import torch

import kernellib
from kernellib.ops import sampling
from tests.ops.sampling.rows import kept_probs, make_logits, needs_hopper

pytestmark = needs_hopper
VOCABULARY = 40_000
STEPS = torch.linspace(0, 1, VOCABULARY)
NOISE = make_logits("flat", VOCABULARY)[0]
# Each is flat near its top, so that enough draws reach every kept token.
ROWS = {
    "rising, so that the guess is too high": STEPS,
    "falling": -STEPS,
    "on both sides of zero": NOISE - NOISE.topk(30).values[-1],
    "log-probabilities": NOISE.log_softmax(-1),
    "all equal": torch.zeros(VOCABULARY),
    "a few values": (NOISE * 4).round() / 4,
    "neighbouring floats": 1 + torch.arange(VOCABULARY) % 1000 * 2.0**-23,
    "masked with -inf": NOISE.where(torch.arange(VOCABULARY) % 997 == 5, -torch.inf),
    "masked with the lowest float": NOISE.where(torch.arange(VOCABULARY) % 97 == 5, torch.finfo().min),
    "one thread's tokens": NOISE + 3 * (torch.arange(VOCABULARY) // 4 % 768 == 7),
}


def drawn(logits, draws, **filters):
    with kernellib.backend("cute"):
        tokens = sampling.sample(logits, **filters, indices=logits.new_zeros(draws, dtype=torch.int32), seed=1)
    return set(tokens.unique().tolist())


def kept(logits, **filters):
    return set(np.flatnonzero(kept_probs(logits.double().softmax(-1), **filters)))


@pytest.mark.parametrize("name", ROWS)
def test_exactly_the_kept_tokens_are_drawn(name):
    logits = ROWS[name].cuda()
    for top_k in (1, 2, 50, 1000, 5000):
        for top_p in (1.0, 0.7):
            least, most = (kept(logits, top_k=top_k, top_p=top_p + slack * (top_p < 1)) for slack in (-1e-5, 1e-5))
            tokens = drawn(logits[None], 300 * min(len(most), 5000) + 1000, top_k=top_k, top_p=top_p)
            assert tokens <= most, (top_k, top_p)
            assert len(least - tokens) <= 0.002 * len(least), (top_k, top_p)


@pytest.mark.parametrize("vocabulary", [1, 5, 2048, 2049, 32_772, 100_352, 201_088, 262_143, 262_144])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_first_and_the_last_token_and_nothing_around_them(vocabulary, dtype):
    for start, step in ((4, 1), (1, 1), (0, 2)):
        memory = torch.full((1, 2 * vocabulary + 8), 50.0, dtype=dtype, device="cuda")
        logits = memory[:, start::step][:, :vocabulary].fill_(-40)
        logits[0, 0] = logits[0, -1] = 0
        assert drawn(logits, 100, top_p=0.9) == drawn(logits, 100, top_k=2) == {0, vocabulary - 1}


def test_layout_does_not_change_a_seeded_token():
    logits = make_logits("tied", 32_000, 50).cuda()
    shifted = torch.nn.functional.pad(logits, (1, 0))[:, 1:]
    tokens = [sampling.sample(each, top_k=500, top_p=0.9, seed=3) for each in (logits, shifted, logits.bfloat16())]
    assert torch.equal(tokens[0], tokens[1])
    assert torch.equal(tokens[0], tokens[2])


def test_a_longer_row_gets_the_triton_kernel():
    logits = torch.eye(1, 262_145, device="cuda").flip(1)
    assert sampling.sample(logits, top_k=1).item() == 262_144
    with pytest.raises(ValueError, match="at most 262,144 tokens"):
        drawn(logits, 1, top_k=1)
