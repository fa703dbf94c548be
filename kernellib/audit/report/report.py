"""The report that an audit returns."""

import json
from typing import Any

from kernellib.audit.model.errors import UsageError
from kernellib.audit.model.findings import Finding, Gap, LaneTrace
from kernellib.audit.model.operators import PassedOver
from kernellib.audit.model.results import Result, Search
from kernellib.audit.model.runs import Run
from kernellib.audit.model.verdict import combined
from kernellib.audit.report import html, outline, text, tracing
from kernellib.audit.report.schema import as_data

_SEVERITY_ORDER = ("fault", "warning", "note")


class Report(Result):
    """A result that shows itself in a terminal, in a notebook, as a page and as JSON."""

    def assert_clean(self) -> None:
        """Raise `AssertionError` with the report unless the verdict is `clean`. `undecided` does not pass."""
        __tracebackhide__ = True
        if self.verdict != "clean":
            raise AssertionError(str(self))

    def trace(self, finding: Finding | None = None) -> LaneTrace:
        """The lanes at a fault's counterexample; by default, at the first fault's."""
        wanted = [finding] if finding else [fault for fault in self.faults if fault.witness is not None]
        for audited in self._run.launches:
            if wanted and audited.launch is not None and wanted[0] in audited.result.findings:
                return tracing.trace_witness(audited.launch, wanted[0])
        raise UsageError("This report has no such fault to trace. audit.trace takes any launch from audit.launches.")

    def to_json(self) -> str:
        return json.dumps(as_data(self), indent=2, default=repr)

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
        reason = "No kernel launch was seen. The auditor sees Triton, CuTe DSL and audit.cuda_kernel launches."
        gaps.append(Gap("", "", 0, reason))
    notes = list(dict.fromkeys(note for run in (shown, *runs) for note in run.ending.notes))
    if raised := next((run for run in (shown, *runs) if run.ending.error is not None), None):
        where = (
            "after this fault"
            if raised is shown or search is None
            else f"at {search.name}={raised.sizes[search.name]:,}"
        )
        notes.append(f"The case raised {where}: {str(raised.ending.error).splitlines()[-1]}")
    headrooms = [audited.result.headroom for audited in shown.launches if audited.result.headroom is not None]
    # A search stops at the first fault of each other size, and so says nothing there of the remaining checks.
    passed = [run for run in runs if run.launches and run.outcome != "fault"]
    return Report(
        verdict=shown.verdict,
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
        passed_over=_passed_over([shown, *runs]),
        checks=combined([run.checks for run in (shown, *passed)], complete=True),
        assumptions=tuple(dict.fromkeys(it for run in (shown, *runs) for it in run.assumptions)),
    )


def _passed_over(runs: list[Run]) -> tuple[PassedOver, ...]:
    """A declared range may depend on the size, so each call is listed as the first of these runs made it."""
    by_call: dict[tuple[str, str, int], PassedOver] = {}
    for call in (it for run in runs for it in run.ending.passed_over):
        by_call.setdefault((call.operator, call.file, call.line), call)
    return tuple(by_call.values())
