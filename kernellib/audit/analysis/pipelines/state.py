"""The state of a run: its barriers, which all count phases, the copies in flight, and what each team knows."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from kernellib.audit.analysis.pipelines.actions import Queue
from kernellib.audit.analysis.pipelines.teams import Team

# The phases are counted modulo this. An arrival is told from those of the two phases before it.
N_PHASES = 4


@dataclass(eq=False)
class Barrier:
    """The sets of bits say what is known to have happened: accesses, and arrivals at barriers."""

    name: tuple[Hashable, ...]
    # The arrivals that each phase takes, and those that this one still needs. None until an mbarrier is initialised.
    expected: int | None = None
    pending: int = 0
    pending_bytes: int = 0
    phase: int = 0
    # All that its arrivals have known so far, and what they had known when the last phase ended.
    gathered: int = 0
    released: int = 0
    # The arrivals of this phase, of the last and of the one before. Whoever knows all of one knows that it has ended.
    arrivals: int = 0
    last: int = 0
    before_last: int = 0
    # What has added to the phase's work without arriving, and what the threads that arrived had known.
    promised: int = 0
    vouched: int = 0
    # For each wait that has passed since the last phase ended, a bit for each team. This phase must not end before it.
    waits: dict[int, int] = field(default_factory=dict)
    # The bits that this phase has handed out for its arrivals and waits.
    marks: int = 0
    # The teams that have arrived in this phase.
    present: frozenset[int] = frozenset()
    # Unless it has none, it waits for these teams, as long as they run.
    members: frozenset[int] = frozenset()
    has_lost_members: bool = False
    # False if all its members always wait at it, so that no arrival can stray into another phase.
    is_counted: bool = True
    # The other uses of a named barrier's number, with other counts of threads.
    siblings: list["Barrier"] = field(default_factory=list)

    def start(self, arrivals: int) -> None:
        self.expected = self.pending = arrivals
        self.pending_bytes = self.phase = self.gathered = self.released = 0
        self.arrivals = self.last = self.before_last = self.promised = self.vouched = 0
        self.present, self.waits, self.marks = frozenset(), {}, 0

    def end_phase(self) -> None:
        assert self.expected is not None
        self.pending, self.phase, self.released = self.expected, (self.phase + 1) % N_PHASES, self.gathered
        self.before_last, self.last, self.arrivals = self.last, self.arrivals, 0
        self.promised, self.vouched, self.present, self.waits, self.marks = 0, 0, frozenset(), {}, 0

    def forget(self, kept: int) -> None:
        self.gathered &= kept
        self.released &= kept
        self.vouched &= kept

    def state(self) -> Hashable:
        counts = (self.expected, self.pending, self.pending_bytes, self.phase * self.is_counted, self.present)
        known = (self.gathered, self.released, self.promised, self.vouched, frozenset(self.waits.items()))
        return counts, known, self.arrivals, self.last, self.before_last, self.marks


@dataclass(eq=False)
class Flight:
    """Asynchronous copies that will signal a barrier, with bytes or with arrivals."""

    barrier: Barrier
    event: int
    nbytes: int
    arrivals: int
    # The copies themselves, and what their thread knew when it started them.
    copies: int
    known: int

    def state(self) -> Hashable:
        return self.barrier, self.event, self.nbytes, self.arrivals, self.copies, self.known


@dataclass(eq=False)
class Runner:
    """A team on its way through its trace."""

    number: int
    team: Team
    size: int
    at: int = 0
    # What each of its threads knows of all threads, and what each knows only of itself.
    known: int = 0
    own: int = 0
    # For each queue: the groups of asynchronous accesses, of which the last is still open.
    groups: dict[Queue, list[int]] = field(default_factory=lambda: defaultdict(lambda: [0]))
    # What the phases in which it has arrived hand to it. None while such a phase lasts.
    handed: dict[Barrier, int | None] = field(default_factory=dict)
    # How many of its threads have made the arrival at which it stands.
    arrived: int = 0

    def learn_own(self, bits: int) -> None:
        if self.size == 1:
            self.known |= bits
        else:
            self.own |= bits

    def forget(self, kept: int) -> None:
        self.known &= kept
        self.own &= kept
        for groups in filter(any, self.groups.values()):
            groups[:] = [it & kept for it in groups]
        for barrier, bits in self.handed.items():
            self.handed[barrier] = bits and bits & kept

    def state(self) -> Hashable:
        groups = tuple((queue, *it) for queue, it in self.groups.items())
        return self.team.trace[self.at], self.known, self.own, groups, frozenset(self.handed.items()), self.arrived
