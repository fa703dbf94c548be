"""One run of a case: where its launches go, and what could not be followed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

from kernellib.audit.capture.frames import user_line
from kernellib.audit.findings import Gap, Write
from kernellib.audit.records import Launch, SourceLine


class CannotFollow(BaseException):
    """Ends the run. It is no `Exception`, so that a library's fallback path does not swallow it."""


@dataclass(eq=False)
class Draw:
    """One call that declared a range of integers, such as `randint`."""

    # As in a permutation, where two elements cannot be equal.
    without_repeats: bool = False
    # Where Python first acted on the sample. From then on, other values may not fit the rest of the run.
    read_at: SourceLine | None = None
    launched_after_read: bool = False
    reached_a_kernel: bool = False


@dataclass(frozen=True)
class Captured:
    launch: Launch
    # The same launch with one possible set of contents, where the ranges in `launch` are only bounds.
    sampled: Launch | None
    # Equal for two launches that run the same code, however their sizes are aligned.
    variant: str
    # The autotune configuration, if there is a choice.
    config: str | None
    # Where a tensor holds no value twice, which a range cannot say: the launch with that range as a bound only.
    cautious: Callable[[], "Captured"] | None = None


@dataclass
class Recording:
    """`on_launch` is called at each launch, and answers with what the kernel may write."""

    on_launch: Callable[[Captured], Sequence[Write]]
    all_configs: bool = False
    # For each kernel's name, the module of the first kernel that had it.
    modules: dict[str, str] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    draws_read: list[Draw] = field(default_factory=list)
    # True once Python has been handed a made-up value, which may make one of its checks fail.
    invented_a_value: bool = False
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
        self.gap(reason, where, covered="the launches before this line")
        raise CannotFollow(reason)


_current = Recording(lambda captured: ())


def current() -> Recording:
    return _current


@contextmanager
def recorded(recording: Recording) -> Iterator[None]:
    global _current
    _current = recording
    try:
        yield
    except CannotFollow:
        return
    for draw in recording.draws_read:
        if draw.launched_after_read and not draw.reached_a_kernel:
            reason = "Python reads a random integer here, so the launches that follow are only a sample."
            recording.gap(reason, draw.read_at, covered="one of its values; pass it as a size to search them")
