"""The setting in which a reference multiplies matrices."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def in_full_precision(reference: Callable[..., None]) -> Callable[..., None]:
    """Run a reference without gradients or autocast, like the kernels. Its first argument holds the call's tensors."""

    @wraps(reference)
    def run(call: tuple[Any, ...], *options: object) -> None:
        with torch.inference_mode(), torch.autocast(call[0].device.type, enabled=False):
            reference(call, *options)

    return run
