"""The `device` parameter of the notebooks."""

from contextlib import AbstractContextManager

import torch

from kernellib.ops._modes import backend, chosen_backend


def choose_device(device: str) -> str:
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f"device is {device!r}; expected 'auto', 'cpu' or 'cuda'")
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("device is 'cuda', but torch sees no GPU; use 'cpu' or 'auto'")
    return "cuda" if device != "cpu" and torch.cuda.is_available() else "cpu"


def in_triton() -> AbstractContextManager[None]:
    """A GPU might prefer another back end. A check that has asked for the reference still gets it."""
    return backend(chosen_backend.get() or "triton")
