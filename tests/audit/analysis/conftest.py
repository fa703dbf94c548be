from functools import partial

import pytest

from tests.audit.analysis.launching import BEYOND_ADDRESSES


@pytest.fixture
def run_case(run_case):
    return partial(run_case, skip=BEYOND_ADDRESSES)
