"""What a report says and in which order, apart from how it looks."""

import itertools
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from kernellib.audit.model.cells import place_in_cell
from kernellib.audit.model.findings import Finding, Gap, RacingAccess, Witness
from kernellib.audit.model.numerals import size_in_words
from kernellib.audit.model.ranges.proofs import RangeProof
from kernellib.audit.model.records import SourceLine
from kernellib.audit.model.results import Result, Search
from kernellib.audit.model.runs import Outcome, Run
from kernellib.audit.model.sizes import spell, spell_all

Row = tuple[str, str]
_MOST_LOADED = 4
_NOUNS = {"load": "load from", "store": "store to", "atomic": "atomic on", None: "access to"}


@dataclass(frozen=True)
class Section:
    # A severity, or "undecided".
    tone: str
    label: str
    kernel: str
    place: str
    message: str
    excerpt: dict[int, str] = field(default_factory=dict)
    line: int = 0
    rows: tuple[Row, ...] = ()


@dataclass(frozen=True)
class Outline:
    verdict: str
    headline: str
    sections: list[Section]
    rows: list[Row]
    search_name: str
    tried: dict[int, Outcome]
    # The sizes tried, by outcome.
    sizes: list[Row]
    # What the verdict covers: the checks, and each assumption.
    scope: list[Row]


def outline_of(report: Result, run: Run) -> Outline:
    sites: dict[tuple[str, ...], list[Finding]] = {}
    for finding in report.findings:
        if finding.severity != "note":
            sites.setdefault((finding.kind, finding.kernel, finding.file, str(finding.line)), []).append(finding)
    sections = [_finding_section(findings, run) for findings in sites.values()]
    sections += [_gap_section(gap, run) for gap in report.gaps]
    search = report.search
    name, tried, sizes = (search.name, search.tried, _sizes_by_outcome(search)) if search else ("", {}, [])
    return Outline(
        report.verdict, _headline(report), sections, _summary(report, run), name, tried, sizes, _scope(report)
    )


def _scope(report: Result) -> list[Row]:
    by_status: dict[str, list[str]] = {}
    for check, status in report.checks.items():
        by_status.setdefault(status, []).append(check)
    checks = "; ".join(f"{status}: {', '.join(names)}" for status, names in by_status.items())
    assumed = (f"{_place(it.file, it.line)}: {it.statement}" for it in report.assumptions)
    rows = [("checks", checks), *_configs(report._run), *(("assumes", text) for text in dict.fromkeys(assumed))]
    return rows + [("passed over", f"{_place(it.file, it.line)}: {it.description}") for it in report.passed_over]


def _configs(run: Run) -> list[Row]:
    configs = Counter(kernel for kernel, config in {(it.result.kernel, it.config) for it in run.launches} if config)
    listing = ", ".join(f"{_count(configs[it], 'configuration')} of {it}" for it in run.kernels if it in configs)
    return [("autotune", listing)] if listing else []


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def _place(file: str, line: int) -> str:
    if in_cell := place_in_cell(file, line):
        return in_cell
    path = Path(file)
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{line}" if file else ""


def _headline(report: Result) -> str:
    search, at = report.search, f" at {spell_all(report.sizes)}" if report.sizes else ""
    if report.verdict == "undecided":
        return f"{report.case} has no known fault, but is not proved{at}." + (f" {_tried(search)}" if search else "")
    if search is None:
        return f"{report.case} fails{at}." if report.faults else f"{report.case} is proved{at}."
    others = spell_all({name: size for name, size in report.sizes.items() if name != search.name})
    given = f" (with {others})" if others else ""
    if report.first_failing is None:
        where, n_clean = f"{search.name}={spell(search.sizes)}{given}", list(search.tried.values()).count("clean")
        n_idle = len(search.tried) - n_clean
        idle = [f"It launches nothing at {_count(n_idle, 'size')}."] if n_idle else []
        if search.proved:
            first, last, step = search.sizes[0], search.sizes[-1], search.sizes.step
            sizes = f"from {first:,} to {last:,} of {search.name}" + f", in steps of {step:,}" * (step > 1)
            return " ".join([f"{report.case} is proved for every size {sizes}{given}.", *idle])
        rest = idle + ["The others were not tried."] * (len(search.tried) < len(search.sizes))
        return f"{report.case} is proved at {n_clean:,} of {len(search.sizes):,} sizes in {where}. {' '.join(rest)}"
    size = report.first_failing[search.name]
    at = f"at {search.name}={size:,}"
    if size == search.sizes[0]:
        return f"{report.case} already fails {at}, the start of the range{given}."
    if not search.complete:
        return f"{report.case} fails {at}{given}. {_tried(search)} It was cut short, so a smaller size may fail too."
    sentences, below = [f"{report.case} first fails {at}{given}."], size - search.sizes.step
    if search.tried.get(below) == "clean":
        sentences.append(f"It is clean at {below:,}.")
    if unsettled := sum(tried < size and outcome in ("undecided", "raised") for tried, outcome in search.tried.items()):
        sentences.append(f"No verdict was reached at {_count(unsettled, 'smaller size')}.")
    if search.proved:
        return " ".join([*sentences, "Every smaller size is proved."])
    has_left_out = any(it not in search.tried for it in range(search.sizes[0], size, search.sizes.step))
    return " ".join([*sentences, _tried(search), *["A smaller one may fail too."] * has_left_out])


def _tried(search: Search) -> str:
    if len(search.tried) == len(search.sizes):
        return "Every size was tried."
    return f"The search tried {len(search.tried):,} of {len(search.sizes):,} sizes."


def _excerpt(run: Run, file: str, line: int) -> dict[int, str]:
    lines = run.excerpts.get(SourceLine(file, line), {})
    return dict(zip(lines, textwrap.dedent("\n".join(lines.values())).split("\n"), strict=False))


def _finding_section(findings: list[Finding], run: Run) -> Section:
    first, landing = findings[0], findings[0].landing
    rows = [("arithmetic", first.arithmetic), ("witness", _witness(first.witness, first) if first.witness else None)]
    if first.race is not None:
        rows = [(label, _racing(it, first)) for label, it in (("this", first.race.first), ("other", first.race.second))]
    if first.inlined_at:
        rows.append(("called from", ", from ".join(_near(call, first) for call in first.inlined_at)))
    if first.tensor is not None and first.race is None:
        size = f" ({size_in_words(landing.storage_bytes)} at this size)" if landing else ""
        rows.append(("access", f"{_access(first)}{size}"))
    rows.append(("lands", landing.description if landing else None))
    others = (_racing(it.race.second, it) if it.race else _access(it) for it in findings[1:])
    rows.append(("also", ("; " if first.race else ", ").join(dict.fromkeys(others))))
    rows += [("autotune", run.config_of(first)), ("fix", first.advice)]
    return Section(
        first.severity,
        first.kind,
        first.kernel,
        _place(first.file, first.line),
        first.message,
        _excerpt(run, first.file, first.line),
        first.line,
        tuple((label, text) for label, text in rows if text),
    )


def _near(source: SourceLine, finding: Finding) -> str:
    return f"line {source.line}" if source.file == finding.file else _place(source.file, source.line)


def _access(finding: Finding) -> str:
    place = f" on {_near(finding.access, finding)}" if finding.access else ""
    return f"{_NOUNS[finding.operation]} {finding.tensor}{place}"


def _racing(access: RacingAccess, finding: Finding) -> str:
    place, who = _near(access.source, finding), _witness(access.witness, finding)
    return f"{_NOUNS[access.operation]} {access.tensor} on {place}, by {who}"


def _ids(ids: tuple[int, int, int]) -> str:
    return f"{ids[0]:,}" if ids[1:] == (0, 0) else str(ids)


def _witness(witness: Witness, finding: Finding) -> str:
    parts = [f"program {_ids(witness.program)}", f"thread {_ids(witness.thread)}"]
    parts += [f"iteration {it.index:,} of the loop on {_near(it.loop, finding)}" for it in witness.iterations]
    loaded = list(dict.fromkeys(f"{it.tensor}[{it.element:,}] = {it.value:,}" for it in witness.loaded))
    parts += loaded[:_MOST_LOADED]
    return ", ".join(parts) + (f" and {len(loaded) - _MOST_LOADED} more loads" if len(loaded) > _MOST_LOADED else "")


def _gap_section(gap: Gap, run: Run) -> Section:
    rows: tuple[Row, ...] = (("covered", gap.covered),) if gap.covered else ()
    if gap.checks:
        rows += (
            (
                "check",
                f"{', '.join(gap.checks)}; skip {'them' if gap.checks[1:] else 'it'} by name for a verdict on the rest",
            ),
        )
    place, excerpt = _place(gap.file, gap.line), _excerpt(run, gap.file, gap.line)
    return Section("undecided", "not proved", gap.kernel, place, gap.reason, excerpt, gap.line, rows)


def _summary(report: Result, run: Run) -> list[Row]:
    rows = []
    if report.verdict != "fault" and (headroom := report.headroom):
        offset = f"the largest 32-bit offset is {headroom.largest:,}, {headroom.share:.1%} of its limit"
        rows.append(("headroom", f"{offset} ({headroom.tensor}, {_place(headroom.source.file, headroom.source.line)})"))
    elif report.verdict == "clean":
        rows.append(("headroom", "no 32-bit offset was seen"))
    masked = dict.fromkeys(str(it.tensor) for it in report.findings if it.severity == "note")
    if masked:
        rows.append(("masked", f"lanes point out of range but are masked off, which is harmless: {', '.join(masked)}"))
    if run.launches:
        kernels = Counter(audited.result.kernel for audited in run.launches)
        listing = ", ".join(name if times == 1 else f"{name} ({times:,} times)" for name, times in kernels.items())
        rows.append(("audited", f"{listing}, for {report.arch}, in {report.seconds:.1f} s"))
    if search := report.search:
        is_sampled = len(search.tried) < len(search.sizes) and not (search.proof.checks or search.proved)
        untried = "; nothing is claimed of the others" * is_sampled
        sizes = f"{_count(len(search.sizes), 'size')} in {search.name}={spell(search.sizes)}"
        rows.append(("tried", f"{len(search.tried):,} of the {sizes}{untried}"))
        rows += _range_rows(search.proof, "every smaller size" if report.first_failing else "every size")
    return [("note", note) for note in report.notes] + rows


def _range_rows(proof: RangeProof, sizes: str) -> list[Row]:
    rows = []
    if proof.checks:
        checks = "every check holds" if proof.is_whole else f"{', '.join(proof.checks)} hold"
        rows.append(("range", f"{checks} for {sizes}, by a proof in {_count(proof.n_parts, 'part')}"))
    if proof.gap is not None and not proof.is_whole:
        place, scope = _place(proof.gap.file, proof.gap.line), "the other checks" if proof.checks else "the whole range"
        rows.append(("sampled", f"the proof of {scope} ended{f' at {place}' * bool(place)}: {proof.gap.reason}"))
    return rows


def _sizes_by_outcome(search: Search) -> list[Row]:
    sizes: dict[Outcome, list[int]] = {}
    for size, outcome in search.tried.items():
        sizes.setdefault(outcome, []).append(size)
    return [(outcome, " ".join(_runs_of(group, search.sizes.step))) for outcome, group in sizes.items()]


def _runs_of(sizes: list[int], step: int) -> list[str]:
    groups = itertools.groupby(enumerate(sizes), lambda pair: pair[1] - pair[0] * step)
    runs = [[size for _, size in group] for _, group in groups]
    return [str(run[0]) if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]
