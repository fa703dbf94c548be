"""Execute blocks in order, merge where branches meet, and summarise or unroll loops."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from kernellib.audit.analysis.execution import accumulations, bisection, cycles, instructions, recurrences, schedules
from kernellib.audit.analysis.execution.paths import EVERYWHERE, Edge, merge, restrict
from kernellib.audit.analysis.execution.recurrences import Recurrence
from kernellib.audit.analysis.execution.results import UNBOUNDED, LoopBound, Obstacle, Pass, Value
from kernellib.audit.analysis.execution.shared_memory import Frame
from kernellib.audit.analysis.execution.state import State
from kernellib.audit.analysis.execution.trips import MAX_PASSES, count_trips
from kernellib.audit.analysis.proof.cases import refute
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.arithmetic import minimum
from kernellib.audit.analysis.symbolic.expression import (
    FALSE,
    INVENTED,
    TRUE,
    WRAP,
    ZERO,
    Atom,
    Expr,
    atoms_in,
    constant,
    symbol,
)
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, at_least, less, negate
from kernellib.audit.analysis.symbolic.rewrite import intended, substitution
from kernellib.audit.model.records import SourceLine
from kernellib.audit.ptx.flow import Block, Loop
from kernellib.audit.ptx.instrumenting import is_a_count
from kernellib.audit.ptx.slicing import may_touch_global, writes_shared
from kernellib.audit.ptx.syntax import Instruction

# Edges by the block that they lead to. None is the end of the thread.
Exits = dict[Block | None, list[Edge]]
# Each round follows a value one step further back through shared memory or a prefetch.
_MAX_ROUNDS = 4
_MAX_UNROLLED_PASSES = 256
_MAX_UNROLLED_INSTRUCTIONS = 20_000


def run_body(state: State, body: list[Block | Loop], entry: Edge, base: Expr) -> Exits:
    """Run from the first node, which is reached when `base` holds. Returns the edges that leave or go back."""
    pending: Exits = defaultdict(list)
    for i, node in enumerate(body):
        head = node.header if isinstance(node, Loop) else node
        edges = pending.pop(head, None) if i else [entry]
        if not edges:
            continue
        state.check_time()
        edge = merge(edges, state.slice.live[head])
        state.path = all_of([base, edge.condition])
        if state.path is FALSE:
            continue
        exits = _run_loop(state, node, edge) if isinstance(node, Loop) else _run_block(state, node, edge)
        for target, leaving in exits:
            if leaving.routes:
                pending[target].append(leaving)
    return pending


def _run_block(state: State, block: Block, edge: Edge) -> list[tuple[Block | None, Edge]]:
    state.registers, state.controls = edge.registers, edge.controls
    for instruction in state.slice.instructions[block]:
        instructions.execute(state, instruction)
    if block.jump is None or block.jump.guard is None:
        return [(block.taken if block.jump else block.following, edge)]
    taken = state.predicate(block.jump)
    controls = (*edge.controls, taken)
    return [
        (block.taken, Edge(restrict(edge.routes, taken.expr), edge.registers, controls)),
        (block.following, Edge(restrict(edge.routes, negate(taken.expr)), edge.registers, controls)),
    ]


def _run_loop(state: State, loop: Loop, entry: Edge) -> list[tuple[Block | None, Edge]]:
    run = _LoopRun(state, loop, entry)
    if (target := run.bypass()) is not None:
        return [(target, entry)]
    exits, finishes = run.unroll() if loop in state.options.unrolled else run.summarise()
    leaving, remaining = [], restrict(entry.routes, finishes)
    for i, (target, edges) in enumerate(exits.items()):
        edge = merge(edges, state.slice.live[target] if target else frozenset())
        # The last exit takes whoever is left, so that the routes cancel where the exits meet again.
        condition = TRUE if i == len(exits) - 1 else edge.condition
        leaving.append((target, Edge(restrict(remaining, condition), edge.registers, entry.controls)))
        remaining = restrict(remaining, negate(condition))
    return leaving


@dataclass(frozen=True)
class _Outcome:
    """One pass through a loop. `back` is None if no thread repeats."""

    back: Edge | None
    exits: Exits

    @property
    def repeats(self) -> Expr:
        return self.back.condition if self.back else FALSE


class _LoopRun:
    def __init__(self, state: State, loop: Loop, entry: Edge) -> None:
        self._state, self._loop, self._entry, self._path = state, loop, entry, state.path
        self._instructions = [i for block in loop.blocks for i in state.slice.instructions[block]]
        self._written = {register for instruction in self._instructions for register in instruction.writes}
        jumps = [block.jump for block in (loop.latch, *loop.blocks) if block.jump is not None]
        self._branch: Instruction = jumps[0]
        self._source = self._branch.location.source if self._branch.location else SourceLine("<unknown>", 0)
        # For each unknown value that all threads share, what it has in place of the thread.
        self._uniform: dict[str, Expr] = {}
        self._lengths = [len(records) for records in state.result.records]

    def bypass(self) -> Block | None:
        """Where the loop leads, if nothing in it matters, as when it waits on a barrier or works on floats."""
        targets = {successor for block in self._loop.blocks for successor in block.successors} - self._loop.blocks
        ends_thread = any(len(b.successors) < (2 if b.jump and b.jump.guard else 1) for b in self._loop.blocks)
        matters = any(may_touch_global(i) or writes_shared(i) for i in self._instructions)
        if matters or ends_thread or len(targets) != 1:
            return None
        target = targets.pop()
        return target if self._written.isdisjoint(self._state.slice.live[target]) else None

    def _run_pass(self, index: Expr, registers: dict[str, Value], path: Expr) -> _Outcome:
        state, outer = self._state, self._state.passes
        state.passes = (*outer, Pass(self._source, index))
        exits = run_body(state, self._loop.body, Edge(EVERYWHERE, registers, self._entry.controls), path)
        state.passes = outer
        back = exits.pop(self._loop.header, None)
        return _Outcome(merge(back, state.slice.live[self._loop.header]) if back else None, exits)

    def _run_every_pass(self, counter: Atom, variables: dict[str, Value], frame: Frame) -> _Outcome:
        """Run the body for all values of `counter` at once, in place of any earlier attempt."""
        for records, length in zip(self._state.result.records, self._lengths, strict=True):
            del records[length:]
        frames = self._state.shared_memory.frames
        frames.append(frame)
        outcome = self._run_pass(counter.expr, self._entry.registers | variables, frame.path)
        frames.pop()
        return outcome

    def unroll(self) -> tuple[Exits, Expr]:
        """The exits, and the condition under which the loop ends within the passes that were followed."""
        state, reached, registers = self._state, TRUE, self._entry.registers
        exits: Exits = defaultdict(list)
        solver = Solver(state.result.facts, state.deadline)
        for index in range(_MAX_UNROLLED_PASSES):
            outcome = self._run_pass(constant(index), registers, all_of([self._path, reached]))
            for target, edges in outcome.exits.items():
                exits[target] += [Edge(restrict(edge.routes, reached), edge.registers) for edge in edges]
            if outcome.back is None:
                return _nonempty(exits), TRUE
            self._check_bound(outcome, constant(index), all_of([self._path, reached]), intended(outcome.repeats))
            reached, registers = all_of([reached, intended(outcome.repeats)]), outcome.back.registers
            if reached is FALSE or (index.bit_count() == 1 and solver.refutes(intended(all_of([self._path, reached])))):
                return _nonempty(exits), TRUE
            if state.n_executed > _MAX_UNROLLED_INSTRUCTIONS:
                break
        reason = f"only the first {index + 1} passes of this loop were followed"
        state.result.obstacles.append(Obstacle(self._branch, all_of([self._path, reached]), reason, may_write=True))
        return _nonempty(exits), negate(reached)

    def summarise(self) -> tuple[Exits, Expr]:
        """Run once with placeholders to learn how the variables change, then again with their closed forms."""
        state, initial = self._state, self._entry.registers
        provisional = symbol("pass", 0, MAX_PASSES)
        drifts = {name: symbol(name, -UNBOUNDED, UNBOUNDED) for name in initial if name in self._written}
        n_written = len(state.global_memory.written)
        trial, ends, variables = self._try(provisional, drifts)
        if len(state.global_memory.written) > n_written and _follow_memory(variables):
            # The next pass may load what this one has stored.
            trial, ends, variables = self._try(provisional, drifts)
        solution = recurrences.solve(variables, provisional)
        if len(solution.unsolved) == 2 and (exits := self._as_bisection(variables, trial, provisional)):
            return exits, TRUE
        schedules.solve(state, solution, provisional, trial.repeats, self._path)
        may_cycle = not all(is_a_count(it.register) for it in solution.unsolved)
        if state.options.instrumented and state.slice.has_partial_barriers and may_cycle:
            is_nest = any(isinstance(node, Loop) and not _only_polls(node) for node in self._loop.body)
            narrower = is_nest and cycles.narrowed(solution, lambda it: self._try(provisional, drifts, it)[1])
            if narrower:
                trial, ends, variables = self._try(provisional, drifts, narrower)
                drifts = {it.register: it.drift for it in variables}
                solution = recurrences.solve(variables, provisional)
                schedules.solve(state, solution, provisional, trial.repeats, self._path)
            cycles.solve(solution, provisional, trial.repeats)
        known, opaque_bits = solution.substitution(), sum(r.drift.uses for r in solution.unsolved)
        trips = count_trips(known(trial.repeats), provisional, opaque_bits)
        if state.options.instrumented:
            self._note_uniform(solution.unsolved, known, known(trial.repeats))

        counter = symbol("pass", 0, schedules.most_passes(state, trips.last_pass, self._path))
        rename = substitution({provisional: counter.expr})

        # Bounds take long to find, and those of a value that is only stored are of no use.
        data = [r for r in solution.unsolved if r.register in state.slice.data_registers]
        anything = {r: self._invent(r.register, counter.expr, -(1 << 63), (1 << 63) - 1) for r in data}
        unbounded = substitution({r.drift: form - r.initial for r, form in anything.items()})

        def in_terms_of_the_counter(expr: Expr) -> Expr:
            state.check_time()
            return unbounded(rename(known(expr)))

        steering = [r for r in solution.unsolved if r not in anything]
        exact = accumulations.solve(steering, in_terms_of_the_counter, counter)
        steering = [r for r in steering if r not in exact]
        accumulated = substitution({r.drift: form - r.initial for r, form in exact.items()})
        forms = (
            {r: rename(form) for r, form in solution.forms.items()}
            | anything
            | exact
            | recurrences.bound(
                steering,
                lambda expr: accumulated(in_terms_of_the_counter(expr)),
                all_of([self._path, trial.repeats]),
                counter,
                lambda r, low, high, zeros: self._invent(r.register, counter.expr, low, high, zeros),
            )
        )
        varying = provisional.uses + sum(drift.uses for drift in drifts.values())
        values = {r.register: _carried(f, initial[r.register], ends[r.register], varying) for r, f in forms.items()}
        reached = _reached(rename(trips.repeats), counter, self._path)
        refined = [r for r in forms if r in steering or r in solution.lagging]
        frame = Frame(counter, all_of([self._path, reached]), math.lcm(*solution.cycle_lengths))
        outcome, frame = self._settle(counter, values, refined, frame, exact=trips.exact, again=bool(solution.unsolved))

        self._check_bound(
            outcome, counter.expr, frame.path, rename(trips.repeats) if trips.exact else intended(outcome.repeats)
        )
        state.shared_memory.leave_loop(frame)
        if solution.unsolved or not trips.exact:
            state.result.approximated.add(self._loop)
        last_pass = trips.last_pass if trips.exact else self._unknown_last_pass(counter, frame.path, outcome.repeats)
        if last_pass.high > counter.high:
            # No thread that enters makes more passes, and what leaves the loop keeps its bounds only with this.
            last_pass = minimum(last_pass, constant(counter.high))
        return _rewritten(outcome.exits, substitution({counter: last_pass})), TRUE

    def _as_bisection(self, variables: list[Recurrence], trial: _Outcome, provisional: Atom) -> Exits | None:
        """The exits of a loop that only loads, and that halves a range in each pass."""
        state = self._state
        stores = (it.operation != "load" for it in state.result.accesses[self._lengths[0] :])
        if len(trial.exits) != 1 or any(stores) or any(map(writes_shared, self._instructions)):
            return None
        solver = Solver(state.result.facts, state.deadline)
        halving = bisection.recognise(variables, trial.repeats, intended(self._path), provisional, solver)
        if halving is None:
            return None
        lower, upper = halving.lower, halving.upper
        counter = symbol("pass", 0, upper.initial.high - lower.initial.low + abs(halving.shift))
        first, last = lower.initial.low, upper.initial.high
        low = self._invent(lower.register, counter.expr, first, max(first, last - halving.shift - 2))
        high = self._invent(upper.register, counter.expr, min(last, first + halving.shift + 2), last)
        is_open = [at_least(low, lower.initial), at_least(upper.initial, high), at_least(high - low, 2 + halving.shift)]
        values = {lower.register: Value(low), upper.register: Value(high)}
        outcome = self._run_every_pass(counter, values, Frame(counter, all_of([self._path, *is_open])))
        state.result.approximated.add(self._loop)
        last_pass = substitution({counter: self._invent("last pass", ZERO, 0, counter.high)})
        put = substitution({lower.drift: low - lower.initial, upper.drift: high - upper.initial})
        ends = (put(lower.following), put(upper.following))

        def final(value: Value) -> Value:
            at_the_end = halving.at_the_end(value.expr, ends) if value.expr.uses & counter.uses else None
            return value.rewritten(last_pass) if at_the_end is None else Value(at_the_end)

        exits: Exits = {}
        for target, edges in _nonempty(outcome.exits).items():
            registers = merge(edges, state.slice.live[target] if target else frozenset()).registers
            exits[target] = [Edge(EVERYWHERE, {name: final(it) for name, it in registers.items()})]
        return exits

    def _try(
        self, provisional: Atom, drifts: dict[str, Atom], narrower: dict[str, Atom] | None = None
    ) -> tuple[_Outcome, dict[str, Value], list[Recurrence]]:
        """Run the body with each variable moved by its drift. Returns how it ends, and how each variable changes.

        `narrower` has a drift with bounds for a variable that starts at a constant, and otherwise its whole value.
        """
        state, initial = self._state, self._entry.registers
        whole = {name: it for name, it in (narrower or {}).items() if not initial[name].expr.is_constant}
        drifts = drifts | {name: it for name, it in (narrower or {}).items() if name not in whole}
        placeholders = {name: Value(initial[name].expr + drift.expr) for name, drift in drifts.items()}
        by_drift = substitution({it: placeholders[name].expr for name, it in whole.items()})
        placeholders |= {name: Value(it.expr) for name, it in whole.items()}
        frame = Frame(provisional, self._path)
        outer, state.placeholders = state.placeholders, state.placeholders | {*drifts.values(), *whole.values()}
        trial = self._run_every_pass(provisional, placeholders, frame)
        state.placeholders = outer
        ends = trial.back.registers if trial.back else placeholders
        variables = [
            Recurrence(name, initial[name].expr, drift, by_drift(ends[name].expr)) for name, drift in drifts.items()
        ]
        if whole and trial.back:
            routes = tuple(tuple(map(by_drift, route)) for route in trial.back.routes)
            trial = _Outcome(Edge(routes, ends, trial.back.controls), trial.exits)
        return trial, ends, variables

    def _settle(
        self,
        counter: Atom,
        values: dict[str, Value],
        refined: list[Recurrence],
        frame: Frame,
        *,
        exact: bool,
        again: bool,
    ) -> tuple[_Outcome, Frame]:
        """Repeat the body while the last run tells more about what a pass inherits from the one before."""
        memory, path = self._state.global_memory, frame.path
        again = again or not exact or any(values[r.register].expr.uses & INVENTED for r in refined)
        for round_ in range(_MAX_ROUNDS):
            n_written = len(memory.written)
            outcome = self._run_every_pass(counter, values, frame)
            learned = frame.looked_back and _signature(frame.stores) != _signature(frame.whole_pass)
            if round_ == _MAX_ROUNDS - 1 or not (again or learned or len(memory.written) > n_written):
                break
            again, next_path = False, path
            if not exact:
                # That the pass before repeated does not prove that all earlier ones did.
                earlier = less(self._invent("reached", counter.expr, 0, 1), 1)
                next_path = all_of([path, _reached(all_of([intended(outcome.repeats), earlier]), counter, path)])
            frame = Frame(counter, next_path, frame.period, frame.stores)
            ends = outcome.back.registers if outcome.back else values
            for recurrence in refined:
                start, end = self._entry.registers[recurrence.register], ends[recurrence.register]
                before = end.rewritten(substitution({counter: counter.expr - 1}))
                values[recurrence.register] = Value(
                    recurrences.lagged(start.expr, end.expr, counter), None, (before, start)
                )
        return outcome, frame

    def _note_uniform(self, unsolved: list[Recurrence], known: Callable[[Expr], Expr], repeats: Expr) -> None:
        """A barrier in a loop is safe only if it is known that all threads make the same number of iterations."""
        varying = recurrences.varying_by_thread(unsolved, known)
        uniform = [r for r in unsolved if not r.drift.uses & varying]
        exprs = [expr for r in uniform for expr in (r.initial, known(r.following))]
        names = [r.register for r in uniform]
        if not repeats.uses & varying:
            exprs, names = [*exprs, repeats], [*names, "reached", "last pass"]
        # An enclosing loop's variable may yet turn out to differ between threads.
        inherited = sum((atom.expr for atom in atoms_in(exprs) if atom in self._state.placeholders), ZERO)
        self._uniform = dict.fromkeys(names, inherited)

    def _invent(self, what: str, index: Expr, low: int, high: int, zeros: int = 0) -> Expr:
        state, outer = self._state, self._state.passes
        state.passes = (*outer, Pass(self._source, index))
        expr = state.invent((self._loop, what), low, high, zeros, self._uniform.get(what))
        state.passes = outer
        return expr

    def _unknown_last_pass(self, counter: Atom, path: Expr, repeats: Expr) -> Expr:
        last_pass = self._invent("last pass", ZERO, 0, counter.high)
        if last_pass.atom is not None:
            ends_there = substitution({counter: last_pass})(all_of([path, negate(repeats)]))
            self._state.result.facts[last_pass.atom] = intended(any_of([negate(self._path), ends_there]))
        return last_pass

    def _check_bound(self, outcome: _Outcome, index: Expr, path: Expr, assumed: Expr) -> None:
        if outcome.repeats is not assumed:
            controls = tuple(reversed(outcome.back.controls)) if outcome.back else ()
            passes = (*self._state.passes, Pass(self._source, index))
            bound = LoopBound(self._branch, path, outcome.repeats, assumed, controls, passes)
            self._state.result.loop_bounds.append(bound)


def _follow_memory(variables: list[Recurrence]) -> bool:
    changes = atoms_in(it.step for it in variables)
    return any(atom.op in ("load", "lookup", "sum") for atom in changes)


def _only_polls(loop: Loop) -> bool:
    results = (it.operands[0] for block in loop.blocks for it in block.instructions if it.has_result)
    return all(getattr(it, "bits", None) in (0, 1) or getattr(it, "name", "") == "_" for it in results)


def _reached(repeats: Expr, counter: Atom, path: Expr) -> Expr:
    """The first pass always runs. Usually the test before the loop makes that no special case."""
    before, first = substitution({counter: counter.expr - 1})(repeats), less(counter.expr, 1)
    if not before.uses & INVENTED and refute(intended(all_of([path, first, negate(before)])), 4):
        return before
    return any_of([first, before])


def _carried(form: Expr, start: Value, end: Value, varying: int) -> Value:
    """A wrap in the sum so far is blamed on the instruction that advances the variable, unless the step had wrapped."""
    steps = (operand for operand in end.operands if not operand.expr.uses & varying)
    wrapped = tuple(step for step in steps if step.expr.uses & WRAP or _is_beyond_32_bits(step, end))
    return Value(form, end.instruction, (start, Value(form - start.expr, None, wrapped)))


def _is_beyond_32_bits(step: Value, end: Value) -> bool:
    is_narrow = end.instruction is not None and any(type_.bits <= 32 for type_ in end.instruction.types)
    return is_narrow and not step.expr.within(-1 << 31, (1 << 31) - 1)


def _signature(stores: list | None) -> list | None:
    return stores and [(store.address, store.guard, store.value and store.value.expr) for store in stores]


def _nonempty(exits: Exits) -> Exits:
    taken = {target: [edge for edge in edges if edge.routes] for target, edges in exits.items()}
    return {target: edges for target, edges in taken.items() if edges}


def _rewritten(exits: Exits, rewrite: Callable[[Expr], Expr]) -> Exits:
    return {
        target: [
            Edge(
                tuple(tuple(map(rewrite, route)) for route in edge.routes),
                {name: value.rewritten(rewrite) for name, value in edge.registers.items()},
            )
            for edge in edges
        ]
        for target, edges in exits.items()
    }
