"""A survey's result as one table, with the reasons and the counts under it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from kernellib.audit.api import FOR_A_SURVEY, spell_all
from kernellib.survey.results import NOT_RUN, VERDICTS, CaseResult

# A log has no width of its own, and its rows should not be folded.
WIDTH_IN_A_FILE = 240
_COVERAGES = ("proved whole, in parts", "tried at every size", "proved whole for its addresses", "sampled")
_COLOURS = {"clean": "green", "accepted": "cyan", "fault": "bold red", "undecided": "yellow", "error": "magenta"}


def status(case: CaseResult) -> str:
    return "accepted" if case["accepted"] else case["verdict"]


def distinct_kernels(cases: Sequence[CaseResult]) -> list[tuple[CaseResult, dict[str, Any]]]:
    """Each kernel of each package once, with the case in which it does worst."""
    worst: dict[tuple[str | None, str], tuple[CaseResult, dict[str, Any]]] = {}
    for case in cases:
        for kernel in case["kernels"]:
            key = case["package"], kernel["kernel"]
            if key not in worst or _worst_first(kernel) < _worst_first(worst[key][1]):
                worst[key] = case, kernel
    return list(worst.values())


def _worst_first(kernel: dict[str, Any]) -> tuple[int, float]:
    return VERDICTS.index(kernel["verdict"]), kernel["gigabytes"] * (1 if kernel["verdict"] == "fault" else -1)


def package_rows(cases: Sequence[CaseResult], versions: dict[str, str]) -> list[dict[str, object]]:
    """How many distinct kernels of each package have each verdict."""
    tally = Counter((case["package"], kernel["verdict"]) for case, kernel in distinct_kernels(cases))
    return [
        {"package": f"{package} {versions[package]}", "cases": n_cases}
        | {verdict: tally[package, verdict] for verdict in ("clean", "fault", "undecided")}
        for package, n_cases in Counter(case["package"] for case in cases).items()
    ]


def range_rows(cases: Sequence[CaseResult]) -> list[dict[str, object]]:
    """How many searches cover their range, or all of it below the first fault, in each way."""
    tally = Counter(_coverage(case["search"]) for case in cases if case["search"])
    return [{"the range is": way, "searches": tally[way]} for way in _COVERAGES]


def _coverage(search: dict[str, Any]) -> str:
    in_parts, at_each_size, for_addresses, sampled = _COVERAGES
    if search.get("proved"):
        return in_parts if search.get("parts") else at_each_size
    return for_addresses if search.get("proved_checks") else sampled


def render(result: dict[str, Any], every_kernel: bool = False) -> Iterator[RenderableType]:
    cases = [case for case in result["cases"] if case["verdict"] != NOT_RUN]
    table = Table("case", "verdict", "first failing", "GB", "line", "kernel", box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[3].justify = "right"
    for column in table.columns:
        column.overflow = "fold"
    for case in cases:
        for number, (verdict, *cells) in enumerate(_rows(case, every_kernel)):
            table.add_row(Text("" if number else case["name"]), Text(verdict, _COLOURS[verdict]), *map(Text, cells))
    if cases:
        yield table
    for case in cases:
        yield from (Text.assemble((f"{case['name']}: ", "bold"), remark) for remark in dict.fromkeys(_remarks(case)))
    for note in dict.fromkeys(note for case in cases for note in case["notes"]):
        names = [case["name"] for case in cases if note in case["notes"]]
        yield Text.assemble((f"{first_and_count(names)}: ", "bold"), note)
    if resumed := [case["name"] for case in cases if case.get("resumed")]:
        yield Text.assemble((f"{first_and_count(resumed)}: ", "bold"), "resumed from a survey that did not end.")
    if left := [case["name"] for case in result["cases"] if case["verdict"] == NOT_RUN]:
        yield Text.assemble((f"{first_and_count(left)}: ", "bold"), "not run. Run the survey again to resume it.")
    kernels = (kernel["verdict"] for _, kernel in distinct_kernels(cases))
    yield Text(f"{counts('case', map(status, result['cases']))} {counts('kernel', kernels)} {result['seconds']:.0f} s.")


def first_and_count(names: Sequence[str]) -> str:
    return f"{names[0]} and {len(names) - 1} more" if len(names) > 1 else names[0]


def counts(noun: str, verdicts: Iterator[str]) -> str:
    tally = Counter(verdicts)
    parts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in (*_COLOURS, NOT_RUN) if tally[verdict])
    return f"{tally.total()} {noun}{'' if tally.total() == 1 else 's'}{': ' if parts else ''}{parts}."


def _rows(case: CaseResult, every_kernel: bool) -> list[tuple[str, ...]]:
    kernels = sorted(case["kernels"], key=_worst_first)
    shown = [it for it in kernels if every_kernel or it["faults"] or it["gaps"]]
    rows = [_kernel_row(case, kernel) for kernel in shown]
    if shown and shown[0]["verdict"] == case["verdict"]:
        return rows
    if case["verdict"] == "clean":
        names = kernels[0]["kernel"] if len(kernels) == 1 else f"all {len(kernels)}"
        return [(*_kernel_row(case, kernels[0])[:-1], names)]
    return [(status(case), "", "", place(case["gaps"][0]) if case["gaps"] else "", ""), *rows]


def _kernel_row(case: CaseResult, kernel: dict[str, Any]) -> tuple[str, ...]:
    verdict = "accepted" if case["accepted"] and kernel["verdict"] != "clean" else kernel["verdict"]
    size = spell_all(kernel["first_failing"] or {})
    if kernel["verdict"] == "clean" and kernel["largest"]:
        size = f"none to {spell_all(kernel['largest'])}"
    places = kernel["faults"] or kernel["gaps"]
    gigabytes = "" if kernel["verdict"] == "undecided" else f"{kernel['gigabytes']:,.1f}"
    return verdict, size, gigabytes, place(places[0]) if places else "", kernel["kernel"]


def place(where: dict[str, Any]) -> str:
    return f"{'/'.join(Path(where['file']).parts[-2:])}:{where['line']}" if where["file"] else ""


def _remarks(case: CaseResult) -> Iterator[str]:
    if case["accepted"]:
        yield f"accepted, as it is clean up to {case['search']['name']}={case['accept']:,}."
    for assumption in case.get("assumptions", ()):
        yield f"assumed at {place(assumption)}: {assumption['statement']}"
    if skipped := case.get("skipped"):
        yield f"these checks were skipped: {', '.join(skipped)}."
    if case["error"]:
        yield case["error"]
    for gap in case["gaps"]:
        yield gap["reason"]
    for kernel in case["kernels"]:
        for gap in kernel["gaps"]:
            yield f"{kernel['kernel']}{' at ' if gap['at'] else ''}{spell_all(gap['at'] or {})}: {gap['reason']}"
    if case["accept"] is not None and any(size <= case["accept"] for size in (case["first_failing"] or {}).values()):
        yield f"it fails at {spell_all(case['first_failing'])}, and must be clean up to {case['accept']:,}."
    if case["search"] and case["search"]["hurried"]:
        yield FOR_A_SURVEY.on_hurrying()
