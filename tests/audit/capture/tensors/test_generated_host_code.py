"""Random chains of torch operations: what capture claims of their contents must hold when they really run."""

import ctypes
import random
from unittest import mock

import numpy as np
import pytest
import torch

from kernellib.audit.capture.tensors import contents
from tests.audit.kernels import look

N_CHAINS, N_STEPS, N_REAL_RUNS, LENGTH = 150, 6, 8, 12
TYPES = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]

SOURCES = [
    lambda r, d: torch.arange(LENGTH, device=d) * r.choice([1, 3, 40]),
    lambda r, d: torch.tensor([r.randint(-200, 200) for _ in range(LENGTH)], device=d),
    lambda r, d: torch.full((LENGTH,), r.randint(-3, 130), device=d),
    lambda r, d: torch.randint(r.randint(-130, 0), r.choice([2, 9, 127, 300, 2**33]), (LENGTH,), device=d),
    lambda r, d: torch.randint(100, (LENGTH,), device=d, dtype=r.choice(TYPES)),
    lambda r, d: torch.randperm(LENGTH, device=d),
    lambda r, d: torch.rand(LENGTH, device=d).argsort(),
]


def part(r, x):
    """A view, which may have gaps or be transposed."""
    start = r.randrange(6)
    return r.choice([lambda: x[start:], lambda: x[start::2], lambda: x[:7], lambda: x.unflatten(0, (3, 4)).t()[1:]])()


def through_numpy(r, x, y):
    copy = x.to("cpu", copy=True)
    copy.numpy()[r.randrange(LENGTH)] = 111
    return copy.to(x.device)


def through_an_address(r, x, y):
    address = x.data_ptr()
    if x.is_cpu:
        ctypes.memset(address, 77, 1)


STEPS = [
    lambda r, x, y: x + r.randint(0, 127),
    lambda r, x, y: r.randint(0, 100) - x,
    lambda r, x, y: x * r.choice([0, 2, 7, 100]),
    lambda r, x, y: x // r.randint(1, 9),
    lambda r, x, y: x % r.randint(1, 20),
    lambda r, x, y: x.fmod(r.randint(1, 20)),
    lambda r, x, y: x << r.randrange(7),
    lambda r, x, y: x >> r.randrange(7),
    lambda r, x, y: x & r.randrange(100),
    lambda r, x, y: r.choice([torch.add, torch.sub, torch.mul, torch.minimum, torch.maximum, torch.bitwise_or])(x, y),
    lambda r, x, y: r.choice([torch.neg, torch.abs, torch.clone, torch.zeros_like])(x),
    lambda r, x, y: x.clamp(r.randint(0, 5), r.randint(3, 90)),
    lambda r, x, y: x.to(r.choice(TYPES)),
    lambda r, x, y: x.to(r.choice(TYPES)),
    lambda r, x, y: (x > r.randint(0, 9)).to(x.dtype),
    lambda r, x, y: x.bool().long(),
    lambda r, x, y: x.cumsum(0, dtype=r.choice(TYPES)),
    lambda r, x, y: x.flip(0),
    lambda r, x, y: x.roll(3),
    lambda r, x, y: x.sort().values,
    lambda r, x, y: x.unflatten(0, (3, 4)).t().flatten(),
    lambda r, x, y: x[r.randrange(LENGTH)].expand(LENGTH).clone(),
    lambda r, x, y: x.sum().expand(LENGTH).clone(),
    lambda r, x, y: torch.cat([x[5:], y[:5]]),
    lambda r, x, y: x[y.long() % LENGTH],
    lambda r, x, y: torch.where(x < r.randint(0, 9), y, x),
    lambda r, x, y: x.masked_fill(x == r.randint(0, 2), 50),
    lambda r, x, y: x.view(torch.uint8)[:LENGTH],
    lambda r, x, y: x.cpu().to(x.device, copy=True),
    lambda r, x, y: (part(r, x).add_(r.randint(1, 120)), None)[1],
    lambda r, x, y: (part(r, x).mul_(r.randint(2, 9)), None)[1],
    lambda r, x, y: (part(r, x).fill_(r.randint(0, 120)), None)[1],
    lambda r, x, y: (part(r, x).random_(r.randint(1, 120)), None)[1],
    lambda r, x, y: (x.view(torch.uint8)[r.randrange(LENGTH)].fill_(200), None)[1],
    lambda r, x, y: x.copy_(y.clone()),
    lambda r, x, y: x.add_(y.clone()),
    lambda r, x, y: x.scatter_add_(0, y.long() % LENGTH, x.clone()),
    lambda r, x, y: x.index_fill_(0, y[:3].long() % LENGTH, 99),
    lambda r, x, y: x.__setitem__(x > r.randint(0, 9), 0),
    lambda r, x, y: x.__setitem__(slice(4), y[8:].clone()),
    through_numpy,
    through_an_address,
]


def chain(seed, device):
    r = random.Random(seed)
    tensors = [r.choice(SOURCES)(r, device) for _ in range(2)]
    for _ in range(N_STEPS):
        result = r.choice(STEPS)(r, r.choice(tensors[-2:]), r.choice(tensors))
        if result is not None:
            tensors.append(result)
    return tuple(tensors)


def claimed_values(argument):
    """For each element of the view, the values that it is said to be able to hold; or None if nothing is said."""
    storage, first = argument.storage, (argument.address - argument.storage.address) // argument.itemsize
    places = [first + element * argument.strides[0] for element in range(LENGTH)]
    if storage.contents is not None:
        return [[value] for value in np.frombuffer(storage.contents, argument.dtype)[places].tolist()]
    if storage.values is None or storage.values.itemsize != argument.itemsize:
        return None
    values = range(storage.values.low, storage.values.high + 1, storage.values.step)
    return [[values[place]] if storage.values.ordered else values for place in places]


# With a limit of 4, every tensor counts as large, and has only a range.
@pytest.mark.parametrize("most_integers", [contents.MOST_INTEGERS, 4])
def test_claims_hold_in_real_runs(run_case, most_integers):
    def case():
        with mock.patch.object(contents, "MOST_INTEGERS", most_integers):
            for seed in range(N_CHAINS):
                for tensor in chain(seed, "cuda"):
                    look[(seed + 1,)](tensor)

    claims = [[] for _ in range(N_CHAINS)]
    for audited in run_case(case).launches:
        claims[audited.grid[0] - 1].append(claimed_values(audited.launch.tensors[0]))
    torch.manual_seed(0)
    wrong = {
        (seed, place)
        for seed in range(N_CHAINS)
        for _ in range(N_REAL_RUNS)
        for place, (claim, real) in enumerate(zip(claims[seed], chain(seed, "cpu"), strict=True))
        if claim is not None and not all(value in allowed for value, allowed in zip(real.tolist(), claim, strict=True))
    }
    assert not wrong
    every_claim = [claim for of_a_chain in claims for claim in of_a_chain]
    assert sum(claim is not None for claim in every_claim) > len(every_claim) / 2
