"""Runs a pytest session on the auditor's stand-ins, and gives each test the verdict on its launches."""

import contextlib
import os
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import pytest

from kernellib.audit.auditing import Options
from kernellib.audit.devices import DEVICES
from kernellib.audit.errors import UsageError
from kernellib.audit.report import make_report
from kernellib.audit.runs import Run
from kernellib.audit.worker import environment_for_capture
from kernellib.survey.pytest_comparisons import comparisons, is_from_the_last_line
from kernellib.survey.pytest_summary import NOT_CHECKED, UNDECIDED, Summary, launch_rows

if TYPE_CHECKING:
    from kernellib.audit.in_process import Watch

Wrapper = Generator[None, Any, Any]


def start(config: pytest.Config) -> None:
    given = config.known_args_namespace
    try:
        options = Options(given.kernel_audit_arch, given.kernel_audit_all_configs)
    except UsageError as error:
        raise pytest.UsageError(f"--kernel-audit: {error}") from None
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    cache = stack.enter_context(tempfile.TemporaryDirectory(prefix="kernellib-audit-", ignore_cleanup_errors=True))
    stack.enter_context(mock.patch.dict(os.environ, environment_for_capture(cache), clear=True))
    # Only now, because Triton reads TRITON_INTERPRET as it is imported.
    from kernellib.audit.capture import stand_ins

    stack.enter_context(stand_ins.installed(DEVICES[options.arch], Path(cache)))
    config.pluginmanager.register(_Auditor(options, stack), "kernel-audit")
    config.pluginmanager.register(Summary(options, given.kernel_audit_allow_undecided), "kernel-audit-summary")


class _Auditor:
    """What it learns travels on the test reports, as plain data, so that it reaches the summary under xdist too."""

    def __init__(self, options: Options, stack: contextlib.ExitStack) -> None:
        self._options, self._in_a_test = options, False
        self._modules: dict[str, str] = {}
        # Launches at import belong to no test. They are counted with the first.
        self._watch = self._new_watch()
        stack.enter_context(self._watch.step())

    def _new_watch(self) -> "Watch":
        from kernellib.audit.in_process import Watch

        return Watch(self._options, self._modules)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Wrapper:
        with self._watch.step():
            return (yield)
        pytest.skip("a fixture needs values that only a real run could give")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        with pytest.MonkeyPatch.context() as patch, self._watch.step():
            patch.setattr(self, "_in_a_test", True)
            for owner, name in comparisons(item):
                patch.setattr(owner, name, self._watch.as_comparison(getattr(owner, name)))
            try:
                return (yield)
            except AssertionError as error:
                if not (self._watch.made_up_values and is_from_the_last_line(item, error)):
                    raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Wrapper:
        with self._watch.step():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper:
        report: pytest.TestReport = yield
        # unittest and subtests catch their errors before a step can.
        excused = report.failed and call.excinfo is not None and self._watch.excuses(_as_assertion(call.excinfo.value))
        if self._in_a_test:
            # This is a subtest. Its launches count with its test's.
            if excused:
                _skip(report, UNDECIDED, str(item.path), 0, "it needs values that only a real run could give")
            return report
        if report.when == "setup" and report.passed and not item.config.getoption("setuponly", False):
            return report
        watch, self._watch = self._watch, self._new_watch()
        run, status = watch.run(), None
        if run.outcome == "fault":
            report.outcome, report.longrepr = "failed", self._describe(item, run)
            vars(report).pop("wasxfail", None)
        elif run.gaps and (watch.stopped or not report.failed or _passed_unexpectedly(report)):
            gap = run.gaps[0]
            status = _skip(report, UNDECIDED, gap.file, gap.line, gap.reason)
        elif watch.made_up_values and report.when == "call" and (report.passed or _passed_unexpectedly(report)):
            line = (item.location[1] or 0) + 1
            status = _skip(report, NOT_CHECKED, str(item.path), line, "no kernel runs, so its output is made up")
        vars(report)["kernel_audit"] = {"status": status, "launches": launch_rows(run, watch.stopped)}
        return report

    def _describe(self, item: pytest.Item, run: Run) -> str:
        seconds = sum(audited.seconds for audited in run.launches)
        return str(make_report(item.name, self._options.arch, run, [run], None, seconds))


def _as_assertion(error: BaseException) -> BaseException:
    """`pytest.fail`, and a `pytest.raises` that saw nothing, are assertions too."""
    is_failure = isinstance(error, pytest.fail.Exception)
    return AssertionError().with_traceback(error.__traceback__) if is_failure else error


def _passed_unexpectedly(report: pytest.TestReport) -> bool:
    """A strict xfail on wrong values passes here only because they are not compared."""
    return str(report.longrepr).startswith("[XPASS(strict)]")


def _skip(report: pytest.TestReport, status: str, file: str, line: int, reason: str) -> str:
    """Other plugins and JUnit files know three outcomes, and this test has not passed."""
    report.outcome, report.longrepr = "skipped", (file, line, f"{status}: {reason}")
    vars(report).pop("wasxfail", None)
    return status
