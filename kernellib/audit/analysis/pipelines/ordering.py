"""What the teams know to have happened, and how each barrier and each wait adds to it.

One schedule stands for them all if no arrival could count in another phase, and no wait could pass a phase too early.
Both follow from what the thread knows at that point, and where they do not, there is a doubt.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial

from kernellib.audit.analysis.execution.parameters import WARP_SIZE
from kernellib.audit.analysis.pipelines.actions import WARPGROUP_SIZE, Queue, queue_of
from kernellib.audit.analysis.pipelines.state import Barrier, Flight, Runner
from kernellib.audit.analysis.pipelines.teams import Team
from kernellib.audit.analysis.pipelines.touches import Touches
from kernellib.audit.analysis.pipelines.traces import Event, Events
from kernellib.audit.ptx.synchronisation import barrier_operands

_STRAY = "this may count in either of two phases of its barrier"
_EARLY = "this wait may pass on the phase two before the one that it is meant for"
MISSED = "the barrier may be a phase further before this wait looks at it, so that the thread waits for ever"
_SPLIT = "the barrier's phase ends before all the threads that arrive here together have done so"
_LATE = "the barrier's phase may end before this is counted"


class Order:
    """With `lenient`, relaxed and asynchronous arrivals release all that their thread has done, as they may."""

    def __init__(self, teams: Sequence[Team], events: Events, touches: Touches, *, lenient: bool) -> None:
        self.runners = [Runner(number, team, len(team.threads)) for number, team in enumerate(teams)]
        self.barriers: dict[tuple[Hashable, ...], Barrier] = {}
        self.flights: list[Flight] = []
        # The first event whose phase is in doubt, and why.
        self.doubt: tuple[int, str] | None = None
        self.withheld = self.counts_on_exits = False
        self._events, self._touches, self._lenient = events, touches, lenient
        self._deepest: dict[Queue | None, int] = defaultdict(int)
        # A thread that returns is certain to count only at a barrier that has no count of threads.
        self._with_counts = {
            (team.rank, int(events[it].operands[0, team.threads[0]]))
            for team in teams
            for it in team.events
            if events[it].action.kind == "block" and len(barrier_operands(events[it].action.instruction)) > 1
        }
        self._awaited: set[tuple[Runner, Barrier]] = set()
        self._marks: dict[tuple[Barrier, int], int] = defaultdict(int)

    def step_for(self, runner: Runner, number: int) -> Callable[[], bool]:
        """A function that takes the event, or says that the team must wait."""
        event = self._events[number]
        kind, instruction = event.action.kind, event.action.instruction
        operands = event.operands[:, runner.team.threads[0]].tolist()
        if kind in ("commit", "wait for groups"):
            queue = queue_of(instruction)
            assert queue is not None
            self._deepest[queue] = max([self._deepest[queue], *operands])
            return partial(self._wait_for_groups if operands else self._commit, runner, queue, *operands)
        barrier = self.barrier_of(runner, event)
        if kind in ("block", "warp", "matrices", "products", "cluster"):
            if "wait" in instruction.modifiers:
                self._awaited.add((runner, barrier))
                return partial(self._wait_for_own_phase, runner, barrier, number)
            if "arrive" in instruction.modifiers:
                return partial(self._arrive, runner, barrier, number, 1, 0)
            return partial(self._meet, runner, barrier, number)
        if kind == "wait for own phase":
            self._awaited.add((runner, barrier))
        steps: dict[str, Callable[..., bool]] = {
            "init": self._init,
            "arrive": self._arrive,
            "expect": self._expect,
            "signal": self._signal,
            "arrive after copies": self._arrive_after_copies,
            "wait": self._wait,
            "peek": self._wait,
            "wait for own phase": self._wait_for_own_phase,
        }
        return partial(steps[kind], runner, barrier, number, *operands[2:])

    def barrier_of(self, runner: Runner, event: Event) -> Barrier:
        kind, rank = event.action.kind, runner.team.rank
        first, second, *_ = [int(it) for it in event.operands[:, runner.team.threads[0]]] + [0, 0]
        name = ("mbarrier", first, second) if event.action.access else (kind, rank * (kind != "cluster"), first, second)
        if name in self.barriers:
            return self.barriers[name]
        barrier = self.barriers[name] = Barrier(name)
        if event.action.access:
            return barrier

        def is_member(team: Team) -> bool:
            thread = int(team.threads[0])
            if kind in ("cluster", "block"):
                return kind == "cluster" or (team.rank == rank and (rank, first) not in self._with_counts)
            is_near = team.rank == rank and thread // (WARPGROUP_SIZE if kind == "products" else WARP_SIZE) == first
            return is_near and (kind != "warp" or bool(second >> thread % WARP_SIZE & 1))

        barrier.members = frozenset(it.number for it in self.runners if is_member(it.team))
        barrier.is_counted = not barrier.members
        barrier.start(sum(self.runners[it].size for it in barrier.members) or second)
        for other_name, other in self.barriers.items():
            if kind == "block" and other is not barrier and other_name[:3] == name[:3]:
                barrier.siblings.append(other)
                other.siblings.append(barrier)
        return barrier

    def forget(self, bits: int, but: Runner | None = None) -> None:
        """These bits now stand for something new, of which nobody else knows."""
        kept = self._touches.all_but(bits)
        for runner in self.runners:
            if runner is not but:
                runner.forget(kept)
        for barrier in self.barriers.values():
            barrier.forget(kept)
        for flight in self.flights:
            flight.known &= kept

    def state(self) -> Hashable:
        return tuple(it.state() for group in (self.runners, self.barriers.values(), self.flights) for it in group)

    def note_doubt(self, number: int, why: str) -> None:
        self.doubt = self.doubt or (number, why)

    def _commit(self, runner: Runner, queue: Queue) -> bool:
        groups = runner.groups[queue]
        groups.append(0)
        if len(groups) > self._deepest[queue] + 2:
            groups[:2] = [groups[0] | groups[1]]
        return True

    def _wait_for_groups(self, runner: Runner, queue: Queue, n_left: int) -> bool:
        groups = runner.groups[queue]
        for place in range(len(groups) - 1 - n_left):
            runner.learn_own(groups[place])
            groups[place] = 0
        return True

    def _init(self, _: Runner, barrier: Barrier, number: int, arrivals: int) -> bool:
        if any(flight.barrier is barrier for flight in self.flights):
            self.note_doubt(number, _LATE)
        barrier.start(arrivals)
        return True

    def _passed_on(self, number: int, bits: int) -> int:
        """What of these bits the event's barrier carries."""
        action, touches = self._events[number].action, self._touches
        if action.kind in ("matrices", "products"):
            return bits & (touches.of_matrices if action.kind == "matrices" else touches.of_products)
        if "relaxed" not in action.instruction.modifiers or self._lenient:
            return bits
        self.withheld = True
        return bits & touches.of_barriers

    def _take_part(self, runner: Runner, barrier: Barrier, number: int) -> None:
        if barrier.last & ~runner.known or any(it.last & ~runner.known or it.arrivals for it in barrier.siblings):
            self.note_doubt(number, _STRAY)

    def _new_mark(self, barrier: Barrier, *key: Hashable) -> int:
        """A phase takes over the bits of an earlier one, which are all forgotten when it first needs one."""
        bit = self._touches.mark((barrier.name, barrier.phase, *key))
        if stale := bit & barrier.marks if barrier.marks else self._marks[barrier, barrier.phase]:
            self.forget(stale)
        barrier.marks |= bit
        self._marks[barrier, barrier.phase] = barrier.marks
        return bit

    def _arrive(
        self, runner: Runner, barrier: Barrier, number: int, count: int, nbytes: int, *, waits: bool = False
    ) -> bool:
        if barrier.expected is None:
            return False
        n_threads = min(runner.size - runner.arrived, -(-barrier.pending // max(count, 1)))
        if n_threads * count > barrier.pending or n_threads < runner.size:
            self.note_doubt(number, _SPLIT)
        if n_threads <= 0:
            return False
        runner.arrived = (runner.arrived + n_threads) % runner.size
        if barrier.is_counted:
            self._take_part(runner, barrier, number)
            bit = self._new_mark(barrier, runner.number)
            barrier.arrivals |= bit
            runner.learn_own(bit)
        known = runner.known | (0 if runner.arrived else runner.own)
        barrier.gathered |= self._passed_on(number, known)
        barrier.vouched |= known & barrier.promised
        barrier.pending = max(barrier.pending - n_threads * count, 0)
        barrier.pending_bytes += n_threads * nbytes
        barrier.expected -= n_threads * count * ("arrive_drop" in self._events[number].action.instruction.modifiers)
        barrier.present |= {runner.number}
        self.counts_on_exits |= barrier.name[0] == "block" and barrier.has_lost_members
        if waits or (runner, barrier) in self._awaited:
            runner.handed[barrier] = None
        self._end_phase_if_complete(barrier, number)
        return not runner.arrived

    def _meet(self, runner: Runner, barrier: Barrier, number: int) -> bool:
        """A warp that has made a `bar.arrive` in this phase counts again."""
        has_arrived = barrier in runner.handed and not runner.arrived
        has_arrived = has_arrived or self._arrive(runner, barrier, number, 1, 0, waits=True)
        if not has_arrived or not self._wait_for_own_phase(runner, barrier, number):
            return False
        del runner.handed[barrier]
        return True

    def _promise(self, runner: Runner, barrier: Barrier, number: int) -> None:
        self._take_part(runner, barrier, number)
        bit = self._new_mark(barrier, runner.number, "promise")
        barrier.promised |= bit
        runner.learn_own(bit)

    def _expect(self, runner: Runner, barrier: Barrier, number: int, nbytes: int) -> bool:
        if barrier.expected is not None:
            self._promise(runner, barrier, number)
            barrier.pending_bytes += runner.size * nbytes
        return barrier.expected is not None

    def _signal(self, runner: Runner, barrier: Barrier, number: int, nbytes: int) -> bool:
        if barrier.expected is not None:
            self._launch(runner, barrier, number, runner.size * nbytes, 0, runner.groups.pop("signalling", [0])[0])
        return barrier.expected is not None

    def _arrive_after_copies(self, runner: Runner, barrier: Barrier, number: int) -> bool:
        if barrier.expected is None:
            return False
        if "noinc" not in self._events[number].action.instruction.modifiers:
            self._promise(runner, barrier, number)
            barrier.pending += runner.size
        copies = 0
        for group in runner.groups["copies"]:
            copies |= group
        self._launch(runner, barrier, number, 0, runner.size, 0, copies)
        return True

    def _launch(
        self, runner: Runner, barrier: Barrier, number: int, nbytes: int, arrivals: int, copies: int, earlier: int = 0
    ) -> None:
        self._take_part(runner, barrier, number)
        known = runner.known | runner.own
        # Bytes are signalled with release semantics. Of the arrival after `cp.async`, PTX promises only the copies.
        if arrivals and not self._lenient:
            self.withheld, known = True, known & self._touches.of_barriers
        self.flights.append(Flight(barrier, number, nbytes, arrivals, copies, known | earlier))

    def land(self, flight: Flight) -> None:
        """A copy lands piece by piece, so a phase that expects too few bytes ends before the copy does."""
        barrier = flight.barrier
        is_partial = barrier.pending == 0 and 0 < barrier.pending_bytes < flight.nbytes
        nbytes, arrivals = barrier.pending_bytes if is_partial else flight.nbytes, flight.arrivals
        if arrivals > barrier.pending:
            self.note_doubt(flight.event, _SPLIT)
            arrivals = barrier.pending or arrivals
        flight.nbytes, flight.arrivals = flight.nbytes - nbytes, flight.arrivals - arrivals
        barrier.pending_bytes, barrier.pending = barrier.pending_bytes - nbytes, max(barrier.pending - arrivals, 0)
        bit = self._new_mark(barrier, "copies")
        barrier.arrivals |= bit
        barrier.gathered |= bit
        if not (flight.nbytes or flight.arrivals):
            self.flights.remove(flight)
            barrier.gathered |= flight.copies | flight.known
            barrier.vouched |= flight.known & barrier.promised if arrivals and self._is_noinc(flight) else 0
        self._end_phase_if_complete(barrier, flight.event)

    def _is_noinc(self, flight: Flight) -> bool:
        return "noinc" in self._events[flight.event].action.instruction.modifiers

    def _end_phase_if_complete(self, barrier: Barrier, number: int) -> None:
        if barrier.pending or barrier.pending_bytes:
            return
        if barrier.promised & ~barrier.vouched:
            self.note_doubt(number, _LATE)
        for flight in (it for it in self.flights if it.barrier is barrier):
            self.note_doubt(flight.event, _LATE)
        for wait, teams in barrier.waits.items():
            # One team is enough, since a whole warp often waits where one of its lanes goes on to arrive.
            if not teams & barrier.gathered:
                self.note_doubt(wait, MISSED)
        for runner in (self.runners[it] for it in barrier.present):
            if barrier in runner.handed:
                runner.handed[barrier] = barrier.gathered
        barrier.end_phase()

    def _wait(self, runner: Runner, barrier: Barrier, number: int, parity: int) -> bool:
        if barrier.expected is None or barrier.phase % 2 == parity:
            return False
        if barrier.before_last & ~runner.known:
            self.note_doubt(number, _EARLY)
        runner.known |= self._passed_on(number, barrier.released)
        if self._events[number].action.kind == "wait":
            bit = self._new_mark(barrier, runner.number, "wait")
            barrier.waits[number] = barrier.waits.get(number, 0) | bit
            runner.learn_own(bit)
        return True

    def _wait_for_own_phase(self, runner: Runner, barrier: Barrier, number: int) -> bool:
        if barrier not in runner.handed:
            self.note_doubt(number, "the thread has not arrived at the barrier for which it waits")
        handed = runner.handed.get(barrier, 0)
        runner.known |= self._passed_on(number, handed or 0)
        return handed is not None

    def leave(self, runner: Runner) -> None:
        """A thread that has ended no longer counts at a barrier that waits for all."""
        for barrier in (it for it in self.barriers.values() if runner.number in it.members):
            assert barrier.expected is not None
            barrier.expected, barrier.has_lost_members = barrier.expected - runner.size, True
            if runner.number not in barrier.present:
                barrier.pending -= runner.size
                self.counts_on_exits |= barrier.name[0] == "block" and bool(barrier.present)
                is_full = barrier.name[0] in ("block", "warp")
                barrier.gathered |= (runner.known | runner.own) * is_full
                self._end_phase_if_complete(barrier, 0)
