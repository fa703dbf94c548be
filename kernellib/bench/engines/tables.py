"""Prints the benchmark's results."""

from typing import Any

from rich.console import Console
from rich.table import Table

from kernellib.bench.engines.reading import our_launches, problems


def timings(result: dict[str, Any]) -> list[list[str]]:
    """The first row has the headings."""
    rows = [["model", "mode", "batch", "context", "vLLM", "with the plugin", "speed-up", "in single rounds"]]
    for each in result["timings"].values():
        before, after = (each["tokens_per_second"][side] for side in ("vllm", "plugin"))
        ratios = [ours / theirs for theirs, ours in zip(each["rounds"]["vllm"], each["rounds"]["plugin"], strict=True)]
        numbers = [f"{number:,.0f}" for number in (each["batch"], each["context"], before, after)]
        spread = f"{min(ratios):.2f}x to {max(ratios):.2f}x"
        rows.append([each["model"], each["mode"], *numbers, f"{after / before:.2f}x", spread])
    return rows


def steps(result: dict[str, Any]) -> list[list[str]]:
    """Each profiled step's length beside the sum of its kernels. The first row has the headings."""
    rows = [["model", "batch", "step in vLLM", "kernels in vLLM", "step with the plugin", "kernels with the plugin"]]
    for name, each in sorted(result["profiles"].items(), key=lambda item: (item[1]["model"], item[1]["batch"])):
        row = [each["model"], f"{each['batch']:,}"]
        for side in ("vllm", "plugin"):
            step = 1000 * each["batch"] / result["timings"][name]["tokens_per_second"][side]
            row += [f"{step:.2f} ms", f"{sum(kernel['us'] for kernel in each['kernels'][side]) / 1000:.2f} ms"]
        rows.append(row)
    return rows


def differences(result: dict[str, Any]) -> list[list[str]]:
    """Over all the checks. The first row has the headings."""
    found: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for check in result["checks"].values():
        for label, site in check["sites"].items():
            for quantity, numbers in site["compared"].items():
                found.setdefault((label, quantity), []).append(numbers)
    rows = [["call", "compared", "calls", "rows", "padded rows", "largest difference"]]
    for (label, quantity), each in sorted(found.items()):
        counts = [f"{sum(numbers[key] for numbers in each):,}" for key in ("calls", "rows", "padded_rows")]
        rows.append([label, quantity, *counts, f"{max(numbers['largest'] for numbers in each):.2g}"])
    return rows


def checks(result: dict[str, Any]) -> list[list[str]]:
    """The first row has the headings."""
    rows = [["model", "mode", "tokens", "our launches in a decode step", "outcome"]]
    for name, check in sorted(result["checks"].items()):
        launches = ", ".join(f"{family} {count:g}" for family, count in sorted(our_launches(check["kernels"]).items()))
        outcome = "; ".join(problems(name, check)) or "passed"
        rows.append([check["model"], check["mode"], f"{check['tokens']:,}", launches, outcome])
    return rows


def records(rows: list[list[str]]) -> list[dict[str, str]]:
    """One of the tables above, in the form that a notebook shows."""
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


def show(result: dict[str, Any]) -> None:
    console = Console(markup=False)
    titles = {
        f"Decode tokens a second on {result['device']}, with few layers and random weights": timings,
        "A step under graphs, and the sum of its kernels": steps,
        "Checks in verify mode": checks,
        "Our results beside vLLM's": differences,
    }
    for title, build in titles.items():
        headings, *rows = build(result)
        table = Table(*headings, title=title, box=None)
        for row in rows:
            table.add_row(*row)
        console.print(table)
    for name, error in result["errors"].items():
        console.print(f"{name} did not finish: {error.strip().splitlines()[-1]}")
