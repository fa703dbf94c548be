"""Cases of the public GDN function, for the stepper, the pictures, the auditor and the check."""

from functools import partial

import torch
from torch import Tensor

from kernellib.ops import gdn


def by_hand() -> tuple[Tensor, Tensor]:
    """One head with a 3 x 2 state. With all of the gates' inputs at 0, both alpha and beta are one half."""
    state = torch.tensor([[[[10.0, 0.0], [0.0, 10.0], [10.0, 10.0]]]], device="cuda")
    k = torch.tensor([[[[3.0, 4.0]]]], dtype=torch.bfloat16, device="cuda")
    v = torch.tensor([[[[5.0, 4.0, 3.0]]]], dtype=torch.bfloat16, device="cuda")
    a, b = torch.zeros(2, 1, 1, 1, device="cuda")
    a_log, dt_bias = torch.zeros(2, 1, device="cuda")
    return gdn.gated_delta_rule_decode_pretranspose(k, k, v, state, a_log, a, dt_bias, b, scale=1.0)


def decode(
    slots: int,
    batch: int = 2,
    tokens: int = 1,
    heads: int = 2,
    rows: int = 128,
    columns: int = 128,
    dtype: str = "float32",
    padding_heads: int = 1,
) -> tuple[Tensor, Tensor]:
    """Request 0 has the pool's last slot, request 1 the slot before it, and so on. Requests left over are padding."""
    per_token = partial(torch.randn, batch, tokens, dtype=torch.bfloat16, device="cuda")
    q, k, v = per_token(heads // 2, columns), per_token(heads // 2, columns), per_token(heads, rows)
    a, b = per_token(heads), per_token(heads)
    a_log, dt_bias = torch.rand(heads, device="cuda").log(), torch.randn(heads, device="cuda")
    memory = torch.zeros(slots, heads + padding_heads, rows, columns, dtype=getattr(torch, dtype), device="cuda")
    pool = memory[:, :heads]
    pool[-batch:].normal_()
    indices = torch.tensor([slots - 1 - request for request in range(batch)], dtype=torch.int32, device="cuda")
    return gdn.gated_delta_rule_decode_pretranspose(
        q, k, v, None, a_log, a, dt_bias, b, initial_state=pool, initial_state_indices=indices
    )


def deferred(
    entries: int | None, slots: int = 1, heads: int = 2, rows: int = 128, columns: int = 128, dtype: str = "float32"
) -> tuple[Tensor, ...]:
    """One token for the pool's last slot, whose ring has so many entries. With None, the counts are left unwritten."""
    per_token = partial(torch.randn, 1, 1, dtype=torch.bfloat16, device="cuda")
    q, k, v = per_token(heads // 2, columns), per_token(heads // 2, columns), per_token(heads, rows)
    a_log, dt_bias = torch.zeros(2, heads, device="cuda")
    pool = torch.zeros(slots, heads, rows, columns, dtype=getattr(torch, dtype), device="cuda")
    ring = gdn.UpdateRing.for_pool(pool)
    for part in (pool, ring.keys, ring.updates, ring.decays):
        part[-1].uniform_()
    counts = torch.tensor([entries or 0, 0], dtype=torch.int32, device="cuda").repeat(slots, heads, 1)
    ring = ring._replace(counts=torch.empty_like(counts) if entries is None else counts)
    slot = torch.tensor([slots - 1], device="cuda")
    gate_inputs = (a_log, per_token(heads), dt_bias, per_token(heads))
    return gdn.gated_delta_rule_decode_deferred(q, k, v, pool, ring, slot, *gate_inputs), pool, *ring


def one_call_for_each_kernel(heads: int, padding_heads: int) -> None:
    """On a GPU, these calls get the token-by-token kernel with two of its tiles, and then the tensor-core kernel."""
    for dtype, tokens in (("float32", 1), ("bfloat16", 1), ("bfloat16", 3)):
        decode(slots=4, batch=4, tokens=tokens, heads=heads, dtype=dtype, padding_heads=padding_heads)
