"""One run of a case: where its launches go, and what could not be followed."""

import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any, NoReturn

from kernellib.audit.capture import bytecode, patches
from kernellib.audit.capture.bytecode import Check
from kernellib.audit.capture.frames import user_frame, user_line
from kernellib.audit.model.findings import Gap, Write
from kernellib.audit.model.operators import PassedOver
from kernellib.audit.model.records import Launch, SourceLine

FOREIGN = "A tensor is handed to another GPU library, whose launches the auditor cannot see."
# The case is run once for each combination of answers to its truth tests on unknown values, up to this many times.
MOST_RUNS = 32
TOO_MANY_BRANCHES = f"Python branches on values that only a real run could give, in more than {MOST_RUNS} ways."


class CannotFollow(BaseException):
    """Ends the run. It is no `Exception`, so that a library's fallback path does not swallow it."""


@dataclass(eq=False)
class RandomInput:
    """One call that declared a range of integers, such as `randint`."""

    # As in a permutation, where two elements cannot be equal.
    without_repeats: bool = False
    # The integers were chosen by comparing unknown floats, so their sample must not reach Python.
    from_unknown_scores: bool = False
    # Where Python first read the sample. From then on, other values may not fit the rest of the run.
    read_at: SourceLine | None = None
    reached_a_kernel: bool = False


@dataclass(frozen=True)
class Winners:
    """The configurations that may still be an autotuner's choice for one value of its key."""

    tuning_key: Hashable
    configs: tuple[str, ...]


@dataclass(frozen=True)
class Branch:
    """A truth test on an unknown value, and the answer that it was given."""

    answer: bool
    where: SourceLine
    # The code and the instruction of each frame, from the innermost outwards.
    stack: tuple[tuple[CodeType, int], ...]
    check: Check | None
    # The answer for the sample of the random inputs, if the value depends on nothing else.
    for_the_sample: bool | None
    # Set if the test is the auditor's own, to halve the configurations that may have won.
    winners: Winners | None = None

    @property
    def fails_a_check(self) -> bool:
        return self.check is not None and self.answer == self.check.failing_answer


@dataclass
class Handover:
    """A tensor that was given to TVM-FFI, which may be calling CuTe DSL or anything else."""

    where: SourceLine
    # Returns None once the taker has released the tensor.
    holder: Callable[[], Any]
    reached_cute_dsl: bool = False


@dataclass(frozen=True)
class Captured:
    launch: Launch
    # The same launch with one possible set of contents, where the ranges in `launch` are only bounds.
    sampled: Launch | None
    # Equal for two launches that run the same code, however their sizes are aligned.
    variant: str
    # The autotune configuration, if there is a choice.
    config: str | None
    # A permutation has no duplicates. If a counterexample needs one, this retries with the range as a bound only.
    cautious: Callable[[], "Captured"] | None = None
    # The same launch with the derivations of its tensors, or None if they tell no more than the ranges.
    derived: Callable[[], Launch | None] = lambda: None


@dataclass
class Recording:
    """`on_launch` is called at each launch, and answers with what the kernel may write."""

    on_launch: Callable[[Captured], Sequence[Write]]
    all_configs: bool = False
    # For each kernel's name, the module of the first kernel that had it.
    modules: dict[str, str] = field(default_factory=dict)
    # Set where a search leaves most autotune configurations for later. It names those to audit beside the first.
    also_configs: frozenset[str] | None = None
    # What is left after pruning, for each autotuner and value of its key.
    autotune_candidates: dict[tuple[Any, ...], list[Any]] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    passed_over: list[PassedOver] = field(default_factory=list)
    inputs_read: list[RandomInput] = field(default_factory=list)
    handovers: list[Handover] = field(default_factory=list)
    # The first answers that this call of the case must give, or None in code that cannot be called again.
    planned: Sequence[Branch] | None = None
    branches: list[Branch] = field(default_factory=list)
    has_unknown_values: bool = False
    was_stopped: bool = False
    # What this run's tensors would take on a card: now, and at most.
    live_bytes: int = 0
    peak_bytes: int = 0

    def allocate(self, nbytes: int) -> None:
        """A negative number frees."""
        self.live_bytes += nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def name_kernel(self, name: str, module: str) -> str:
        """A name such as `_fwd_kernel` repeats within a library, and one kernel must not hide another."""
        return name if self.modules.setdefault(name, module) == module else f"{name} ({module})"

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def gap(self, reason: str, where: SourceLine | None = None, covered: str = "") -> None:
        where = where or user_line()
        gap = Gap("", where.file, where.line, reason, covered)
        if gap not in self.gaps:
            self.gaps.append(gap)

    def stop(self, reason: str, where: SourceLine | None = None) -> NoReturn:
        if self._is_wording_a_failed_assertion():
            raise AssertionError
        self.gap(reason, where, covered="the launches before this line")
        self.was_stopped = True
        raise CannotFollow(reason)

    def choose(self, check: Check | None = None, for_the_sample: bool | None = None) -> bool:
        """Answer a truth test on an unknown value. The runner calls the case again for the other answer."""
        return self._branch(check or bytecode.check_at(user_frame()), for_the_sample)

    def choose_winner(self, tuning_key: Hashable, configs: tuple[str, ...]) -> str:
        """An autotuner keeps its choice for a key, so one call of the case always gets the same one."""
        if (winner := self.winner_so_far(tuning_key)) is not None:
            return winner
        while (half := len(configs) // 2) > 0:
            configs = configs[:half] if self._branch(None, None) else configs[half:]
            self.branches[-1] = replace(self.branches[-1], winners=Winners(tuning_key, configs))
        return configs[0]

    def winner_so_far(self, tuning_key: Hashable) -> str | None:
        """None unless this call of the case has already learnt it."""
        chosen = (it.winners for it in reversed(self.branches) if it.winners is not None)
        return next((it.configs[0] for it in chosen if it.tuning_key == tuning_key), None)

    def _branch(self, check: Check | None, for_the_sample: bool | None) -> bool:
        place = len(self.branches)
        if self.planned is None:
            self.gap("Python tests a value that only a real run could give, in code that cannot be run both ways.")
            self.was_stopped = True
        elif sum(branch.check is None for branch in self.branches) >= MOST_RUNS:
            self.stop(TOO_MANY_BRANCHES)
        if self.planned and place < len(self.planned):
            answer = self.planned[place].answer
        elif for_the_sample is not None:
            answer = for_the_sample
        else:
            answer = check is None or not check.failing_answer
        stack = tuple((frame.f_code, frame.f_lasti) for frame in _frames(user_frame()))
        self.branches.append(Branch(answer, user_line(), stack, check, for_the_sample))
        return answer

    def _is_wording_a_failed_assertion(self) -> bool:
        """The message of `assert ok, f"{float(error)}"` changes nothing, so it need not be followed."""
        last = self.branches[-1] if self.branches else None
        if last is None or last.check is None or not last.fails_a_check:
            return False
        code = last.stack[0][0]
        return any(frame.f_code is code and frame.f_lasti in last.check.message for frame in _frames(user_frame()))


def _frames(innermost: FrameType) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(innermost))


_current = Recording(lambda captured: ())


def current() -> Recording:
    return _current


@contextmanager
def recorded(recording: Recording) -> Iterator[None]:
    global _current
    _current = recording
    patches.check()
    try:
        yield
    except CannotFollow:
        return
    finally:
        patches.check()
    for source in recording.inputs_read:
        if not source.reached_a_kernel:
            reason = "Python reads a random integer here, so the launches that follow are only a sample."
            recording.gap(reason, source.read_at, covered="one of its values; pass it as a size to search them")
    for handover in recording.handovers:
        if not handover.reached_cute_dsl:
            recording.gap(FOREIGN, handover.where)
