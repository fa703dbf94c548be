"""`pytest --kernel-audit`. pytest loads this wherever kernellib is installed, so it only declares the options."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kernel-audit", "auditing kernel addresses without a GPU").addoption
    add("--kernel-audit", action="store_true", help="Run GPU tests on a stand-in, and audit each launch.")
    add("--kernel-audit-arch", default="sm_90", metavar="ARCH", help="The card to compile for (default: sm_90).")
    add("--kernel-audit-all-configs", action="store_true", help="Audit every autotune configuration.")
    add("--kernel-audit-allow-undecided", action="store_true", help="Exit with 0 if undecided.")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest.py may import a library that asks for the device once, so the stand-ins come before it."""
    if early_config.known_args_namespace.kernel_audit:
        from kernellib.survey.pytest_session import start

        start(early_config)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("kernel_audit") and not config.pluginmanager.has_plugin("kernel-audit"):
        raise pytest.UsageError(
            "--kernel-audit must start before any conftest.py. Load it with -p kernellib.pytest_plugin, "
            "and give the option on the command line or in addopts."
        )
