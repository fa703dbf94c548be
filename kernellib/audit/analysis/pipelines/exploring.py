"""Runs one block or cluster of each kind that a launch has. Two are of a kind if their traces are equal."""

import hashlib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from kernellib.audit.analysis.execution.messages import Element
from kernellib.audit.analysis.pipelines.actions import Action, NotModelledError, Reader
from kernellib.audit.analysis.pipelines.certainty import Certainty, rewritten, with_peeks_that
from kernellib.audit.analysis.pipelines.ordering import MISSED
from kernellib.audit.analysis.pipelines.running import Place, Result, Run, Schedule, Sighting
from kernellib.audit.analysis.pipelines.state import Barrier
from kernellib.audit.analysis.pipelines.teams import teams_of
from kernellib.audit.analysis.pipelines.touches import Touches
from kernellib.audit.analysis.pipelines.traces import Events, Layout
from kernellib.audit.analysis.pipelines.turns import Turns
from kernellib.audit.analysis.proof import points
from kernellib.audit.analysis.proof.evaluation import variables_in
from kernellib.audit.analysis.proof.replay import Point, Replay
from kernellib.audit.analysis.proof.solver import Solver
from kernellib.audit.analysis.symbolic.expression import INVENTED, ZERO, Atom, Expr, symbol
from kernellib.audit.analysis.symbolic.logic import all_of, any_of, differs
from kernellib.audit.analysis.symbolic.rewrite import substitution
from kernellib.audit.model.records import Launch
from kernellib.audit.ptx.syntax import Instruction

_MOST_POINTS, _MOST_SOLVED_KINDS = 1 << 22, 32
# The work is counted in events that are run, some 5 microseconds each, so that the verdict is the same on any machine.
_MOST_WORK = 1_500_000
_WORK_OF_AN_ACTION, _TIMES_FOR_AN_EVENT = 20, 200
# Where one schedule leaves a doubt or a hang, one of these often shows a race.
_OTHER_SCHEDULES = (
    *(Schedule(backwards=it) for it in (False, True)),
    *(Schedule(slow=it) for it in (0, 1, -1, -2)),
    *(Schedule(seed=it) for it in range(4)),
)
_TOO_MUCH = "the blocks of this launch do too many different things"
_MOST_REMEMBERED = 256
# The blocks of a kernel do the same at most sizes, so later launches share these results. Each has the work it took.
_results: dict[Hashable, tuple[Result, int]] = {}


@dataclass(frozen=True)
class Visit:
    """One thread at one action."""

    action: Action
    replay: Replay


@dataclass(frozen=True)
class Found:
    visits: tuple[Visit, ...]
    byte: int
    is_certain: bool


@dataclass
class Exploration:
    races: dict[frozenset[Instruction], Found] = field(default_factory=dict)
    unwritten: dict[Instruction, Found] = field(default_factory=dict)
    # The threads of one cluster that wait for ever.
    stuck: list[tuple[Visit, Barrier]] = field(default_factory=list)
    # Whether a real input leads to that.
    surely_hangs: bool = False
    counts_on_exits: bool = False
    out_of_turn: bool = False
    # Set unless every block was run, in a schedule that stands for all others.
    unproved: NotModelledError | None = None


def explore(
    reader: Reader, launch: Launch, programs: Sequence[Expr], solver: Solver, messages: Mapping[Element, int]
) -> Exploration:
    """`messages` has the size of each element whose loads must take turns with its stores."""
    explorer = _Explorer(launch, programs, solver, messages)
    try:
        explorer.explore(reader)
    except NotModelledError as error:
        explorer.found.unproved = explorer.found.unproved or error
    return explorer.found


class _Explorer:
    def __init__(
        self, launch: Launch, programs: Sequence[Expr], solver: Solver, messages: Mapping[Element, int]
    ) -> None:
        self._new_turns = partial(Turns, messages, math.prod(launch.block))
        self._messages = frozenset(messages.items())
        self.found, self._solver, self._work = Exploration(), solver, 0
        self._n_threads, self._events = math.prod(launch.block), Events()
        self._touches: dict[tuple[bytes, ...], Touches] = {}
        self._done: set[tuple[bytes, ...]] = set()
        counts = [(it.high + 1) // step for it, step in zip(programs, launch.cluster, strict=True)]
        clusters = [symbol("cluster", 0, count - 1).expr if count > 1 else ZERO for count in counts]
        self._clusters = [it.atom for it in clusters if it.atom]
        # For each rank, its program in terms of the cluster's number.
        self._programs = [
            {
                program.atom: cluster * step + int(place)
                for program, cluster, step, place in zip(programs, clusters, launch.cluster, places, strict=True)
                if program.atom
            }
            for rank in range(math.prod(launch.cluster))
            for places in [np.unravel_index(rank, launch.cluster, order="F")]
        ]

    def _spend(self, work: int) -> None:
        self._solver.check_time()
        self._work += work
        if self._work > _MOST_WORK:
            raise NotModelledError(None, _TOO_MUCH)

    def explore(self, reader: Reader) -> None:
        blocks = [rewritten(reader.actions(rank), substitution(it)) for rank, it in enumerate(self._programs)]
        failing = [with_peeks_that(it, succeed=False) for it in blocks]
        self._explore(failing)
        peek = next((it for block in blocks for it in block if it.kind == "peek"), None)
        if peek is not None and not (self.found.races or self.found.stuck):
            succeeding = [with_peeks_that(it, succeed=True) for it in blocks]
            self._explore(succeeding)
            if not all(map(self._differ_only_in_waits, failing, succeeding)):
                raise NotModelledError(peek.instruction, "more than another wait depends on whether this one succeeds")

    def _differ_only_in_waits(self, failing: list[Action], succeeding: list[Action]) -> bool:
        """An action that no thread takes may have been simplified away on one side alone."""
        first, second = _all_but_the_waits(failing), _all_but_the_waits(succeeding)
        never = set(filter(self._solver.refutes_quickly, {live for _, live, _ in set(first) ^ set(second)}))
        return [it for it in first if it[1] not in never] == [it for it in second if it[1] not in never]

    def _explore(self, blocks: list[list[Action]]) -> None:
        certainty = Certainty([it for block in blocks for it in block], self._clusters)
        blocks = [list(certainty.of(block)) for block in blocks]
        layouts = [Layout(block, certainty.counters, rank) for rank, block in enumerate(blocks)]
        work = sum(map(len, blocks)) * _WORK_OF_AN_ACTION + sum(it.length for it in layouts) // _TIMES_FOR_AN_EVENT
        for fixed in self._kinds_of_cluster(layouts):
            self._spend(work)
            traces = [it.trace(fixed, self._events, self._n_threads) for it in layouts]
            if (key := tuple(it[it != 0].tobytes() for it in traces)) in self._done:
                continue
            self._done.add(key)
            self._note(self._result_of(traces), layouts, fixed, is_real=not certainty.lost_order)
            if self.found.surely_hangs or _has_a_certain_race(self.found):
                raise NotModelledError(None, "the blocks after the first faulty one were not run")

    def _kinds_of_cluster(self, layouts: list[Layout]) -> Iterator[dict[Atom, int]]:
        exprs = [expr for it in layouts for expr in it.exprs]
        varying = 0
        for layout in layouts:
            varying |= layout.varying
        variables = [it for it in variables_in(exprs) if not it.uses & varying]
        is_whole = points.n_points(variables) <= _MOST_POINTS
        columns = points.grid(variables, None if is_whole else int(_MOST_POINTS ** (1 / len(variables))) // 2 * 2)
        parts, kinds = points.telling_parts(exprs, varying), []
        if size := max(map(len, columns.values()), default=1):
            firsts = np.sort(points.classes(parts, columns, size)[0])
            # The last is often the longest, and so the likeliest to go wrong if there is no time for all.
            for first in (*firsts[:1], *firsts[1:][-1:], *firsts[1:-1]):
                kinds.append({atom: int(column[first]) for atom, column in columns.items()})
                yield kinds[-1]
        if not is_whole:
            yield from self._other_kinds(parts, variables, kinds)

    def _other_kinds(
        self, parts: list[Expr], variables: list[Atom], kinds: list[dict[Atom, int]]
    ) -> Iterator[dict[Atom, int]]:
        """Where the clusters are too many to list, the solver looks for one that is unlike all the `kinds` so far."""
        while 0 < len(kinds) <= _MOST_SOLVED_KINDS:
            known = [Replay(Point(0, fixed)) for fixed in kinds]
            answer = self._solver.decide(all_of(any_of(differs(it, at.machine(it)) for it in parts) for at in known))
            if answer.refuted:
                return
            if answer.witness is None:
                break
            kinds.append({atom: answer.witness.machine(atom.expr) for atom in variables})
            yield kinds[-1]
        raise NotModelledError(None, _TOO_MUCH)

    def _result_of(self, traces: list[np.ndarray]) -> Result:
        """The work is counted even if the result is known, so that no verdict depends on the launches before."""
        events, work_before = self._events.identity(), self._work
        key = (events, self._messages, *(hashlib.sha256(it.tobytes()).digest() for it in traces))
        if key in _results:
            result, work = _results[key]
            self._spend(work)
            return result
        result = self._run_cluster(traces)
        if events is not None:
            _results[key] = result, self._work - work_before
            if len(_results) > _MOST_REMEMBERED:
                del _results[next(iter(_results))]
        return result

    def _run_cluster(self, traces: list[np.ndarray]) -> Result:
        first = self._run(traces, Schedule(), by_warp=False)
        if (first.doubt or first.stuck) and not _has_a_certain_race(first):
            for other in (self._run(traces, it, by_warp=True) for it in _OTHER_SCHEDULES):
                if _has_a_certain_race(other):
                    return other
                first.races = other.races | first.races
                if first.doubt and first.doubt[1] == MISSED:
                    first.stuck = first.stuck or other.stuck
        return first

    def _run(self, traces: list[np.ndarray], schedule: Schedule, *, by_warp: bool) -> Result:
        teams = teams_of(traces, self._events, self._n_threads, by_warp=by_warp)
        self._spend(sum(len(it.events) for it in teams) + sum(len(it.times) for it in teams) // _TIMES_FOR_AN_EVENT)
        touches = self._touches.setdefault(tuple(it.threads.tobytes() for it in teams), Touches())
        result = Run(teams, self._events, touches, self._new_turns(), self._spend, lenient=False).run(schedule)
        if result.races and result.withheld:
            lenient = (
                Run(teams, self._events, touches, self._new_turns(), self._spend, lenient=True).run(schedule).races
            )
            result.races = {pair: replace(it, is_certain=False) for pair, it in result.races.items()} | lenient
        return result

    def _note(self, result: Result, layouts: list[Layout], fixed: Mapping[Atom, int], *, is_real: bool) -> None:
        def visit(place: Place) -> Visit:
            action, iterations = layouts[place.rank].at(place.time)
            cluster = Replay(Point(0, fixed))
            programs = {atom: cluster.machine(it) for atom, it in self._programs[place.rank].items()}
            return Visit(action, cluster.at(Point(place.thread, {**fixed, **programs, **iterations})))

        def keep_the_best(kept: dict[Any, Found], new: Mapping[Any, Sighting], is_certain: bool) -> None:
            for key, it in new.items():
                if key not in kept or (is_certain and it.is_certain and not kept[key].is_certain):
                    kept[key] = Found(tuple(map(visit, it.places)), it.byte, is_certain and it.is_certain)

        # Two loads may read one element, and a range may be only a bound.
        replay, found = Replay(Point(0, fixed)), self.found
        is_real &= all(not atom.uses & INVENTED and replay.machine(atom.expr) == it for atom, it in fixed.items())
        keep_the_best(found.races, result.races, is_real)
        racing = frozenset[Instruction]().union(*result.races)
        unwritten = {at: replace(it, is_certain=False) if at in racing else it for at, it in result.unwritten.items()}
        keep_the_best(found.unwritten, unwritten, is_real)
        found.counts_on_exits |= result.counts_on_exits
        found.out_of_turn |= result.out_of_turn
        if result.stuck and not found.surely_hangs:
            found.stuck, found.surely_hangs = [(visit(place), barrier) for place, barrier in result.stuck], is_real
        if result.doubt is not None:
            found.unproved = found.unproved or NotModelledError(*result.doubt)
        elif result.stuck:
            waiting = found.stuck[0][0].action.instruction
            found.unproved = found.unproved or NotModelledError(waiting, "a thread may wait here for ever")


def _has_a_certain_race(result: Result | Exploration) -> bool:
    """Two plain stores may yet turn out to store the same value."""
    return any(it.is_certain and {each.opcode for each in pair} != {"st"} for pair, it in result.races.items())


def _all_but_the_waits(actions: list[Action]) -> list[tuple[Instruction, Expr, tuple[Expr, ...]]]:
    kept = (it for it in actions if not {"try_wait", "test_wait"} & set(it.instruction.modifiers))
    return [(it.instruction, it.live, it.operands) for it in kept]
