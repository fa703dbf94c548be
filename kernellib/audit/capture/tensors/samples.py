"""Chooses the samples of random integers so that they are likely to show a fault."""

import torch

from kernellib.audit.capture.tensors import counts
from kernellib.audit.capture.tensors.bounds import Bounds

_DRAWS_UNIFORMLY = {"randint", "randint_like", "random"}


def move_to_extremes(operator: str, sample: torch.Tensor, bounds: Bounds) -> None:
    """Python may size a buffer by the largest value, and a counterexample is most often at one end of the range."""
    if operator in _DRAWS_UNIFORMLY and (place := counts.place_of_draws()) is not None:
        wanted = place if isinstance(place, int) else {"low": bounds.low, "high": bounds.high}[place]
        sample.fill_(min(max(wanted, bounds.low), bounds.high))
    elif operator in _DRAWS_UNIFORMLY:
        sample[(0,) * sample.dim()], sample[(-1,) * sample.dim()] = bounds.low, bounds.high
    elif operator in ("randperm", "topk") and bounds.attained:
        # Exchanging two labels everywhere keeps distinct values distinct.
        first = int(sample[(0,) * sample.dim()])
        was_first, was_high = sample == first, sample == bounds.high
        sample[was_high], sample[was_first] = first, bounds.high


def any_top(shape: torch.Size, axis: int, n_candidates: int) -> torch.Tensor:
    """Indices that `topk` may give. Those of one row differ, since they are neighbours."""
    steps = torch.ones(shape, dtype=torch.int64).cumsum(axis)
    return (torch.randint(n_candidates, steps.narrow(axis, 0, 1).shape) + steps) % n_candidates
