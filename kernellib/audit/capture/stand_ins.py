"""Turns this process into one that believes it has a GPU. There is no way back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from kernellib.audit.capture import torch_cuda, torch_library, torch_modes, triton_autotune, triton_driver, unseen
from kernellib.audit.devices import Device


@contextmanager
def installed(device: Device) -> Iterator[None]:
    torch_cuda.install(device)
    torch_modes.install()
    torch_library.install()
    triton_driver.install(device)
    triton_autotune.install()
    unseen.install()
    with torch_modes.disguised():
        yield


def reseed() -> None:
    """Draw the same samples in every run, so that a search and a later trace agree."""
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(0)
