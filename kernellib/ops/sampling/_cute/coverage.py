"""Which calls the Hopper kernel takes. Deciding that does not import CuTe DSL."""

import torch

from kernellib.ops._checks import MAX_GRID_X
from kernellib.ops._launch.operation import choose_backend
from kernellib.ops._modes import Backend
from kernellib.ops.sampling._arguments import DrawOptions, DrawTensors
from kernellib.ops.sampling._cute.tiling import MAX_BLOCKS, MAX_TOKENS

HOPPER = (9, 0)
# Without top-k and top-p, a large batch only has to be streamed, which the Triton kernels do at the floor.
FEW_OUTPUTS = 16


def obstacle(call: DrawTensors) -> str | None:
    """What the kernel needs and the call lacks, if anything."""
    device = call.values.device
    needs = {
        "a Hopper GPU": device.type == "cuda" and torch.cuda.get_device_capability(device) == HOPPER,
        f"at most {MAX_TOKENS:,} tokens a row": call.values.shape[1] <= MAX_TOKENS,
        "fewer rows or outputs": max(len(call.tokens), len(call.values)) * MAX_BLOCKS <= MAX_GRID_X,
        "at least one row": len(call.values) > 0 or not len(call.tokens),
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def choose(call: DrawTensors, options: DrawOptions) -> Backend:
    need = obstacle(call)
    # A batch-invariant row must get the same kernel whatever filters the other rows of its batch have.
    is_wanted = options.has_top_k or options.has_top_p or options.batch_invariant or len(call.tokens) <= FEW_OUTPUTS
    backend = choose_backend(call.values.device, fastest="cute" if is_wanted and not need else "triton")
    if backend == "cute" and need:
        raise ValueError(f"the 'cute' back end needs {need}; use 'triton', which is the default for this call")
    return backend
