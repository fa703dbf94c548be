"""The ladder only checks that a token is in the top k. Here each teaching rung must also draw the right proportions."""

import pytest
import torch
from scipy.stats import chisquare

from kernellib import stepping
from kernellib.ladders import sampling


@pytest.mark.parametrize(("rung", "rows"), [("sort", 4000), ("search", 10), ("reject", 24), ("head_start", 10)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_proportions(rung, rows, device):
    torch.manual_seed(0)
    probs = torch.full((rows if device == "cpu" else 20_000, 600), 0.5 / 598, device=device)
    probs[:, 5], probs[:, 599] = 0.3, 0.2
    run, inputs = getattr(sampling, rung), sampling.Inputs(probs, 2)
    if device == "cpu":
        with stepping.interpreted():
            (tokens,) = run(inputs)
    else:
        (tokens,) = run(inputs)
    assert set(tokens.tolist()) == {5, 599}
    assert chisquare(tokens.unique(return_counts=True)[1].cpu(), [0.6 * len(probs), 0.4 * len(probs)]).pvalue > 1e-3


def test_a_token_outside_the_top_k_is_an_error():
    inputs = sampling.Inputs(torch.tensor([[0.5, 0.3, 0.2]] * 2), 2)
    assert sampling.share_refused(inputs, [torch.tensor([1, 2])]) == 0.5
