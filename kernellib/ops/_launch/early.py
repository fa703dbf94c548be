"""Programmatic dependent launch: a kernel starts while the one before it runs, and waits before its first access."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


def launch_early(device: torch.device, wanted: bool = True) -> dict[str, bool]:
    """The arguments for a Triton kernel that has an `EARLY_LAUNCH` parameter."""
    early = wanted and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"EARLY_LAUNCH": early, "launch_pdl": early}


@triton.jit
def wait_for_previous(EARLY_LAUNCH: tl.constexpr) -> None:
    """After this, the previous kernel's writes are visible, and the next kernel may start."""
    if EARLY_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()
