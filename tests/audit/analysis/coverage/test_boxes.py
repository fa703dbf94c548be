"""Boxes, and the conditions on an address, against sets of bytes that are listed one by one."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from kernellib.audit.analysis.coverage import boxes
from kernellib.audit.analysis.coverage.conditions import in_region, writes_to
from kernellib.audit.analysis.proof.evaluation import Evaluator
from kernellib.audit.analysis.symbolic import contents
from kernellib.audit.analysis.symbolic.arithmetic import divide, maximum, minimum, modulo
from kernellib.audit.analysis.symbolic.bitwise import bitwise
from kernellib.audit.analysis.symbolic.expression import ZERO, constant, expression_pool, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, is_zero, less, negate
from kernellib.audit.model import regions

END = 600


def listed(region):
    return [
        box.start + byte + sum(index * axis.stride for index, axis in zip(indices, box.axes, strict=True))
        for box in region
        for indices in itertools.product(*(range(axis.size) for axis in box.axes))
        for byte in range(box.length)
    ]


def random_region(rng):
    start, length = rng.randrange(200), rng.randint(1, 6)
    axes = [(rng.choice([-8, 0, 2, 4, 7, 8, 16, 24, 48, 96]), rng.randint(1, 6)) for _ in range(rng.randrange(4))]
    steps = itertools.product(range(length), *([stride * it for it in range(size)] for stride, size in axes))
    found = regions.strided(start, length, axes)
    assert set(listed(found)) == {start + sum(it) for it in steps}
    return found


def test_a_difference_has_each_of_its_bytes_once():
    rng = random.Random(0)
    for _ in range(400):
        kept, removed = ([box for _ in range(rng.randint(least, 4)) for box in random_region(rng)] for least in (1, 0))
        left = regions.difference(kept, removed)
        assert sorted(listed(left)) == sorted(set(listed(kept)) - set(listed(removed)))
        assert all((byte in box) == (byte in listed([box])) for box in left[:1] for byte in rng.sample(range(END), 20))


def random_form(rng, symbols, depth):
    def term():
        if not depth or rng.random() < 0.7:
            return rng.choice(symbols).expr
        inner, number = random_form(rng, symbols, depth - 1), rng.randint(2, 8)
        table = contents.Contents("table", np.array([rng.randrange(9) for _ in range(20)]))
        choices = [divide(inner, number), modulo(inner, number), contents.lookup(table, inner)]
        choices += [minimum(inner, constant(3 * number)), maximum(inner, rng.choice(symbols).expr)]
        return rng.choice([*choices, bitwise("xor", modulo(inner, 8), rng.choice(symbols).expr)])

    return sum((term() * rng.choice([-1, 1, 1, 2, 4, 8, 12, 32]) for _ in range(rng.randint(1, 3))), ZERO) + 5


def random_condition(rng, symbols):
    form = random_form(rng, symbols, 1)
    limit = rng.randint(form.low, form.high)
    either = any_of([less(form, limit), is_zero(rng.choice(symbols).expr - 1)])
    return rng.choice([less(form, limit + 1)] * 4 + [negate(less(form, limit)), negate(is_zero(form - limit)), either])


def holding(condition, address):
    return set(np.flatnonzero(np.broadcast_to(Evaluator({address: np.arange(END)})(condition).ravel(), END)).tolist())


@pytest.mark.parametrize("few_points", [0, 4096])
def test_a_footprint_touches_exactly_its_boxes(monkeypatch, few_points):
    monkeypatch.setattr(boxes, "_FEW_POINTS", few_points)
    rng, n_exact = random.Random(few_points), 0
    for _ in range(200):
        with expression_pool():
            symbols = [symbol("lane", 0, rng.randint(1, 11)) for _ in range(3)]
            offset, length = random_form(rng, symbols, 2), rng.choice([1, 2, 4])
            live = all_of(random_condition(rng, symbols) for _ in range(rng.randrange(3)))
            grids = np.meshgrid(*(np.arange(it.high + 1) for it in symbols))
            evaluate = Evaluator({it: grid.ravel() for it, grid in zip(symbols, grids, strict=True)})
            starts, holds = np.broadcast_arrays(evaluate(offset), evaluate(live))
            expected = {it + byte for it in starts[holds != 0].tolist() for byte in range(length)} & set(range(END))

            found, address = boxes.touched(offset, constant(length), live, END), symbol("address", 0, END - 1)
            assert set(listed(found.surely)) <= expected <= set(listed(found.possibly))
            n_exact += found.surely == found.possibly
            assert holding(in_region(address.expr, found.surely), address) == set(listed(found.surely))
            store = SimpleNamespace(offset=offset, nbytes=constant(length), live=live)
            assert holding(writes_to(store, address.expr, {}, {}), address) <= expected
    assert n_exact >= 195
