"""A derivation must give what torch computes, for any values of its draws."""

import random

import torch
import torch.nn.functional as F

from kernellib.audit.analysis.proof.inputs import Inputs
from kernellib.audit.analysis.proof.replay import Point, Replay
from kernellib.audit.analysis.symbolic.derived import Elements
from kernellib.audit.analysis.symbolic.expression import constant, expression_pool
from kernellib.audit.capture.tensors import contents, derivations, memory
from kernellib.audit.model.derivations import draws_in
from kernellib.audit.model.records import Launch, SourceLine
from tests.audit.capture.tensors.test_generated_host_code import LENGTH, SOURCES, STEPS

N_CHAINS, N_STEPS = 150, 4


def grid(x):
    return x.unflatten(0, (3, 4))


def assigned(x, where, value):
    x[where] = value


def mask(r, x):
    return r.choice([torch.lt, torch.le, torch.gt, torch.ge, torch.eq, torch.ne])(x, r.choice([0, 1, 5, 200]))


RELATED_STEPS = [
    lambda r, x, y: F.pad(x, (1, 0))[r.randrange(2) :][:LENGTH],
    lambda r, x, y: F.pad(x, (-2, 2), value=r.choice([-100, 100])),
    lambda r, x, y: F.pad(grid(x), (1, -1, -1, 1), value=7).flatten(),
    lambda r, x, y: F.pad(x, (1, 0)).cumsum(0)[:-1],
    lambda r, x, y: torch.cat([y[:2], x]).diff()[1:],
    lambda r, x, y: x[3:].cumsum(0).repeat(2)[:LENGTH],
    lambda r, x, y: (x + y * 3).cumsum(0),
    lambda r, x, y: grid(x).cumsum(r.randrange(-2, 2)).flatten(),
    lambda r, x, y: (grid(x).sum(r.randrange(2), keepdim=True) + grid(y)).flatten(),
    lambda r, x, y: torch.cat([grid(x)[:, :1], grid(y)[:, 1:]], 1).flatten(),
    lambda r, x, y: torch.stack([x[:6], y[6:]], r.randrange(2)).flatten(),
    lambda r, x, y: grid(x).roll((1, -1), (0, 1)).flip(r.randrange(2)).flatten(),
    lambda r, x, y: grid(x).gather(1, grid(y).long() % 4).flatten(),
    lambda r, x, y: grid(x).index_select(r.randrange(-2, -1), y[:3].long() % 3).flatten(),
    lambda r, x, y: grid(x)[:, y[:4].long() % 8 - 4].flatten(),
    lambda r, x, y: grid(x)[y[:3, None].long() % 3, y[4:8].long() % 4].flatten(),
    lambda r, x, y: r.choice([torch.logical_and, torch.logical_or, torch.logical_xor])(x, y).int(),
    lambda r, x, y: (mask(r, x) & ~mask(r, y) | mask(r, x) ^ mask(r, y)).long(),
    lambda r, x, y: mask(r, x).cumsum(0),
    lambda r, x, y: (x < y.sum()).int(),
    lambda r, x, y: torch.where(mask(r, y), x, -100),
    lambda r, x, y: torch.sub(x, y, alpha=2),
    lambda r, x, y: torch.div(x, y % 5 + 1, rounding_mode=r.choice(["floor", "trunc"])),
    lambda r, x, y: x & 7,
    lambda r, x, y: assigned(x, [0, -3], 9),
    lambda r, x, y: assigned(grid(x), (slice(None), 1), y[:3].clone()),
    lambda r, x, y: assigned(grid(x), mask(r, y[:3]), 1),
    lambda r, x, y: (torch.cumsum(y[1:].clone(), 0, dtype=x.dtype, out=x[1:]), None)[1],
]


def chain(seed):
    r = random.Random(seed)
    # The draws come first, and stay as they are, so that their samples can be read.
    draws = [source(r, "cuda") for source in r.choices(SOURCES[3:5], k=2)]
    tensors = [r.choice(SOURCES[:3])(r, "cuda"), *(it.clone() for it in draws)]
    for _ in range(N_STEPS):
        steps = r.choice([STEPS[:-2], RELATED_STEPS])
        result = r.choice(steps)(r, r.choice(tensors[-2:]), r.choice(tensors))
        tensors += [result] * (result is not None)
    return draws, tensors


def n_agreeing(draws, tensors):
    """Raises unless each tensor that comes from the draws alone has the sample that torch computed from theirs."""
    named = [(str(place), tensor) for place, tensor in enumerate([*draws, *tensors])]
    launch = Launch("", "", (1, 1, 1), (1, 1, 1), (), (), memory.describe(named, False)[0], SourceLine("", 0))
    arguments = (derivations.added_to(launch, named) or launch).tensors
    elements, inputs, count = Elements(arguments), Inputs(), 0
    own = draws_in(it.storage.derivation for it in arguments[:2] if it.storage.derivation)
    for argument, draw in zip(arguments, draws, strict=False):
        for index, value in enumerate(contents.known_of(draw).sample.tolist()):
            for atom, _ in elements.at(argument.storage.derivation, constant(index)).terms:
                inputs.element(atom.data, index, value)
    replay = Replay(Point(0, {}), inputs)
    for argument, tensor in zip(arguments[2:], tensors, strict=True):
        values, sample = argument.storage.derivation, contents.known_of(contents.whole(tensor)).sample
        if values is not None and sample is not None and set(draws_in([values])) <= set(own):
            derived = [replay.machine(elements.at(values, constant(index))) for index in range(len(sample))]
            assert derived == sample.tolist(), argument.name
            count += values.op != "draw"
    return count


def test_derivations_give_what_torch_computes(run_case):
    def case():
        count = 0
        for seed in range(N_CHAINS):
            made = chain(seed)
            with memory.unmocked(), expression_pool():
                try:
                    count += n_agreeing(*made)
                except AssertionError as error:
                    raise AssertionError(f"seed {seed}, tensor {error}") from None
        assert count > N_CHAINS, count

    assert run_case(case, None).ending.error is None
