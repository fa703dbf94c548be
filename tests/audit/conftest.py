import contextlib
import time

import pytest

from kernellib.audit.model.devices import DEVICES
from kernellib.audit.model.runs import Request
from kernellib.audit.runner import cases, transport
from kernellib.audit.runner.client import start_worker

# Only so that a regression fails and does not hang.
SECONDS = 200


def _runner(arch, all_configs):
    """Runs one case after another in a single worker, since each new worker costs seconds."""
    case, _ = cases.find_case(lambda package: cases.call(transport.unpack(package), {}), {})
    with contextlib.ExitStack() as stack:
        worker = stack.enter_context(start_worker(case, DEVICES[arch], all_configs))

        def run(function, outcome="clean", skip=()):
            nonlocal worker
            sizes = {"package": transport.pack(function)}
            request = Request(sizes, False, time.monotonic() + SECONDS, SECONDS, True, skip)
            result = worker.run(request, print)
            if result.ending.final:
                stack.close()
                worker = stack.enter_context(start_worker(case, DEVICES[arch], all_configs))
            assert outcome in (None, result.outcome), result.ending.error or (result.findings, result.gaps)
            return result

        yield run


@pytest.fixture(scope="session")
def run_case():
    """`run_case(function, outcome, skip)` runs a case, checks its outcome unless None, and returns the `Run`."""
    yield from _runner("sm_90", all_configs=False)


@pytest.fixture(scope="module")
def run_all_configs():
    yield from _runner("sm_90", all_configs=True)


@pytest.fixture(scope="session")
def run_all_configs_on_ampere():
    yield from _runner("sm_80", all_configs=True)
