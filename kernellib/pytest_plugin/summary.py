"""The end of a `pytest --kernel-audit` session: a row for each kernel, and the exit status."""

from collections import defaultdict
from typing import Any

import pytest
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kernellib.audit.api import Options, Run, verdict_of
from kernellib.survey.results import VERDICTS
from kernellib.survey.table import WIDTH_IN_A_FILE, counts, first_and_count, place

NOT_CHECKED, UNDECIDED = "values not checked", "undecided"
Row = dict[str, Any]


def launch_rows(run: Run, cut_short: bool) -> list[Row]:
    """A test that was cut short may have launched any of its kernels again, so it leaves none clean."""
    rows = []
    for result in (audited.result for audited in run.launches):
        causes = [(it.kind, it) for it in result.faults]
        gaps = result.gaps + (run.ending.gaps if cut_short else ())
        kind, cause = next(iter([*causes, *(("", gap) for gap in gaps)]), ("", None))
        rows.append(
            {
                "kernel": result.kernel,
                "verdict": verdict_of(result.faults, gaps, complete=True),
                "share": result.headroom.share if result.headroom else 0.0,
                "where": f"{place(vars(cause))} {kind}".strip() if cause else "",
            }
        )
    return rows


class Summary:
    def __init__(self, options: Options, allow_undecided: bool) -> None:
        self._options, self._allow_undecided = options, allow_undecided
        self._launches: dict[str, list[Row]] = defaultdict(list)
        self._undecided_tests: list[tuple[str, str]] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for row in getattr(report, "kernel_audit", {}).get("launches", ()):
            self._launches[row["kernel"]].append(row)
        if _status(report) == UNDECIDED and isinstance(report.longrepr, tuple | list):
            file, line, reason = report.longrepr
            self._undecided_tests.append((report.nodeid, f"{place({'file': file, 'line': line})}: {reason}"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        status = _status(report)
        if status is None:
            return None
        return status, "u" if status == UNDECIDED else "n", (status.upper(), {"yellow": True})

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        ran = session.exitstatus == pytest.ExitCode.OK and not session.config.getoption("collectonly")
        faulty, unproved = ([it for it in self._worst() if it["verdict"] == each] for each in ("fault", "undecided"))
        verdict = verdict_of(faulty, [*unproved, *self._undecided_tests], complete=bool(self._launches))
        if ran and verdict != "clean" and not self._allow_undecided:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if terminalreporter.config.getoption("collectonly"):
            return
        write = terminalreporter.write_line
        terminalreporter.section(f"kernel audit, for {self._options.arch}")
        if self._launches:
            for line in self._table().splitlines():
                write(line.rstrip())
            write(counts("kernel", (row["verdict"] for row in self._worst())))
            configs = "" if self._options.all_configs else ", each with its first autotune configuration"
            write(f"A verdict holds for the launches that these tests made{configs}. No kernel's values were checked.")
        else:
            write("Undecided: no kernel launch was seen.")
        tests: dict[str, list[str]] = defaultdict(list)
        for test, reason in self._undecided_tests:
            tests[reason].append(test)
        for reason, names in tests.items():
            write(f"{first_and_count(names)}: {reason}")

    def _worst(self) -> list[Row]:
        """Each kernel's worst launch, the worst kernel first."""

        def badness(row: Row) -> tuple[int, float]:
            return VERDICTS.index(row["verdict"]), -row["share"]

        return sorted((min(rows, key=badness) for rows in self._launches.values()), key=badness)

    def _table(self) -> str:
        table = Table(
            "kernel", "verdict", "launches", "32-bit range used", "line", box=box.SIMPLE_HEAD, show_edge=False
        )
        for row in self._worst():
            share = f"{100 * row['share']:.3g}%" if row["verdict"] == "clean" and row["share"] else ""
            cells = row["kernel"], row["verdict"], f"{len(self._launches[row['kernel']]):,}", share, row["where"]
            table.add_row(*map(Text, cells))
        console = Console(width=WIDTH_IN_A_FILE, color_system=None)
        with console.capture() as captured:
            console.print(table)
        return captured.get()


def _status(report: pytest.TestReport) -> str | None:
    return getattr(report, "kernel_audit", {}).get("status")
