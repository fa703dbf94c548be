"""A result as the data of its JSON."""

from dataclasses import asdict
from typing import Any

from kernellib.audit.model.records import SourceLine
from kernellib.audit.model.results import Result

SCHEMA_VERSION = 1


def as_data(report: Result) -> dict[str, Any]:
    search, run = report.search, report._run
    sources = {place: lines.get(place.line, "").strip() for place, lines in run.excerpts.items()}
    return {
        "schema_version": SCHEMA_VERSION,
        "verdict": report.verdict,
        "checks": report.checks,
        "assumptions": [asdict(it) for it in report.assumptions],
        "passed_over": [asdict(it) for it in report.passed_over],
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
            "proved": search.proved,
            "proved_checks": search.proof.checks,
            "parts": search.proof.n_parts,
            "gap": search.proof.gap and asdict(search.proof.gap),
            "tried": [{"size": size, "outcome": outcome} for size, outcome in search.tried.items()],
        },
        "notes": report.notes,
        "seconds": round(report.seconds, 2),
    }
