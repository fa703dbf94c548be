"""Random calls of the gated delta rule, and their comparison with the reference."""

import torch

import kernellib
from kernellib.ops import gdn

# (atol, rtol) by the dtype of a result: fp32 arithmetic in another order, plus one step of the dtype's rounding.
TOLERANCE = {torch.float32: (2e-5, 2e-5), torch.float16: (2e-5, 2**-10), torch.bfloat16: (5e-5, 2**-7)}


def decode(**arguments):
    return gdn.gated_delta_rule_decode_pretranspose(**{"state": None, **arguments})


def make_call(
    slots=(2, 0),
    *,
    tokens=1,
    key_heads=1,
    heads=2,
    sizes=(128, 128),
    pool_slots=5,
    state=torch.float32,
    dtype=torch.bfloat16,
    padding=0,
    device="cpu",
):
    """q, k and v are slices of one tensor, and the pool has `padding` elements after each slot, as in a server."""
    torch.manual_seed(0)
    value_size, key_size = sizes
    batch = len(slots)
    widths = [key_heads * key_size, key_heads * key_size, heads * value_size]
    q, k, v = torch.randn(batch, tokens, sum(widths), device=device).to(dtype).split(widths, dim=-1)
    a, b = torch.randn(2, batch, tokens, heads, device=device).to(dtype)
    slot_elements = heads * value_size * key_size
    pages = torch.randn(pool_slots, slot_elements + padding, device=device).to(state)
    return {
        "q": q.unflatten(-1, (key_heads, key_size)),
        "k": k.unflatten(-1, (key_heads, key_size)),
        "v": v.unflatten(-1, (heads, value_size)),
        "a": a,
        "b": b,
        "A_log": torch.randn(heads, device=device) - 1,
        "dt_bias": torch.randn(heads, device=device),
        "initial_state": pages[:, :slot_elements].unflatten(-1, (heads, value_size, key_size)),
        "initial_state_indices": indices(slots, device),
    }


def indices(values, device="cpu", dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def whole_storage(tensor):
    return tensor.new_empty(0).set_(tensor.untyped_storage())


def duplicate(call):
    """Copies with the same strides, and the same bytes around them."""
    return {
        name: whole_storage(value).clone().as_strided(value.shape, value.stride(), value.storage_offset())
        if isinstance(value, torch.Tensor)
        else value
        for name, value in call.items()
    }


def assert_close(actual, expected):
    atol, rtol = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.float().cpu(), expected.float().cpu(), atol=atol, rtol=rtol, equal_nan=True)


def assert_matches_reference(backend, call, function=decode):
    """Compares whole storages, and what the reference leaves alone must keep its bits."""
    before, expected = duplicate(call), duplicate(call)
    with kernellib.backend("reference"):
        expected_output, _ = function(**expected)
    with kernellib.backend(backend):
        output, _ = function(**call)
    assert_close(output, expected_output)
    for name in ("state", "initial_state", "intermediate_states_buffer", "output"):
        if call.get(name) is not None:
            got, wanted, old = (whole_storage(each[name]) for each in (call, expected, before))
            assert_close(got, wanted)
            if got.dtype == torch.float32 and got.numel():
                # An fp32 update leaves about one element in a million as it was, and kernels may differ on those.
                assert ((got != old) & (wanted == old)).sum() <= 1e-5 * (wanted != old).sum()
