"""The matching of two groups of symbols, against trying every pair."""

import itertools
import random

from kernellib.audit.analysis.proof.matching import have_no_match
from kernellib.audit.analysis.symbolic.arithmetic import divide, minimum, modulo
from kernellib.audit.analysis.symbolic.expression import TRUE, constant, expression_pool, symbol
from kernellib.audit.analysis.symbolic.logic import differs


def compare(seed):
    """Whether two programs share a place, and whether the matching proves that they do not."""
    random_ = random.Random(seed)
    step, heads, last, shift = (random_.randint(*it) for it in ((3, 8), (2, 5), (4, 20), (0, 1)))
    n_lanes = random_.randint(2, 8), random_.randint(2, 8)
    places = [
        [
            (program, min(row // heads, last), row % heads)
            for program in range(6)
            for row in range(step * program + start, step * program + start + n)
        ]
        for n, start in zip(n_lanes, (0, shift), strict=True)
    ]
    meet = any(one[0] != other[0] and one[1:] == other[1:] for one, other in itertools.product(*places))
    with expression_pool():
        programs = [symbol("program", 0, 5).expr for _ in range(2)]
        rows = [
            program * step + symbol("lane", 0, n - 1).expr + start
            for program, n, start in zip(programs, n_lanes, (0, shift), strict=True)
        ]
        tokens = [minimum(divide(it, constant(heads)), constant(last)) for it in rows]
        equations = [tokens[0] - tokens[1], modulo(rows[0], constant(heads)) - modulo(rows[1], constant(heads))]
        return meet, have_no_match(equations, differs(*programs))


def test_it_proves_exactly_the_tiles_that_do_not_meet():
    outcomes = [compare(seed) for seed in range(200)]
    assert all(meet != is_proved for meet, is_proved in outcomes)
    assert 40 <= sum(meet for meet, _ in outcomes) <= 160


def test_it_gives_up_on_too_many_points():
    with expression_pool():
        first, second = (symbol("index", 0, 1 << 30).expr for _ in range(2))
        assert not have_no_match([first * 2 - second * 2 + 1], TRUE)
