import pytest


@pytest.fixture(scope="module", autouse=True)
def _private_cache(tmp_path_factory):
    """Interrupted surveys keep their results there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield
