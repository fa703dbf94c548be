"""`pytest --kernel-audit`. pytest loads this wherever kernellib is installed, so it only declares the options."""

# pytest 6 has no pytest.Parser or pytest.Config.
from __future__ import annotations

import inspect

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kernel-audit", "auditing kernel addresses without a GPU").addoption
    add("--kernel-audit", action="store_true", help="Run GPU tests on a mock GPU, and audit each launch.")
    add("--kernel-audit-arch", default="sm_90", metavar="ARCH", help="The card to compile for (default: sm_90).")
    add(
        "--kernel-audit-all-configs",
        action="store_true",
        default=True,
        help="Audit every autotune configuration (default).",
    )
    add(
        "--kernel-audit-first-config",
        action="store_false",
        dest="kernel_audit_all_configs",
        help="Audit only the first autotune configuration.",
    )
    add("--kernel-audit-skip", action="append", default=[], metavar="CHECK", help="Leave a check out. Repeatable.")
    add("--kernel-audit-allow-undecided", action="store_true", help="Exit with 0 if undecided.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import a library that asks for the device once, so the mocks come before it."""
    if early_config.known_args_namespace.kernel_audit:
        if "wrapper" not in inspect.signature(pytest.hookimpl).parameters or not hasattr(pytest, "Config"):
            raise pytest.UsageError("--kernel-audit needs pytest 7 and pluggy 1.2, or later. Upgrade them with pip.")
        from kernellib.pytest_plugin.session import start

        start(early_config)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("kernel_audit") and not config.pluginmanager.has_plugin("kernel-audit"):
        raise pytest.UsageError(
            "--kernel-audit must start before any conftest.py. Load it with -p kernellib.pytest_plugin, "
            "and give the option on the command line or in addopts."
        )
