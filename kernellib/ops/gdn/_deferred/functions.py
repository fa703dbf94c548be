"""The public functions of deferred decode."""

from torch import Tensor

from kernellib.ops._checks import TensorChecks
from kernellib.ops._launch.operation import Operation, Plan, choose_backend, do_nothing
from kernellib.ops.gdn._deferred import arguments, reference
from kernellib.ops.gdn._deferred.arguments import FlushOptions, Options, Stored, Tensors, UpdateRing
from kernellib.ops.gdn._operation import scale_and_output, tensor_core_obstacle


def gated_delta_rule_decode_deferred(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    ring: UpdateRing,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    *,
    num_accepted_tokens: Tensor | None = None,
    null_slot: bool = False,
) -> Tensor:
    """Advance each request by 1 to 8 tokens, but write its state only when its ring is full. Returns the output.

    A slot's state is then the pool's and the ring's together. Call `flush_updates` before other code reads the slot,
    and `discard_updates` when other code has overwritten it. The other arguments are those of `gated_delta_rule_mtp`.

    Args:
        ring: from `UpdateRing.for_pool(initial_state)`.
        num_accepted_tokens: [B]; how many tokens of each slot's *previous* call to keep. By default, all are kept.
        null_slot: index 0 is padding too, as in vLLM.
    """
    arguments.check_ring(ring)
    scale, output = scale_and_output(q, v, scale, output)
    _decode(
        (initial_state_indices, num_accepted_tokens, initial_state, *ring, q, k, v, a, b, A_log, dt_bias, output),
        (int(bool(null_slot)), scale, bool(use_qk_l2norm)),
    )
    return output


def flush_updates(
    initial_state: Tensor,
    ring: UpdateRing,
    initial_state_indices: Tensor,
    *,
    num_accepted_tokens: Tensor | None = None,
    null_slot: bool = False,
) -> None:
    """Bring these slots' states up to date, and empty their rings. The arguments are those of the deferred decode."""
    arguments.check_ring(ring)
    _flush((initial_state_indices, num_accepted_tokens, initial_state, *ring), (int(bool(null_slot)), False))


def discard_updates(
    initial_state: Tensor, ring: UpdateRing, initial_state_indices: Tensor, *, null_slot: bool = False
) -> None:
    """Empty these slots' rings and leave their states alone, as when a prefill has given a slot to a new request."""
    arguments.check_ring(ring)
    _flush((initial_state_indices, None, initial_state, *ring), (int(bool(null_slot)), True))


def _plan_decode(call: Tensors, options: Options) -> Plan:
    arguments.check_layouts(call)
    need = tensor_core_obstacle(call.q, call.k, call.pool, call.keys, call.updates)
    backend = choose_backend(call.q.device, fastest="triton" if need else "cute")
    if not call.output.numel():
        return do_nothing
    if backend == "reference":
        return lambda *tensors: reference.decode(Tensors(*tensors), options)
    if backend == "triton":
        from kernellib.ops.gdn._deferred import triton_kernels

        return triton_kernels.plan_decode(call, options)
    if need:
        raise ValueError(f"the 'cute' back end needs {need}; use 'triton', which is the default for this call")
    from kernellib.ops.gdn._deferred import cute_kernel

    return cute_kernel.plan(call, options)


def _plan_flush(call: Stored, options: FlushOptions) -> Plan:
    """A flush is rare, so the 'cute' back end shares the Triton kernel."""
    arguments.check_stored(call, TensorChecks())
    backend = choose_backend(call.pool.device, fastest="triton")
    if not len(call.slots) or not call.pool.numel():
        return do_nothing
    if backend == "reference":
        return lambda *tensors: reference.flush(Stored(*tensors), options)
    from kernellib.ops.gdn._deferred import triton_kernels

    return triton_kernels.plan_flush(call, options)


_WRITTEN = ("pool", *UpdateRing._fields)
_decode = Operation("gdn_deferred", Tensors, Options, (*_WRITTEN, "output"), _plan_decode, arguments.check_contents)
_flush = Operation("gdn_flush", Stored, FlushOptions, ("pool", "counts"), _plan_flush, arguments.check_contents)
