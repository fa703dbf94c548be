"""What a check found, and the sentences that say it."""

import linecache
from dataclasses import dataclass
from typing import Literal

from kernellib.audit import Report
from kernellib.audit.model.sizes import spell_all
from kernellib.stepping import Access
from kernellib.viz.checks import Part, show_check
from kernellib.viz.fragments import Fragment
from kernellib.workbench._problems import Problem, place_of

Verdict = Literal["passed", "failed", "not checked"]


@dataclass(frozen=True)
class Wrong:
    """The first wrong element of a tensor, in the order of its indices."""

    tensor: str
    index: tuple[int, ...]
    got: float
    expected: float
    n_wrong: int
    n_elements: int
    # The mean relative error, where each element is within the tolerance but they lean one way.
    drift: float | None = None
    # False if no kernel stored it. None if that is not known: on a GPU, or for a tensor that torch computed.
    stored: bool | None = None
    # The last store to it.
    kernel: str | None = None
    program: tuple[int, int, int] | None = None
    file: str | None = None
    line: int | None = None
    n_programs: int = 0

    @property
    def source(self) -> str | None:
        return linecache.getline(self.file, self.line).strip() if self.file and self.line else None

    def __str__(self) -> str:
        element = f"{self.tensor}[{', '.join(map(str, self.index))}]" if self.index else self.tensor
        got, expected = (f"{each:.7g}" if isinstance(each, float) else str(each) for each in (self.got, self.expected))
        found = f"{element} is {got}, and should be {expected}."
        if self.stored is False:
            found = f"Nothing stored {element}, which should be {expected}."
        verb = "is" if self.n_wrong == 1 else "are"
        text = f"{found} {self.n_wrong:,} of its {self.n_elements:,} elements {verb} wrong."
        if self.drift is not None:
            way = "large" if self.drift > 0 else "small"
            text += f" On average they are {abs(self.drift):.2%} too {way}, which rounding does not explain."
        if self.file and self.line:
            last = f", the last of {self.n_programs:,} that stored it," if self.n_programs > 1 else ""
            text += f" Program {self.program} of {self.kernel}{last} wrote it at {place_of(self.file, self.line)}."
            text += f"\n    {self.source}"
        return text


@dataclass(frozen=True)
class Values:
    verdict: Verdict
    # What was compared and how, or why nothing was.
    message: str
    # The first wrong element of each tensor that has one.
    wrong: tuple[Wrong, ...] = ()
    # Accesses in which a lane that is not masked wrapped or left its tensor. Those lanes were not executed.
    strays: tuple[Access, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def first_wrong(self) -> Wrong | None:
        return self.wrong[0] if self.wrong else None


@dataclass(frozen=True)
class Time:
    """Microseconds on the device for the launches of one call of the case."""

    us: float
    unedited_us: float | None
    device: str
    sizes: dict[str, object]
    # Whether the tensors were too small to push one another out of the L2 cache.
    from_cache: bool

    def __str__(self) -> str:
        beside = "" if self.unedited_us is None else f", and unedited {self.unedited_us:,.1f} µs,"
        text = f"{self.us:,.1f} µs{beside} on {self.device}{at(self.sizes)}."
        return text + " At this size the data may stay in the L2 cache." * self.from_cache


@dataclass(frozen=True, repr=False)
class Check:
    """`addresses` and `time` are None where they were not checked, and the `why_no` fields give the reason."""

    case: str
    values: Values
    addresses: Report | None
    time: Time | None
    error: Problem | None = None
    why_no_addresses: str = ""
    why_no_time: str = ""
    # The edited names, or None if no edits were given.
    changed: tuple[str, ...] | None = None

    @property
    def failed(self) -> bool:
        faulted = self.addresses is not None and self.addresses.verdict == "fault"
        return self.error is not None or self.values.verdict == "failed" or faulted

    @property
    def passed(self) -> bool:
        """The values are right, and the addresses are proved clean, unless the audit was turned off."""
        proved = self.addresses is None or self.addresses.verdict == "clean"
        return not self.failed and self.values.verdict == "passed" and proved

    def assert_passed(self) -> None:
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def __repr__(self) -> str:
        return self._shown().summary

    def _repr_html_(self) -> str:
        return self._shown().html

    def _shown(self) -> Fragment:
        details = [*map(str, self.values.wrong), *map(_describe_stray, self.values.strays[:1])]
        parts = [
            *([Part("Error", "", (str(self.error),))] if self.error else []),
            Part("Values", self.values.verdict, (*details, self.values.message, *self.values.notes)),
            self._addresses_part(),
            Part("Time", "measured" if self.time else "not checked", (str(self.time or self.why_no_time),)),
        ]
        subject = self.case
        if self.changed is not None:
            subject += f", with {', '.join(self.changed)} edited" if self.changed else ", with nothing changed"
        return show_check(subject, parts)

    def _addresses_part(self) -> Part:
        report = self.addresses
        if report is None:
            return Part("Addresses", "not checked", (self.why_no_addresses,))
        headline = str(report).split("\n\n")[0].split(maxsplit=1)[1]
        verdict = {"clean": "passed", "fault": "failed", "undecided": "undecided"}[report.verdict]
        warnings = [f"Warning: {each.message}" for each in report.findings if each.severity == "warning"]
        return Part("Addresses", verdict, (" ".join(headline.split()), *warnings), report._repr_html_(), str(report))


def _describe_stray(access: Access) -> str:
    outside, wrapped = (access.counts.get(state, 0) for state in ("out-of-range", "wrapped"))
    problems = [f"{outside:,} outside the tensor"] * bool(outside) + [f"{wrapped:,} with a wrapped offset"] * bool(
        wrapped
    )
    return (
        f"In program {access.program} of {access.kernel}, the {access.operation} on {access.tensor.name} at "
        f"{place_of(access.source.file, access.source.line)} has unmasked lanes that go astray: "
        f"{' and '.join(problems)}.\n    {access.text}"
    )


def at(sizes: dict[str, object]) -> str:
    return f" at {spell_all(sizes)}" if sizes else ""
