"""From the runs of one case to its part of the JSON: a verdict for each kernel, and one for the whole."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from kernellib.audit.api import (
    Finding,
    Gap,
    Run,
    Runs,
    SourceLine,
    combined,
    remark_on_text,
    spell_all,
    verdict_of,
)
from kernellib.survey.plan import Entry

CaseResult = dict[str, Any]
# The worst comes first.
VERDICTS = ("fault", "error", "undecided", "clean")
# The verdict of a case that had not ended when its survey was interrupted.
NOT_RUN = "not run"


def not_run(entry: Entry) -> CaseResult:
    return _heading(entry) | {"verdict": NOT_RUN}


def refused(entry: Entry, error: str) -> CaseResult:
    return _heading(entry) | {"verdict": "error", "error": error}


def summarise(entry: Entry, found: Runs) -> CaseResult:
    runs, name = found.runs, found.search.name if found.search else None
    kernels = [_kernel(kernel, runs, name) for kernel in found.kernels]
    raised = next((run for run in runs if run.ending.error is not None), None)
    n_raised = sum(run.ending.error is not None for run in runs)
    advice = remark_on_text(entry.sizes) + entry.options.advice.on_raising(n_raised, len(runs))
    faulty, unproved = ([it for it in kernels if it["verdict"] == verdict] for verdict in ("fault", "undecided"))
    verdict = "error" if raised and not faulty else verdict_of(faulty, unproved, complete=bool(kernels))
    assumptions = dict.fromkeys(it for run in runs for it in run.assumptions)
    first_fault = next((run for run in runs if run.outcome == "fault"), None)
    return _heading(entry) | {
        "verdict": verdict,
        "accepted": verdict != "clean" and _is_accepted(entry.accept, runs, name),
        "first_failing": _searched_size(first_fault, name),
        "search": _search(found),
        "error": raised and f"It raised{_at(raised, name)}:\n{raised.ending.error}{advice}",
        "gaps": [_gap(gap, run, name) for gap, run in _first_gaps(runs)],
        "notes": list(dict.fromkeys(note for run in runs for note in run.ending.notes)),
        "assumptions": [asdict(it) | {"file": _short(it.file)} for it in assumptions],
        "kernels": kernels,
    }


def _heading(entry: Entry) -> CaseResult:
    return {
        "name": entry.name,
        "call": entry.call,
        "package": entry.package,
        "note": entry.note,
        "sizes": {name: size for name, size in entry.sizes.items() if not isinstance(size, range)},
        "arch": entry.options.arch,
        "skipped": list(entry.options.skip),
        "memory_gb": entry.memory_gb,
        "accept": entry.accept,
        "verdict": None,
        "accepted": False,
        "resumed": False,
        **dict.fromkeys(("first_failing", "search", "error")),
        **{key: [] for key in ("gaps", "notes", "assumptions", "kernels")},
    }


def _is_accepted(accept: int | None, runs: Sequence[Run], name: str | None) -> bool:
    """Whether the search got to its end, and all that went wrong lies above the accepted size."""
    if accept is None or name is None or any(run.ending.final for run in runs):
        return False
    outcomes = {run.outcome for run in runs if run.sizes[name] <= accept}
    return outcomes - {"no launch"} == {"clean"}


def _search(found: Runs) -> dict[str, Any] | None:
    if (search := found.search) is None:
        return None
    return {
        "name": search.name,
        "first": search.sizes[0],
        "last": max(search.tried),
        "step": search.sizes.step,
        "gigabytes": _gigabytes(found.runs[-1]),
        "complete": search.complete,
        "proved": search.proved,
        "proved_checks": list(search.proof.checks),
        "parts": search.proof.n_parts,
        "gap": (gap := search.proof.gap) and {"file": _short(gap.file), "line": gap.line, "reason": gap.reason},
        "tried": list(search.tried),
        "hurried": found.time_limited,
    }


def _kernel(kernel: str, runs: Sequence[Run], name: str | None) -> dict[str, Any]:
    """A run that was not followed to its end may have launched any kernel again, so it leaves none clean."""
    launched = [run for run in runs if kernel in run.kernels]
    faulty_runs = [run for run in launched if kernel in run.faulty_kernels]
    failing = next(iter(faulty_runs), None)
    gaps = [(gap, run) for run in launched for gap in run.gaps if gap.kernel == kernel]
    followed = not any(run.ending.gaps or run.ending.error is not None for run in runs)
    statuses = [it.result.checks for run in launched for it in run.launches if it.result.kernel == kernel]
    shown = failing or launched[-1]
    result = {
        "kernel": kernel,
        "verdict": verdict_of(faulty_runs, gaps, complete=followed),
        "checks": combined(statuses, complete=followed),
        "first_failing": _searched_size(failing, name),
        "largest": _searched_size(launched[-1], name),
        "gigabytes": _gigabytes(shown),
        "gaps": [_gap(gap, run, name) for gap, run in gaps[:1]],
        "faults": [],
    }
    if failing is None:
        return result
    faults = [it for it in failing.findings if it.kernel == kernel and it.severity == "fault"]
    # One entry for each line, whichever tensors it spoils.
    lines = dict.fromkeys((it.kind, it.file, it.line) for it in faults)
    firsts = [next(it for it in faults if (it.kind, it.file, it.line) == line) for line in lines]
    return result | {"faults": [_fault(it, failing) for it in firsts], "confirmation": {"status": "unconfirmed"}}


def _fault(finding: Finding, run: Run) -> dict[str, Any]:
    excerpt = run.excerpts.get(SourceLine(finding.file, finding.line), {})
    return {
        "kind": finding.kind,
        "file": _short(finding.file),
        "line": finding.line,
        "source": excerpt.get(finding.line, "").strip(),
        "message": finding.message,
        "advice": finding.advice,
        "arithmetic": finding.arithmetic,
        "operation": finding.operation,
        "tensor": finding.tensor,
        "config": run.config_of(finding),
        "landing": finding.landing and asdict(finding.landing),
    }


def _first_gaps(runs: Sequence[Run]) -> list[tuple[Gap, Run]]:
    """The gaps that belong to no kernel, each with the smallest size that has it."""
    gaps = {gap: run for run in reversed(runs) for gap in run.ending.gaps}
    if all(run.outcome == "no launch" for run in runs):
        gaps[Gap("", "", 0, "No kernel launch was seen.")] = runs[-1]
    return list(gaps.items())


def _gap(gap: Gap, run: Run, name: str | None) -> dict[str, Any]:
    return {"file": _short(gap.file), "line": gap.line, "reason": gap.reason, "at": _searched_size(run, name)}


def _searched_size(run: Run | None, name: str | None) -> dict[str, int] | None:
    return {name: run.sizes[name]} if run and name else None


def _at(run: Run, name: str | None) -> str:
    return f" at {spell_all({name: run.sizes[name]})}" if name else ""


def _gigabytes(run: Run) -> float:
    """The launches count too: a run that was cut short has no peak, and the peak leaves out tensors made at import."""
    return float(f"{max([run.ending.peak_bytes, *(it.tensor_bytes for it in run.launches)]) / 1e9:.4g}")


def _short(file: str) -> str:
    """The path from `sys.path` or the working directory, so that a stored result names no machine's folders."""
    path, roots = Path(file), [Path(folder).absolute() for folder in (*sys.path, ".")]
    inside = [str(path.relative_to(root)) for root in roots if path.is_relative_to(root) and root != root.parent]
    return min(inside, key=len, default=file)
