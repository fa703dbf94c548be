"""Runs a pytest session on the auditor's mocks, and gives each test the verdict on its launches."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import pytest
from _pytest.assertion import util as assertions

from kernellib.audit.api import FOR_PYTEST, Options, Run, UsageError, checks_to_skip, make_report, watching
from kernellib.pytest_plugin.summary import NOT_CHECKED, UNDECIDED, Summary, launch_rows

if TYPE_CHECKING:
    from kernellib.audit.api import Watch

Wrapper = Generator[None, Any, Any]


def start(config: pytest.Config) -> None:
    given = config.known_args_namespace
    try:
        skip = checks_to_skip(given.kernel_audit_skip)
        options = Options(given.kernel_audit_arch, given.kernel_audit_all_configs, advice=FOR_PYTEST, skip=skip)
    except UsageError as error:
        raise pytest.UsageError(f"--kernel-audit: {error}") from None
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    new_watch = stack.enter_context(watching(options))
    try:
        config.pluginmanager.register(_Auditor(options, new_watch, stack), "kernel-audit")
    except UsageError as error:
        raise pytest.UsageError(f"--kernel-audit: {error}") from None
    config.pluginmanager.register(Summary(options, given.kernel_audit_allow_undecided), "kernel-audit-summary")


class _Auditor:
    """What it learns travels on the test reports, as plain data, so that it reaches the summary under xdist too."""

    def __init__(self, options: Options, new_watch: Callable[[], "Watch"], stack: contextlib.ExitStack) -> None:
        self._options, self._new_watch, self._in_a_test = options, new_watch, False
        self._n_branches_before_subtest = 0
        # Launches at import belong to no test. They are counted with the first.
        self._watch = self._new_watch()
        stack.enter_context(self._watch.step())

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self) -> Wrapper:
        with self._watch.step():
            return (yield)
        pytest.skip("a fixture needs values that only a real run could give")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Wrapper:
        with pytest.MonkeyPatch.context() as patch, self._watch.step():
            patch.setattr(self, "_in_a_test", True)
            if isinstance(item, pytest.Function) and not inspect.iscoroutinefunction(item.obj):
                patch.setattr(item, "obj", self._run_both_ways(item.obj))
                for name, value in list(vars(item.module).items()):
                    if helper := self._watch.abbreviated(value):
                        patch.setattr(item.module, name, helper)
            if explain := assertions._reprcompare:
                # To explain a failed comparison, pytest would test its unknown values again.
                patch.setattr(assertions, "_reprcompare", lambda *it: None if self._watch.n_branches else explain(*it))
            return (yield)

    def _run_both_ways(self, test: Callable[..., object]) -> Callable[..., None]:
        @functools.wraps(test)
        def run(*args: Any, **kwargs: Any) -> None:
            def once() -> None:
                self._n_branches_before_subtest = 0
                test(*args, **kwargs)

            self._watch.call_both_ways(once)

        return run

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Wrapper:
        with self._watch.step():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_logreport(self) -> Wrapper:
        with self._watch.reporting():
            return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Wrapper:
        with self._watch.reporting():
            report: pytest.TestReport = yield
        if self._in_a_test:
            # This is a subtest, which catches its own errors. Its launches count with its test's.
            n_before, self._n_branches_before_subtest = self._n_branches_before_subtest, self._watch.n_branches
            if report.failed and (self._watch.stopped or self._watch.n_branches > n_before):
                shown = UNDECIDED if self._watch.stopped else NOT_CHECKED
                _skip(report, shown, str(item.path), 0, "it needs values that only a real run could give")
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
        elif watch.has_unknown_values and report.when == "call" and (report.passed or _passed_unexpectedly(report)):
            line = (item.location[1] or 0) + 1
            status = _skip(report, NOT_CHECKED, str(item.path), line, "no kernel runs, so its output is unknown")
        vars(report)["kernel_audit"] = {"status": status, "launches": launch_rows(run, watch.stopped)}
        return report

    def _describe(self, item: pytest.Item, run: Run) -> str:
        seconds = sum(audited.seconds for audited in run.launches)
        return str(make_report(item.name, self._options.arch, run, [run], None, seconds))


def _passed_unexpectedly(report: pytest.TestReport) -> bool:
    """A strict xfail on wrong values passes here only because they are not compared."""
    return str(report.longrepr).startswith("[XPASS(strict)]")


def _skip(report: pytest.TestReport, status: str, file: str, line: int, reason: str) -> str:
    """Other plugins and JUnit files know three outcomes, and this test has not passed."""
    report.outcome, report.longrepr = "skipped", (file, line, f"{status}: {reason}")
    vars(report).pop("wasxfail", None)
    return status
