"""FlashInfer's two functions."""

from torch import Tensor

from kernellib.ops._checks import check_is_tensor
from kernellib.ops.gdn._arguments import Options
from kernellib.ops.gdn._operation import decode, scale_and_output


def gated_delta_rule_decode_pretranspose(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    use_qk_l2norm: bool = True,
    initial_state: Tensor | None = None,
    initial_state_indices: Tensor | None = None,
    output_state_indices: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    disable_state_update: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Advance each request's state by T tokens, in place. Returns the output and the state or pool that was passed.

    Args:
        q, k: [B, T, H, K], bf16 or fp16.
        v: [B, T, HV, V], bf16 or fp16. HV is a multiple of H.
        state: [B, HV, V, K], fp32, bf16 or fp16, last stride 1. None in pool mode.
        A_log, dt_bias: [HV], the decay's parameters. `A_log` is fp32.
        a, b: [B, T, HV], the raw inputs of the decay and of the write gate.
        scale: multiplies the output; K ** -0.5 by default.
        output: [B, T, HV, V]; allocated in q's dtype by default.
        initial_state: [P, HV, V, K], a pool with any strides but a last one of 1.
        initial_state_indices: [B], int32 or int64, the slot to read. A negative one gives zeros, one past the end
            gives NaN, and neither touches any state.
        output_state_indices: [B], the slot to write; the read slot by default. A negative one writes nothing.
        intermediate_states_buffer: [>= B, >= T, HV, V, K]; entry [n, t] gets the state after token t. T > 1 only.
        disable_state_update: leave the state alone. T > 1 only.
        backend: upstream's switch, of which "auto" and "flashinfer" are accepted. See `kernellib.backend` for ours.
    """
    if backend not in ("auto", "flashinfer"):
        raise ValueError(f"backend={backend!r} is not supported; pass 'auto', and choose with kernellib.backend(...)")
    pool = state if initial_state is None else initial_state
    if pool is None or (state is not None and initial_state is not None):
        raise ValueError(f"state and initial_state are both {'None' if pool is None else 'given'}; expected just one")
    if (initial_state is None) != (initial_state_indices is None):
        raise ValueError("only one of initial_state and initial_state_indices is given; expected both or neither")
    if output_state_indices is not None and initial_state is None:
        raise ValueError("output_state_indices is given with state; it needs a pool, passed as initial_state")
    if (disable_state_update or intermediate_states_buffer is not None) and _is_one_token(q):
        name = "disable_state_update" if disable_state_update else "intermediate_states_buffer"
        raise ValueError(f"{name} is given with T=1; it needs T > 1")
    scale, output = scale_and_output(q, v, scale, output)
    slots = (initial_state_indices, None if disable_state_update else output_state_indices, None)
    decode(
        (q, k, v, a, b, A_log, dt_bias, pool, *slots, intermediate_states_buffer, output, None, None, None),
        Options(scale, bool(use_qk_l2norm), not disable_state_update),
    )
    return output, pool


def gated_delta_rule_mtp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    b: Tensor,
    scale: float | None = None,
    output: Tensor | None = None,
    intermediate_states_buffer: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    disable_state_update: bool | None = None,
    use_qk_l2norm: bool = True,
    output_state_indices: Tensor | None = None,
    cache_replayssm: bool = False,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    verify_parents: Tensor | None = None,
    *,
    intermediate_state_indices: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Several tokens against a pool, for speculative decoding. As `gated_delta_rule_decode_pretranspose`, except:

    Args:
        disable_state_update: None means True, as upstream, so pass False to have the pool updated.
        ssm_state_indices: [B, T], T > 1; the slot that gets the state after each token, in place of the final write.
            It excludes the buffer and needs `disable_state_update=False`.
        cache_replayssm, replayssm_*, verify_parents: upstream's Blackwell options, which raise ValueError.
        intermediate_state_indices: [B], the row of the buffer for each request, as SGLang passes it; n by default.
    """
    replay = (replayssm_rawv, replayssm_rawk, replayssm_g, replayssm_beta, verify_parents)
    if cache_replayssm or any(option is not None for option in replay):
        raise ValueError("cache_replayssm, replayssm_* and verify_parents are not supported; leave them unset")
    check_is_tensor("initial_state_indices", initial_state_indices)
    if intermediate_state_indices is not None and intermediate_states_buffer is None:
        raise ValueError("intermediate_state_indices is given without intermediate_states_buffer; it needs one")
    updates = disable_state_update is not None and not disable_state_update
    if ssm_state_indices is not None:
        if intermediate_states_buffer is not None:
            raise ValueError("ssm_state_indices and intermediate_states_buffer are both given; expected just one")
        if not updates:
            raise ValueError(f"ssm_state_indices is given with {disable_state_update=}; it needs False")
        if _is_one_token(q):
            raise ValueError("ssm_state_indices is given with T=1; it needs T > 1")
    scale, output = scale_and_output(q, v, scale, output)
    write_back = updates and ssm_state_indices is None
    slots = (initial_state_indices, output_state_indices if write_back else None, ssm_state_indices)
    results = (intermediate_states_buffer, output, intermediate_state_indices)
    decode(
        (q, k, v, a, b, A_log, dt_bias, initial_state, *slots, *results, None, None),
        Options(scale, bool(use_qk_l2norm), write_back),
    )
    return output, initial_state


def _is_one_token(q: Tensor) -> bool:
    check_is_tensor("q", q)
    return q.ndim == 4 and q.shape[1] == 1
