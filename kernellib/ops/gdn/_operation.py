"""The one operation behind FlashInfer's functions and the engines', and its choice of a kernel."""

import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor
from kernellib.ops._launch.operation import Operation, Plan, choose_backend, do_nothing, rows_aligned
from kernellib.ops.gdn import _reference
from kernellib.ops.gdn._arguments import Options, Tensors, check_contents, check_layouts

# The CuTe DSL kernels have no masks, and are tuned for the head size that the models share.
CUTE_HEAD_SHAPE = (128, 128)


def scale_and_output(q: Tensor, v: Tensor, scale: float | None, output: Tensor | None) -> tuple[float, Tensor]:
    if not (isinstance(q, Tensor) and isinstance(v, Tensor)):
        check_is_tensor("q", q)
        check_is_tensor("v", v)
    if scale is None:
        # A q with no K gets its error from the checks.
        scale = ((q.ndim and q.shape[-1]) or 1) ** -0.5
    elif not isinstance(scale, float | int):
        raise ValueError(f"scale is a {type(scale).__name__}; expected a Python number or None")
    if output is None:
        output = torch.empty_like(v, dtype=q.dtype, memory_format=torch.contiguous_format)
    return float(scale), output


def tensor_core_obstacle(q: Tensor, k: Tensor, pool: Tensor, *ring: Tensor) -> str | None:
    """What the kernels on tensor cores need and these tensors lack, if anything."""
    needs = {
        "[V, K] = [128, 128]": tuple(pool.shape[2:]) == CUTE_HEAD_SHAPE,
        "q and k in bf16": q.dtype == k.dtype == torch.bfloat16,
        "a state in fp32 or bf16": pool.dtype != torch.float16,
        "rows of q, k and the state that start at multiples of 16 bytes": all(map(rows_aligned, (q, k, pool, *ring))),
    }
    return next((need for need, is_met in needs.items() if not is_met), None)


def _plan(call: Tensors, options: Options) -> Plan:
    check_layouts(call, options)
    head_shape = tuple(call.pool.shape[2:])
    backend = choose_backend(call.q.device, fastest="cute" if head_shape == CUTE_HEAD_SHAPE else "triton")
    if not call.output.numel():
        return do_nothing
    if backend == "reference":
        return lambda *tensors: _reference.run(Tensors(*tensors), options)
    if backend == "triton":
        from kernellib.ops.gdn import _triton_kernel

        return _triton_kernel.plan(call, options)
    if head_shape != CUTE_HEAD_SHAPE:
        raise ValueError(f"the 'cute' back end got [V, K] = {list(head_shape)}; it needs [128, 128]; use 'triton'")
    from kernellib.ops.gdn import _cute_plan

    return _cute_plan.plan(call, options)


decode = Operation("gdn_decode", Tensors, Options, ("pool", "steps", "output"), _plan, check_contents)
