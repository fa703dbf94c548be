"""Launch a Triton kernel: compiled on a GPU, interpreted on a CPU."""

from typing import Any

import torch

from kernellib.ops._launch.operation import Plan, on_device


def bind(kernel: Any, device: torch.device, grid: tuple[int, ...], **fixed: object) -> Plan:
    """Fix the grid, the compiler's options and the kernel's trailing arguments. The result takes the leading ones."""
    if device.type == "cpu":
        from kernellib.ops._launch.interpreter import interpret

        return lambda *leading: interpret(kernel, grid, *leading, **fixed)

    trailing = [fixed[name] for name in kernel.arg_names if name in fixed]
    launch_compiled = None

    def launch(*leading: object) -> None:
        # Triton's own entry works out the specialisation at every call. A plan's layouts settle it, so ask once.
        nonlocal launch_compiled
        if launch_compiled is None:
            launch_compiled = kernel[grid](*leading, **fixed, enable_fp_fusion=True)[(*grid, 1, 1)[:3]]
        else:
            launch_compiled(*leading, *trailing)

    return on_device(device, launch)
