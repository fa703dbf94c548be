"""Runs the teams in one schedule, and notes the accesses that nothing orders and the loads of unwritten bytes.

The state has no counters, so a pipeline soon repeats one. The run then skips as far as the traces repeat too.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from kernellib.audit.analysis.pipelines.actions import is_of_an_mbarrier
from kernellib.audit.analysis.pipelines.ordering import Order, Runner
from kernellib.audit.analysis.pipelines.state import Barrier
from kernellib.audit.analysis.pipelines.teams import Team
from kernellib.audit.analysis.pipelines.touches import Array, Touch, Touches, lowest, meeting
from kernellib.audit.analysis.pipelines.traces import NOTHING, Events
from kernellib.audit.analysis.pipelines.turns import Turns
from kernellib.audit.analysis.symbolic.expression import Expr
from kernellib.audit.ptx.syntax import Instruction

_LONGEST_TURN = 256


@dataclass(frozen=True)
class Schedule:
    """By default the teams take turns in order, and a copy lands only when none of them can go on."""

    backwards: bool = False
    # For a random order, in which copies may land at any time.
    seed: int | None = None
    # A team that takes an event only when nothing else can happen.
    slow: int | None = None


@dataclass(frozen=True)
class Place:
    """One thread at one time of its block's trace."""

    rank: int
    thread: int
    time: int


@dataclass(frozen=True)
class Sighting:
    """A race between two places, or a load of an unwritten byte at one. `byte` counts from the array's start."""

    places: tuple[Place, ...]
    byte: int
    is_certain: bool


@dataclass
class Result:
    races: dict[frozenset[Instruction], Sighting] = field(default_factory=dict)
    unwritten: dict[Instruction, Sighting] = field(default_factory=dict)
    # The threads that wait for ever, each with its barrier.
    stuck: list[tuple[Place, Barrier]] = field(default_factory=list)
    # Why another schedule may order the accesses in another way.
    doubt: tuple[Instruction, str] | None = None
    # Whether a lenient run would order more.
    withheld: bool = False
    # Whether a barrier of the block let threads pass because others had returned.
    counts_on_exits: bool = False
    # Whether a thread missed a message in a slot that it reads, or read one twice.
    out_of_turn: bool = False


class Run:
    def __init__(
        self,
        teams: Sequence[Team],
        events: Events,
        touches: Touches,
        turns: Turns,
        spend: Callable[[int], None],
        *,
        lenient: bool,
    ) -> None:
        """`spend` is told how many events were taken, and raises when that has been too many."""
        self._order = Order(teams, events, touches, lenient=lenient)
        self._events, self._touches, self._turns, self._spend = events, touches, turns, spend
        self._result = Result()
        self._steps = [{it: self._step_for(runner, it) for it in runner.team.events} for runner in self._order.runners]
        # The accesses made so far, and those of which others may still know an earlier time.
        self._made = self._renewed = 0
        self._surely_written: dict[Array, int] = defaultdict(int)
        self._possibly_written: dict[Array, int] = defaultdict(int)
        self._reported: dict[int, int] = defaultdict(int)
        self._seen: dict[Hashable, list[list[int]]] = defaultdict(list)
        # False once a peek has been taken to succeed that could not. Nothing that follows is then certain.
        self._is_real = True

    def _step_for(self, runner: Runner, number: int) -> Callable[[], bool]:
        event = self._events[number]
        if event.action.kind == "access":
            return partial(self._access, runner, self._touches.of(runner.number, runner.team.threads, number, event))
        return partial(self._synchronise, self._order.step_for(runner, number))

    def run(self, schedule: Schedule) -> Result:
        order, chance = self._order, random.Random(schedule.seed)
        running = order.runners[:: -1 if schedule.backwards else 1]
        slow = None if schedule.slow is None else running[schedule.slow % len(running)]
        while running:
            if schedule.seed is not None:
                chance.shuffle(running)
            most = _LONGEST_TURN if schedule.seed is None else chance.choice([1, 4, _LONGEST_TURN])
            made, n_taken = self._made, sum(self._take_turn(it, most) for it in running if it is not slow)
            if not n_taken and not order.flights:
                n_taken = sum(self._take_turn(it, 1) for it in running if it is slow)
            for runner in [it for it in running if it.at == len(it.team.times)]:
                running.remove(runner)
                order.leave(runner)
                n_taken += 1
            self._spend(n_taken + len(running))
            if order.flights and (not n_taken or (schedule.seed is not None and chance.random() < 1 / 2)):
                order.land(order.flights[0] if schedule.seed is None else chance.choice(order.flights))
            elif not n_taken and not self._give_up_a_peek(running):
                break
            if made == self._made:
                self._skip_repeats()
        self._result.stuck = [(self._place(it, it.at, it.team.threads[0]), self._barrier_at(it)) for it in running]
        while order.flights:
            order.land(order.flights[0])
        if order.doubt is not None:
            self._result.doubt = self._events[order.doubt[0]].action.instruction, order.doubt[1]
        if not self._is_real and running:
            self._result.doubt = self._result.doubt or (self._event_at(running[0]), "this wait may never end")
            self._result.stuck = []
        self._result.withheld, self._result.counts_on_exits = order.withheld, order.counts_on_exits
        self._result.out_of_turn = not self._turns.are_kept
        return self._result

    def _event_at(self, runner: Runner) -> Instruction:
        return self._events[runner.team.trace[runner.at]].action.instruction

    def _barrier_at(self, runner: Runner) -> Barrier:
        return self._order.barrier_of(runner, self._events[runner.team.trace[runner.at]])

    def _take_turn(self, runner: Runner, most: int) -> int:
        steps, start, arrived = self._steps[runner.number], runner.at, (runner.arrived, len(runner.handed))
        for number in runner.team.trace[start : start + most].tolist():
            if number == NOTHING or not steps[number]():
                break
            runner.at += 1
        self._flush()
        return runner.at - start + (arrived != (runner.arrived, len(runner.handed)))

    def _give_up_a_peek(self, running: list[Runner]) -> bool:
        runner = next((it for it in running if self._events[it.team.trace[it.at]].action.kind == "peek"), None)
        if runner is not None:
            runner.at, self._is_real = runner.at + 1, False
        return runner is not None

    def _synchronise(self, step: Callable[[], bool]) -> bool:
        self._flush()
        return step()

    def _flush(self) -> None:
        """Makes everything but the team that made them forget the earlier times of the renewed accesses."""
        if self._renewed:
            runner = self._order.runners[self._touches.by_number[lowest(self._renewed)].team]
            self._order.forget(self._renewed, but=runner)
            self._renewed = 0

    def _access(self, runner: Runner, touches: list[Touch]) -> bool:
        for touch in touches:
            self._turns.note(touch)
            bit, is_new = touch.bit, not self._made & touch.bit
            if unordered := self._touches.rivals(touch) & self._made & ~runner.known:
                self._examine(runner, touch, unordered)
            if is_new:
                self._made |= bit
                self._examine_first_time(runner, touch)
            else:
                self._renewed |= bit
                runner.forget(self._touches.all_but(bit))
            if touch.queue is None:
                runner.learn_own(bit)
                continue
            runner.groups[touch.queue][-1] |= bit
            if any(flight.copies & bit for flight in self._order.flights):
                self._order.note_doubt(touch.event, "this copy starts again before it has ended")
        return True

    def _examine(self, runner: Runner, touch: Touch, unordered: int) -> None:
        touches, number = self._touches, touch.number
        unordered &= ~(touches.apart.get(number, 0) | self._reported[number])
        unordered &= ~(touches.apart_in_a_team.get(number, 0) & runner.own)
        while unordered:
            other = touches.by_number[lowest(unordered)]
            unordered ^= other.bit
            is_own = bool(runner.own & other.bit)
            if not self._note_race(runner, touch, other, of_two_threads=is_own):
                settled = touches.apart_in_a_team if is_own else touches.apart
                settled[number] = settled.get(number, 0) | other.bit

    def _note_race(self, runner: Runner, touch: Touch, other: Touch, *, of_two_threads: bool) -> bool:
        counts = [self._count_of_an_init(it) for it in (touch, other)]
        if counts[0] is counts[1] and counts[0] is not None and counts[0].is_constant:
            # Every warp may initialise an mbarrier, with one count.
            return False
        if (found := meeting(touch, other, of_two_threads=of_two_threads)) is None:
            return False
        self._reported[touch.number] |= other.bit * (other is not touch or not of_two_threads)
        pair, is_certain = frozenset((touch.access.instruction, other.access.instruction)), found.is_certain
        is_certain &= self._is_real and (None in counts or all(it and it.is_constant for it in counts))
        if pair not in self._result.races or (is_certain and not self._result.races[pair].is_certain):
            rival = self._order.runners[other.team]
            # Only two threads that make the access at once meet before their team has made it.
            earlier = np.flatnonzero(rival.team.trace[: rival.at] == other.event)
            then = self._place(rival, int(earlier[-1]) if len(earlier) else rival.at, found.threads[1])
            places = (self._place(runner, runner.at, found.threads[0]), then)
            self._result.races[pair] = Sighting(places, found.byte, is_certain)
        return True

    def _count_of_an_init(self, touch: Touch) -> Expr | None:
        step = self._events[touch.event].action.step
        return step.selectors[0] if step.instruction.mnemonic.startswith("mbarrier.init") else None

    def _examine_first_time(self, runner: Runner, touch: Touch) -> None:
        access, array = touch.access, touch.array
        if access.operation != "load" and not touch.is_atomic:
            self._note_race(runner, touch, touch, of_two_threads=True)
        if access.operation == "store" or "exch" in access.instruction.modifiers:
            self._surely_written[array] |= touch.surely
            self._possibly_written[array] |= touch.possibly
        elif not is_of_an_mbarrier(access) and (doubtful := touch.possibly & ~self._surely_written[array]):
            certain = touch.certain_among(~self._possibly_written[array]) * self._is_real
            known = self._result.unwritten.get(access.instruction)
            if known is None or (certain and not known.is_certain):
                byte = lowest(certain or doubtful)
                place = self._place(runner, runner.at, touch.threads_at(byte, surely=bool(certain))[0])
                self._result.unwritten[access.instruction] = Sighting((place,), byte, bool(certain))

    def _place(self, runner: Runner, at: int, thread: int) -> Place:
        return Place(runner.team.rank, int(thread), int(runner.team.times[at]))

    def _skip_repeats(self) -> None:
        runners = self._order.runners
        visits = self._seen[self._made, self._order.state(), self._turns.state()]
        # The latest visit gives the period of an inner loop, and the first that of the loop around it.
        for before in visits[::-1]:
            moved = [(it, it.at - at) for it, at in zip(runners, before, strict=True) if it.at > at]
            n_periods = _LONGEST_TURN << 32 if moved else 0
            for runner, period in moved:
                n_periods = n_periods and _n_repeats(runner.team.trace, runner.at, period, n_periods)
            for runner, period in moved:
                runner.at += n_periods * period
        visits[1:] = [[it.at for it in runners]] if visits else []
        if not visits:
            visits.append([it.at for it in runners])


def _n_repeats(trace: np.ndarray, at: int, period: int, most: int) -> int:
    """How often the last `period` events repeat from `at` on, with the event after them, up to `most` times."""
    start, end, size = at, min(len(trace), at + most * period + 1), period + 1
    while start < end:
        stop = min(end, start + size)
        differs = trace[start:stop] != trace[start - period : stop - period]
        if differs.any():
            return max(start + int(differs.argmax()) - at - 1, 0) // period
        start, size = stop, 4 * size
    return (end - at - 1) // period
