"""These tests need the engines' sources and patch them for good, so only `.ci/check-engines` runs them."""

import os

import pytest

from kernellib import engines

collect_ignore_glob = [] if os.environ.get("KERNELLIB_CHECK_ENGINES") else ["test_*.py"]


@pytest.fixture
def agreement():
    """Asserts that our kernel served a site's calls, and that verify mode found it to agree with the engine's."""

    def check(label, calls=1, limit=2e-3):
        site = engines.report()[label]
        assert (site["calls"], site["declined"]) == (calls, {})
        assert all(numbers["rows"] and numbers["largest"] <= limit for numbers in site["compared"].values()), site
        assert site["compared"]

    return check
