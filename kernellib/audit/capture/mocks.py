"""Installs the mocks that let GPU code run in this process. They cannot be removed."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from kernellib.audit.capture import patches, recording, unknown, unseen
from kernellib.audit.capture.card import driver, nvml
from kernellib.audit.capture.compilers import (
    cute_dsl,
    native_launch,
    triton_autotune,
    triton_cache,
    triton_driver,
    triton_inductor,
)
from kernellib.audit.capture.compilers.native import NativeKernel
from kernellib.audit.capture.tensors import escapes, host_reads
from kernellib.audit.capture.torch import compiling, cuda, inductor, library, modes
from kernellib.audit.model.devices import Device


@contextmanager
def installed(device: Device, cache: Path) -> Iterator[None]:
    """If a patch misses, the first recording raises."""
    with patches.applying():
        driver.install(device, cache)
        nvml.install(device, cache)
        cuda.install(device)
        modes.install()
        library.install()
        compiling.install()
        inductor.install(cache / "inductor")
        escapes.install()
        host_reads.install()
        unknown.install()
        triton_driver.install(device, cache)
        triton_cache.install()
        triton_autotune.install()
        triton_inductor.install()
        cute_dsl.install(device, cache / "cute")
        unseen.install()
    NativeKernel.launcher = native_launch.launch
    with modes.mocked():
        yield


def reseed() -> None:
    """Draw the same samples in every run, so that a search and a later trace agree."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)


@contextmanager
def noting_other_generators() -> Iterator[None]:
    def state() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state()))

    before = state()
    yield
    if state() != before:
        reason = "Values from Python's or numpy's generator count as fixed contents. Only torch's declare a range."
        recording.current().note(reason)
