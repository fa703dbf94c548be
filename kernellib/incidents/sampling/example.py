"""A row of probabilities that is small enough to sample by hand, and long enough to have several blocks."""

import torch
from torch import Tensor

from kernellib.incidents.sampling.sweeps import kept_by_rule
from kernellib.ops.sampling import _reference

VOCABULARY = 1000
# Tokens 5 and 999 tie. Tokens 5, 133 and 517 lie in the same column of their blocks, and 999 in the last, partial one.
PROBABILITIES = {5: 0.10, 6: 0.02, 133: 0.40, 140: 0.20, 517: 0.18, 999: 0.10}


def probs() -> Tensor:
    row = torch.zeros(1, VOCABULARY)
    row[0, list(PROBABILITIES)] = torch.tensor(list(PROBABILITIES.values()))
    return row


def logits() -> Tensor:
    return probs().log()


def by_hand(top_k: int, top_p: float, min_p: float) -> list[dict[str, object]]:
    """A table with a row for each token that can be drawn, likeliest first, and each filter's verdict on it."""
    row = probs()
    count, mass = _reference.count_and_mass_above(row, row)
    kept = {
        f"top-k {top_k}": kept_by_rule(row, top_k=top_k),
        f"top-p {top_p}": kept_by_rule(row, top_p=top_p),
        f"min-p {min_p}": kept_by_rule(row, min_p=min_p),
    }
    return [
        {
            "token": token,
            "probability": f"{row[0, token]:.2f}",
            "tokens above": int(count[0, token]),
            "mass above": f"{mass[0, token]:.2f}",
            **{name: "kept" if mask[0, token] else "dropped" for name, mask in kept.items()},
        }
        for token in sorted(PROBABILITIES, key=lambda token: -PROBABILITIES[token])
    ]
