"""The result of an audit."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from kernellib.audit import tracing
from kernellib.audit.errors import UsageError
from kernellib.audit.findings import Finding, Gap, Headroom, LaneTrace, Verdict
from kernellib.audit.records import SourceLine
from kernellib.audit.rendering import html, outline, text
from kernellib.audit.runs import Outcome, Run

SCHEMA_VERSION = 1
_SEVERITY_ORDER = ("fault", "warning", "note")


@dataclass(frozen=True)
class Search:
    """`tried` has the outcome at each size that was run, in order. Nothing is claimed of the others."""

    name: str
    sizes: range
    tried: dict[int, Outcome]
    # False if the time limit or a crash cut it short.
    complete: bool


@dataclass(frozen=True, repr=False)
class Report:
    """The findings, gaps and headroom are those at `sizes`: the first size that failed, or else the telling one."""

    verdict: Verdict
    first_failing: dict[str, int] | None
    findings: tuple[Finding, ...]
    gaps: tuple[Gap, ...]
    headroom: Headroom | None
    notes: tuple[str, ...]
    case: str
    sizes: dict[str, Any]
    arch: str
    search: Search | None
    seconds: float
    _run: Run = field(compare=False)

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "fault")

    def assert_clean(self) -> None:
        """Raise `AssertionError` with the report unless the verdict is `clean`. `undecided` does not pass."""
        __tracebackhide__ = True
        if self.verdict != "clean":
            raise AssertionError(str(self))

    def trace(self, finding: Finding | None = None) -> LaneTrace:
        """The lanes at the witness of a fault; by default, of the first."""
        wanted = [finding] if finding else [fault for fault in self.faults if fault.witness is not None]
        for audited in self._run.launches:
            if wanted and audited.launch is not None and wanted[0] in audited.result.findings:
                return tracing.trace_witness(audited.launch, wanted[0])
        raise UsageError("This report has no such fault to trace. audit.trace takes any launch from audit.launches.")

    def to_json(self) -> str:
        return json.dumps(_as_data(self), indent=2, default=repr)

    def to_html(self) -> str:
        """A whole page, which needs no network."""
        return html.page(outline.outline_of(self, self._run))

    def _repr_html_(self) -> str:
        return html.fragment(outline.outline_of(self, self._run))

    def __rich__(self) -> Any:
        return text.styled(outline.outline_of(self, self._run))

    def __repr__(self) -> str:
        return str(self.__rich__().plain)


def make_report(case: str, arch: str, shown: Run, runs: list[Run], search: Search | None, seconds: float) -> Report:
    findings = {
        (it.kind, it.kernel, it.file, it.line, it.access, it.operation, it.tensor): it
        for it in reversed(shown.findings)
    }
    ordered = sorted(
        (it for it in dict.fromkeys(shown.findings) if it in findings.values()),
        key=lambda it: _SEVERITY_ORDER.index(it.severity),
    )
    gaps = list(dict.fromkeys(shown.gaps))
    if shown.outcome == "no launch":
        gaps.append(
            Gap(
                "",
                "",
                0,
                "No kernel launch was seen. The auditor sees Triton, CuTe DSL and audit.cuda_kernel launches.",
            )
        )
    notes = list(dict.fromkeys(note for run in (shown, *runs) for note in run.ending.notes))
    if raised := next((run for run in (shown, *runs) if run.ending.error is not None), None):
        where = (
            "after this fault"
            if raised is shown or search is None
            else f"at {search.name}={raised.sizes[search.name]:,}"
        )
        notes.append(f"The case raised {where}: {str(raised.ending.error).splitlines()[-1]}")
    headrooms = [audited.result.headroom for audited in shown.launches if audited.result.headroom is not None]
    return Report(
        verdict="fault" if shown.outcome == "fault" else "undecided" if gaps else "clean",
        first_failing={search.name: shown.sizes[search.name]} if search and shown.outcome == "fault" else None,
        findings=tuple(ordered),
        gaps=tuple(gaps),
        headroom=max(headrooms, key=lambda headroom: headroom.share, default=None),
        notes=tuple(notes),
        case=case,
        sizes=shown.sizes,
        arch=arch,
        search=search,
        seconds=seconds,
        _run=shown,
    )


def _as_data(report: Report) -> dict[str, Any]:
    search, run = report.search, report._run
    sources = {place: lines.get(place.line, "").strip() for place, lines in run.excerpts.items()}
    return {
        "schema_version": SCHEMA_VERSION,
        "verdict": report.verdict,
        "first_failing": report.first_failing,
        "case": report.case,
        "sizes": report.sizes,
        "arch": report.arch,
        "findings": [
            {
                "severity": it.severity,
                **asdict(it),
                "source": sources.get(SourceLine(it.file, it.line)),
                "config": run.config_of(it),
            }
            for it in report.findings
        ],
        "gaps": [asdict(gap) for gap in report.gaps],
        "headroom": report.headroom and asdict(report.headroom) | {"share": report.headroom.share},
        "launches": [
            {
                "kernel": it.result.kernel,
                "grid": it.grid,
                "tensor_bytes": it.tensor_bytes,
                "config": it.config,
                "verdict": it.result.verdict,
                "seconds": round(it.seconds, 4),
            }
            for it in run.launches
        ],
        "search": search
        and {
            "name": search.name,
            "first": search.sizes[0],
            "last": search.sizes[-1],
            "step": search.sizes.step,
            "complete": search.complete,
            "tried": [{"size": size, "outcome": outcome} for size, outcome in search.tried.items()],
        },
        "notes": report.notes,
        "seconds": round(report.seconds, 2),
    }
