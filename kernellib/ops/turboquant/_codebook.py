"""The rotation that makes a unit key's coordinates nearly normal, and the levels that they are rounded to."""

import numpy as np
import torch
from torch import Tensor

# vLLM's levels are part of the format, and they depend on all of these: the 4-bit ones have not converged after 200
# rounds, so textbook Lloyd-Max values do not match.
ROUNDS = 200
INTERVALS = 200
START_SIGMAS = 3.5
EDGE_SIGMAS = 10.5
CONVERGED = 1e-10


def hadamard(size: int) -> Tensor:
    """Sylvester's matrix, scaled so that it is its own inverse."""
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device="cpu") / size**0.5


def centroids(head_size: int, bits: int) -> Tensor:
    """Lloyd's iteration for a normal distribution with variance 1 / head_size."""
    sigma, count = head_size**-0.5, 2**bits
    levels = sigma * START_SIGMAS * (2 * (np.arange(count) + 0.5) / count - 1)
    trapezoid = np.r_[0.5, np.ones(INTERVALS - 1), 0.5]
    for _ in range(ROUNDS):
        edges = np.r_[-EDGE_SIGMAS * sigma, (levels[:-1] + levels[1:]) / 2, EDGE_SIGMAS * sigma]
        points = np.linspace(edges[:-1], edges[1:], INTERVALS + 1, axis=1)
        mass = np.exp(-0.5 * (points / sigma) ** 2) * trapezoid
        means = (points * mass).sum(1) / mass.sum(1)
        if np.abs(means - levels).max() < CONVERGED:
            break
        levels = means
    return torch.from_numpy(levels).float()
