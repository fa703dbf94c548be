from kernellib.audit.analysis.execution.paths import Edge
from kernellib.audit.analysis.symbolic.expression import FALSE, TRUE, expression_pool, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, conjuncts, less, negate


def test_a_guard_around_jumps_that_do_not_cancel_stays_a_plain_condition():
    with expression_pool():
        guard, a, b = (less(symbol(name, 0, 9).expr, 5) for name in "gab")
        condition = Edge(((guard, a), (guard, negate(a), b)), {}).condition
        assert set(conjuncts(condition)) == {guard, any_of([a, all_of([negate(a), b])])}
        assert (Edge((), {}).condition, Edge(((),), {}).condition) == (FALSE, TRUE)
