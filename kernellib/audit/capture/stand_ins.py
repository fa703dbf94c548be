"""Turns this process into one that believes it has a GPU. There is no way back."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from kernellib.audit.capture import (
    cute_dsl,
    native_launch,
    recording,
    torch_cuda,
    torch_library,
    torch_modes,
    triton_autotune,
    triton_driver,
    unseen,
)
from kernellib.audit.devices import Device
from kernellib.audit.native import NativeKernel


@contextmanager
def installed(device: Device, cache: Path) -> Iterator[None]:
    torch_cuda.install(device)
    torch_modes.install()
    torch_library.install()
    triton_driver.install(device, cache)
    triton_autotune.install()
    cute_dsl.install(device, cache / "cute")
    NativeKernel.launcher = native_launch.launch
    unseen.install()
    with torch_modes.disguised():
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
