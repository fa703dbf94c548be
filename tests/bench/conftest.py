import pytest

from kernellib.bench import timing


@pytest.fixture
def fixed_clock(monkeypatch):
    """Lets a benchmark's checks and arithmetic run on a CPU. Every launch takes 2 microseconds and 1 MiB."""
    monkeypatch.setattr(timing, "device_us", lambda launches: (launches[-1](), 2.0)[1])
    monkeypatch.setattr(timing, "extra_bytes", lambda launch: 2**20)
    monkeypatch.setattr(timing, "ROTATION_BYTES", 1)
