"""Launch a Triton kernel: compiled on a GPU, interpreted on a CPU."""

from typing import Any

import torch

from kernellib.ops._launch.card import played_card
from kernellib.ops._launch.operation import Plan, on_device


def bind(kernel: Any, device: torch.device, grid: tuple[int, ...], **fixed: object) -> Plan:
    """Fix the grid, the compiler's options and the kernel's trailing arguments. The result takes the leading ones."""
    if device.type == "cpu":
        from kernellib.ops._launch.interpreter import interpret

        def launch_interpreted(*leading: object) -> None:
            if played_card.get():
                # The stepper intercepts ordinary launches, so make one.
                kernel[grid](*leading, **fixed)
            else:
                interpret(kernel, grid, *leading, **fixed)

        return launch_interpreted

    trailing = [fixed[name] for name in kernel.arg_names if name in fixed]
    launch_compiled = None

    def launch(*leading: object) -> None:
        # `kernel[grid]` looks up the compiled variant at every call. A plan always needs the same one, so keep it.
        nonlocal launch_compiled
        if launch_compiled is None:
            launch_compiled = kernel[grid](*leading, **fixed, enable_fp_fusion=True)[(*grid, 1, 1)[:3]]
        else:
            launch_compiled(*leading, *trailing)

    return on_device(device, launch)
