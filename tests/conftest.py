import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        gigabytes = marker.kwargs.get("gigabytes", 0)
        if torch.cuda.get_device_properties(0).total_memory < gigabytes * 1e9:
            pytest.skip(f"needs a CUDA device with {gigabytes} GB")
