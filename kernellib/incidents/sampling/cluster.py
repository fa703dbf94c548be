"""A case of the Hopper kernel, and two of its steps in torch, for the notebook that explains it."""

from typing import Any

import torch
from torch import Tensor

import kernellib
from kernellib.ops import sampling
from kernellib.ops.sampling._cute.tiling import BINS

TRIALS = 2000


def sample(vocabulary: int, rows: int = 1) -> Any:
    with kernellib.backend("cute"):
        return sampling.sample(torch.empty(rows, vocabulary, device="cuda"), top_p=0.9, seed=0)


def histogram(logits: Tensor, guess: float) -> Tensor:
    """The kernel's first histogram, for a positive guess. A positive float's bits are its key."""
    keys = logits[logits > guess].view(torch.int32).long() - int(torch.tensor(guess).view(torch.int32)) - 1
    shift = max(int(keys.max()).bit_length() - (BINS.bit_length() - 1), 0)
    return (keys >> shift).bincount(minlength=BINS)


def mean_draws(probs: Tensor, top_p: float) -> float:
    """Draw, and while top-p refuses the token, draw again among the likelier ones."""
    ends = probs.double().sort(descending=True).values.cumsum(0)
    mass_above, mass = torch.nn.functional.pad(ends, (1, 0)), ends[-1].repeat(TRIALS)
    draws = 0
    while len(mass):
        draws += len(mass)
        mass = mass_above[torch.searchsorted(ends, torch.rand_like(mass) * mass)]
        mass = mass[mass >= top_p]
    return draws / TRIALS
