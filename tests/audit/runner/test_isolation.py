"""The stand-ins stay in the worker."""

import pytest
import torch
import triton

from kernellib import audit
from kernellib.audit import api
from tests.audit.kernels import cloned, gathered


def case(n):
    cloned(torch.arange(n, device="cuda"))


def test_an_audit_leaves_the_caller_and_its_cache_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_KERNEL_DUMP", "1")
    before = (torch.cuda.is_available, torch.compile, triton.runtime.Autotuner.run, triton.runtime.driver._active)
    audit.check(case, n=1000).assert_clean()
    assert before == (
        torch.cuda.is_available,
        torch.compile,
        triton.runtime.Autotuner.run,
        triton.runtime.driver._active,
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_real_launch_works_before_and_after_an_audit():
    x = torch.arange(1000, device="cuda")
    audit.check(case, n=1000).assert_clean()
    assert torch.equal(cloned(x), x)
    audit.check(case, n=1000).assert_clean()
    assert torch.equal(cloned(x + 1), x + 1)


@pytest.mark.gpu
def test_a_real_tensor_travels_with_its_contents():
    index = torch.tensor([0, 9], device="cuda")
    assert audit.check(lambda slots: gathered(index, slots), slots=10).verdict == "clean"
    assert audit.check(lambda slots: gathered(index, slots), slots=9).verdict == "fault"


def test_a_closed_standard_output_ends_the_audit():
    def printing():
        print("started")

    def closed(text):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        api.run_audit(*api.find_case(printing, {}), api.Options(timeout=60), closed)
