"""Lays a block's actions out in time, for one program. Iterations that do the same share their events."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from kernellib.audit.analysis.pipelines.actions import Action, NotModelledError, is_of_an_mbarrier
from kernellib.audit.analysis.proof import points
from kernellib.audit.analysis.proof.evaluation import Evaluator
from kernellib.audit.analysis.symbolic.expression import THREAD, Atom, Expr
from kernellib.audit.ptx.syntax import Instruction

# The number of an event in which no thread takes part.
NOTHING = 0
_LONGEST_TRACE = 1 << 24
_MOST_KINDS_OF_ITERATION = 2048


@dataclass(frozen=True, eq=False)
class Event:
    """What the threads of one block do at an action in some iterations. Each array has a column for each thread."""

    action: Action
    rank: int
    live: np.ndarray
    sure: np.ndarray
    operands: np.ndarray


class Events:
    """Numbers the events of a launch. Equal ones have one number, even where a loop was unrolled."""

    def __init__(self) -> None:
        self._listed: list[Event] = []
        self._numbers: dict[Hashable, int] = {}
        self._digest = hashlib.sha256()

    def __len__(self) -> int:
        return len(self._listed) + 1

    def __getitem__(self, number: int) -> Event:
        return self._listed[number - 1]

    def number(self, action: Action, rank: int, rows: np.ndarray) -> int:
        """`rows` are the action's two conditions and its operands."""
        if not rows[0].any():
            return NOTHING
        rows = rows * rows[0]
        key = (action.instruction, action.kind, action.access and action.access.operation, rank, rows.tobytes())
        if key not in self._numbers:
            self._listed.append(Event(action, rank, rows[0] != 0, rows[1] != 0, rows[2:]))
            self._numbers[key] = len(self._listed)
            self._digest.update(repr((rank, rows.shape, _constants_of(action))).encode() + key[-1])
        return self._numbers[key]

    def identity(self) -> tuple[bytes, tuple[Instruction, ...]] | None:
        """Two launches that agree in this have the same events. None if a run would compare their expressions."""
        if not all(it.is_constant for event in self._listed for it in _count_of_an_init(event.action)):
            return None
        return self._digest.digest(), tuple(event.action.instruction for event in self._listed)


def _count_of_an_init(action: Action) -> tuple[Expr, ...]:
    is_init = action.instruction.opcode == "mbarrier" and action.instruction.mnemonic.startswith("mbarrier.init")
    return action.step.selectors[:1] if is_init else ()


def _constants_of(action: Action) -> object:
    """All that a run reads from an action, other than its instruction and the rows of its events."""
    if (access := action.access) is None:
        return action.kind
    box = [access.box.first, *(it for axis in access.box.axes for it in axis)] if access.box else []
    numbers = [it.constant for it in (*box, *_count_of_an_init(action))]
    storage = access.tensor.storage
    what = (action.kind, access.operation, is_of_an_mbarrier(access), access.instruction.ptx_line)
    return what, storage.address, storage.nbytes, numbers


@dataclass
class _Body:
    """The actions and the inner loops of one iteration."""

    counters: tuple[Atom, ...]
    items: list["Action | _Body"] = field(default_factory=list)
    width: int = 0
    parts: list[Expr] = field(default_factory=list)

    @property
    def length(self) -> int:
        """Of all the iterations together."""
        return self.width * points.n_points(self.counters[-1:])


class Layout:
    """Every action of every iteration that its loop may make has a time, whether or not a thread takes it."""

    def __init__(self, actions: list[Action], counters: Callable[[Action], list[Atom]], rank: int) -> None:
        self._rank, self._root = rank, _Body(())
        for action in actions:
            body = self._root
            for counter in counters(action):
                last = body.items[-1] if body.items else None
                if not isinstance(last, _Body) or last.counters[-1] is not counter:
                    last = _Body((*body.counters, counter))
                    body.items.append(last)
                body = last
            body.items.append(action)
        self.exprs: list[Expr] = []
        self.varying = THREAD
        self._measure(self._root)
        self.length = self._root.length
        if self.length > _LONGEST_TRACE:
            inner = max(actions, key=lambda it: points.n_points(counters(it)))
            reason = "its loop may have too many iterations"
            raise NotModelledError(inner.instruction, reason, sum((it.expr for it in counters(inner)), inner.live))

    def _measure(self, body: _Body) -> None:
        for inner in (it for it in body.items if isinstance(it, _Body)):
            self._measure(inner)
        body.width = sum(it.length if isinstance(it, _Body) else 1 for it in body.items)
        exprs = [expr for it in body.items if isinstance(it, Action) for expr in (it.live, it.sure, *it.operands)]
        body.parts = points.telling_parts(exprs, THREAD) if body.counters else []
        self.exprs += exprs
        self.varying |= sum(it.uses for it in body.counters)

    def trace(self, fixed: Mapping[Atom, int], events: Events, n_threads: int) -> np.ndarray:
        """The number of the event at each time."""
        columns = {atom: np.array([value]) for atom, value in fixed.items()}
        return self._expand(self._root, columns, events, n_threads).ravel()

    def _expand(self, body: _Body, fixed: dict[Atom, np.ndarray], events: Events, n_threads: int) -> np.ndarray:
        """A row for each iteration, with those of the outer loops one after the other."""
        size, columns = points.n_points(body.counters), points.grid(body.counters)
        firsts, classes = points.classes(body.parts, fixed | columns, size)
        evaluate = Evaluator(fixed | {atom: column[firsts] for atom, column in columns.items()})
        trace, at = np.empty((size, body.width), np.int32), 0
        for item in body.items:
            if isinstance(item, _Body):
                trace[:, at : at + item.length] = self._expand(item, fixed, events, n_threads).reshape(size, -1)
                at += item.length
                continue
            if len(firsts) > _MOST_KINDS_OF_ITERATION:
                raise NotModelledError(item.instruction, "too many iterations of its loop differ from one another")
            values = [evaluate(it) for it in (item.live, item.sure, *item.operands)]
            rows = np.empty((max(map(len, values)), len(values), n_threads), np.int64)
            for place, value in enumerate(values):
                rows[:, place] = value
            numbers = np.array([events.number(item, self._rank, it) for it in rows], np.int32)
            trace[:, at] = numbers[classes] if len(numbers) > 1 else numbers[0]
            at += 1
        return trace

    def at(self, time: int) -> tuple[Action, dict[Atom, int]]:
        """The action of this time, and the iteration of each loop around it."""
        body, iterations = self._root, dict[Atom, int]()
        while True:
            for item in body.items:
                length = item.length if isinstance(item, _Body) else 1
                if time < length:
                    break
                time -= length
            if isinstance(item, Action):
                return item, iterations
            iterations[item.counters[-1]], time = divmod(time, item.width)
            body = item
