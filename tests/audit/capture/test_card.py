"""NVML and the CUDA driver describe the card of the audit."""

import contextlib
import ctypes

import pytest
import torch

from kernellib.audit.model.devices import DEVICES
from tests.audit.kernels import cloned


def ask_nvml():
    library, handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    count, major, minor = ctypes.c_uint(), ctypes.c_int(), ctypes.c_int()
    name, memory = ctypes.create_string_buffer(96), (ctypes.c_ulonglong * 3)()
    assert library.nvmlInitWithFlags(0) == 0
    assert library.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0
    assert library.nvmlDeviceGetHandleByIndex_v2(1, ctypes.byref(handle)) != 0
    assert library.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(handle)) == 0
    assert library.nvmlDeviceGetName(handle, name, len(name)) == 0
    assert library.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor)) == 0
    assert library.nvmlDeviceGetMemoryInfo(handle, memory) == 0
    return count.value, name.value.decode(), (major.value, minor.value), memory[0]


def ask_the_driver():
    from cuda.bindings import driver

    def answer(status, value=None):
        assert status == driver.CUresult.CUDA_SUCCESS
        return value

    answer(*driver.cuInit(0))
    card = answer(*driver.cuDeviceGet(0))
    parts = [
        getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{it}") for it in ("MAJOR", "MINOR")
    ]
    capability = tuple(answer(*driver.cuDeviceGetAttribute(part, card)) for part in parts)
    name = answer(*driver.cuDeviceGetName(96, card)).partition(b"\0")[0].decode()
    return answer(*driver.cuDeviceGetCount()), name, capability, answer(*driver.cuDeviceTotalMem(card))


@pytest.mark.parametrize("ask", [ask_nvml, ask_the_driver])
@pytest.mark.parametrize(("runner", "arch"), [("run_case", "sm_90"), ("run_all_configs_on_ampere", "sm_80")])
def test_they_describe_the_card(request, runner, arch, ask):
    card = DEVICES[arch]

    def case():
        assert ask() == (1, card.name, card.capability, card.memory_gib << 30)

    request.getfixturevalue(runner)(case, "no launch")


def test_the_branch_for_the_card_is_the_one_that_is_audited(run_case):
    def case():
        is_hopper = False
        with contextlib.suppress(OSError):
            is_hopper = ask_nvml()[2] == (9, 0)
        cloned(torch.empty(5, device="cuda"), masked=not is_hopper)

    assert any("memory is free" in note for note in run_case(case, "fault").ending.notes)


def test_the_driver_refuses_memory_and_a_launch_is_undecided(run_case):
    def case():
        library = ctypes.CDLL("libcuda.so.1")
        assert library.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), 4) != 0
        library.cuLaunchKernel(None, 1, 1, 1, 1, 1, 1, 0, None, None, None)
        cloned(torch.empty(5, device="cuda"))

    (gap,) = run_case(case, "undecided").gaps
    assert "through the CUDA driver" in gap.reason
    assert gap.file == __file__


def test_an_extension_that_asks_the_runtime_sees_the_card(run_case):
    def case():
        # An extension's symbols are looked up in the whole process, as here. 16 is cudaDevAttrMultiProcessorCount.
        count = ctypes.c_int()
        assert ctypes.CDLL(None).cudaDeviceGetAttribute(ctypes.byref(count), 16, 0) == 0
        assert count.value == DEVICES["sm_90"].n_multiprocessors

    run_case(case, "no launch")
