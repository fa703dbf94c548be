"""The two forms that vLLM and SGLang call, with vLLM's names and arguments."""

from torch import Tensor

from kernellib.ops._checks import check_is_tensor, check_last_stride
from kernellib.ops.gdn._arguments import SOFTPLUS_LINEAR_FROM, Options
from kernellib.ops.gdn._operation import decode, scale_and_output

SLOTS_NAME = "ssm_state_indices"


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    null_slot: bool = True,
) -> tuple[Tensor, Tensor]:
    """Advance each request's state by one token, in place. Returns `out` and the pool.

    Args:
        mixed_qkv: [B, 2 * H * K + HV * V], bf16 or fp16: each request's q, then its k, then its v.
        a, b: [B, HV], the raw inputs of the decay and of the write gate.
        initial_state: [P, HV, V, K], the pool, whose shape says how `mixed_qkv` is divided.
        out: [B, 1, HV, V].
        ssm_state_indices: [B], int32 or int64.
        null_slot: index 0 is padding, as in vLLM. With False, as in SGLang, only a negative index is.
    """
    for name, tensor, dimensions in (("mixed_qkv", mixed_qkv, 2), ("a", a, 2), ("b", b, 2)):
        _check_dimensions(name, tensor, dimensions)
    _check_dimensions("initial_state", initial_state, 4)
    check_is_tensor(SLOTS_NAME, ssm_state_indices)
    check_is_tensor("out", out)
    q, k, v = _unpack(mixed_qkv, *initial_state.shape[1:])
    scale, out = scale_and_output(q, v, scale, out)
    inputs = (q, k, v, a.unsqueeze(1), b.unsqueeze(1), A_log, dt_bias)
    decode(
        (*inputs, initial_state, ssm_state_indices, None, None, None, out, None, None, None),
        Options(scale, bool(use_qk_l2norm_in_kernel), True, int(bool(null_slot)), SLOTS_NAME),
    )
    return out, initial_state


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: float = 1.0,
    threshold: float = SOFTPLUS_LINEAR_FROM,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    is_kda: bool = False,
    beta_scale: float = 1.0,
    *,
    null_slot: bool = True,
) -> tuple[Tensor, Tensor]:
    """Advance a ragged batch, or verify drafts, in place. Returns the output, in v's shape, and the pool.

    Args:
        a, b: [B, T, HV] or [B * T, HV].
        q, k: [B, T, H, K]. With `cu_seqlens`, B is 1 and T counts the tokens of all N requests. Otherwise N is B.
        v: [B, T, HV, V].
        initial_state: [P, HV, V, K], the pool.
        cu_seqlens: [N + 1], where each request's tokens start. Tokens after the last offset get zeros.
        ssm_state_indices: [N], the slot that a request reads and updates. Or [N, columns]: the state after a request's
            token t goes to the slot in column t.
        num_accepted_tokens: [N]. A request starts from the slot in column `num_accepted_tokens - 1`, not column 0.
        null_slot: index 0 is padding, as in vLLM. With False, as in SGLang, only a negative index is.
        beta, threshold, inplace_final_state, is_kda, beta_scale: any value but the default raises ValueError.
    """
    fixed = {"beta": (beta, 1.0), "threshold": (threshold, SOFTPLUS_LINEAR_FROM), "beta_scale": (beta_scale, 1.0)}
    fixed |= {"inplace_final_state": (inplace_final_state, True), "is_kda": (is_kda, False)}
    for name, (given, supported) in fixed.items():
        if given != supported:
            raise ValueError(f"{name}={given!r} is not supported; expected {supported}")
    if initial_state is None or ssm_state_indices is None:
        raise ValueError(f"initial_state or {SLOTS_NAME} is None; expected a pool, and the requests' slots in it")
    _check_dimensions("v", v, 4)
    check_is_tensor(SLOTS_NAME, ssm_state_indices)
    scale, output = scale_and_output(q, v, scale, None)
    if not v.shape[1]:
        return output, initial_state
    read_slots, token_slots = ssm_state_indices, None
    if ssm_state_indices.ndim == 2 and ssm_state_indices.shape[1]:
        read_slots, token_slots = ssm_state_indices[:, 0], ssm_state_indices
    elif num_accepted_tokens is not None:
        shape = list(ssm_state_indices.shape)
        raise ValueError(f"{SLOTS_NAME} has shape {shape}; with num_accepted_tokens, expected [N, columns]")
    inputs = (q, k, v, _by_request("a", a, v), _by_request("b", b, v), A_log, dt_bias)
    decode(
        (*inputs, initial_state, read_slots, None, token_slots, None, output, None, cu_seqlens, num_accepted_tokens),
        Options(scale, bool(use_qk_l2norm_in_kernel), token_slots is None, int(bool(null_slot)), SLOTS_NAME),
    )
    return output, initial_state


def _check_dimensions(name: str, tensor: Tensor, dimensions: int) -> None:
    check_is_tensor(name, tensor)
    if tensor.ndim != dimensions:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {dimensions} dimensions")


def _unpack(mixed: Tensor, heads: int, value_size: int, key_size: int) -> tuple[Tensor, ...]:
    """Views of q, k and v, each [B, 1, heads, size]."""
    batch, width = mixed.shape
    key_width = (width - heads * value_size) // 2
    if min(key_width, key_size) < 1 or key_width % key_size or 2 * key_width + heads * value_size != width:
        raise ValueError(
            f"mixed_qkv has shape {list(mixed.shape)}; for a pool with HV={heads}, V={value_size} and K={key_size}, "
            f"expected a width of {2 * key_size} * H + {heads * value_size}"
        )
    check_last_stride("mixed_qkv", mixed)
    if value_size == key_size:
        # Models have this shape, for which two calls of torch do the work of seven.
        vectors = mixed.view(batch, 1, width // key_size, key_size)
        return tuple(vectors.split_with_sizes((key_width // key_size, key_width // key_size, heads), 2))
    q, k, v = mixed.unsqueeze(1).split_with_sizes((key_width, key_width, heads * value_size), 2)
    return q.unflatten(2, (-1, key_size)), k.unflatten(2, (-1, key_size)), v.unflatten(2, (heads, value_size))


def _by_request(name: str, gate_input: Tensor, v: Tensor) -> Tensor:
    check_is_tensor(name, gate_input)
    batch, tokens = v.shape[:2]
    is_flat = gate_input.ndim == 2 and len(gate_input) == batch * tokens
    return gate_input.unflatten(0, (batch, tokens)) if is_flat else gate_input
