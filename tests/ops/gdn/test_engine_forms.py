"""The forms that vLLM and SGLang call, against FlashInfer's form with one request at a time."""

import pytest
import torch

import kernellib
from kernellib.ops import gdn
from tests.ops.backends import every_backend
from tests.ops.gdn.calls import assert_close, decode, duplicate, indices, make_call

every_state = pytest.mark.parametrize("state", [torch.float32, torch.bfloat16, torch.float16], ids=str)
PER_TOKEN = ("q", "k", "v", "a", "b")


def packed(call, **options):
    mixed = torch.cat([call[name].flatten(1) for name in ("q", "k", "v", "a")], dim=1)[:, : -call["a"].shape[2]]
    gates = (call["a"][:, 0], call["b"][:, 0], call["A_log"], call["dt_bias"])
    out, scale = torch.full_like(call["v"], 7.0), call["q"].shape[-1] ** -0.5
    pool, slots = call["initial_state"], call["initial_state_indices"]
    return gdn.fused_recurrent_gated_delta_rule_packed_decode(mixed, *gates, scale, pool, out, slots, True, **options)


def update(call, slots, starts=None, **options):
    device = call["q"].device
    return gdn.fused_sigmoid_gating_delta_rule_update(
        **{name: call[name] for name in ("A_log", "dt_bias", "q", "k", "v", "initial_state")},
        **{name: call[name].flatten(0, 1) for name in "ab"},
        ssm_state_indices=indices(slots, device),
        cu_seqlens=starts and indices(starts, device),
        **{"use_qk_l2norm_in_kernel": True} | options,
    )


def alone(call, tokens, slot):
    """The outputs and the states of one request of a ragged batch, which has these tokens and starts from this slot."""
    own = call | {name: call[name][:, tokens.start : tokens.stop] for name in PER_TOKEN}
    states = call["initial_state"].new_empty(1, len(tokens), *call["initial_state"].shape[1:])
    own["initial_state_indices"] = indices([slot], states.device)
    with kernellib.backend("reference"):
        return gdn.gated_delta_rule_mtp(**own, intermediate_states_buffer=states)[0][0], states[0]


@every_backend
@every_state
@pytest.mark.parametrize("null_slot", [True, False])
def test_packed_decode(backend, device, state, null_slot):
    call = make_call((3, 0, -1, 1, 9), key_heads=2, heads=4, state=state, padding=64, device=device)
    expected = duplicate(call) | {"initial_state_indices": indices((3, -int(null_slot), -1, 1, 9), device)}
    with kernellib.backend("reference"):
        expected_output, expected_pool = decode(**expected)
    with kernellib.backend(backend):
        output, pool = packed(call, null_slot=null_slot)
    assert pool is call["initial_state"]
    assert_close(output, expected_output)
    assert_close(pool, expected_pool)
    assert output[1].any() != null_slot


def test_packed_decode_with_keys_and_values_of_different_sizes():
    call = make_call(key_heads=2, heads=4, sizes=(24, 16))
    expected, _ = decode(**duplicate(call))
    assert_close(packed(call, null_slot=False)[0], expected)


@every_backend
@every_state
def test_a_ragged_batch(backend, device, state):
    """An empty request may name a slot that another uses, and the last three tokens belong to nobody."""
    call = make_call((0,), tokens=14, pool_slots=6, state=state, device=device)
    starts, slots = [0, 1, 7, 7, 9, 11, 11], [2, 5, 5, 0, 1, 0]
    expected, expected_pool = torch.zeros_like(call["v"][0]), call["initial_state"].clone()
    for n in (0, 1, 4):
        expected[starts[n] : starts[n + 1]], states = alone(call, range(*starts[n : n + 2]), slots[n])
        expected_pool[slots[n]] = states[-1]
    with kernellib.backend(backend), kernellib.checked():
        output, pool = update(call, slots, starts)
    assert_close(output[0], expected)
    assert_close(pool, expected_pool)


@every_backend
@every_state
def test_drafts_start_from_the_last_accepted_token(backend, device, state):
    call = make_call((0,), tokens=8, pool_slots=10, state=state, device=device)
    starts, slots, accepted = [0, 3, 5, 8, 8], [[1, 2, 3], [4, 5, 6], [7, 0, 9], [0, 0, 0]], [3, 1, 1, 1]
    expected, expected_pool = [], call["initial_state"].clone()
    for n in range(3):
        output, states = alone(call, range(*starts[n : n + 2]), slots[n][accepted[n] - 1])
        expected.append(output)
        for slot, each in zip(slots[n], states, strict=False):
            expected_pool[slot] = each if slot else expected_pool[0]
    with kernellib.backend(backend), kernellib.checked():
        output, pool = update(call, slots, starts, num_accepted_tokens=indices(accepted, device))
    assert_close(output[0], torch.cat(expected))
    assert_close(pool, expected_pool)


@every_backend
def test_counts_and_offsets_out_of_range_touch_nothing_else(backend, device):
    call = make_call((0,), tokens=6, pool_slots=7, device=device)
    before, accepted = call["initial_state"].clone(), indices([0, 2**32 + 1, 1], device, torch.int64)
    with kernellib.backend(backend):
        output, pool = update(call, [[1, 2], [3, 4], [5, 6]], [-5, 1, 3, 2**30], num_accepted_tokens=accepted)
    assert not output[0, 0].any()
    assert output[0].isnan().flatten(1).all(1).tolist() == [False, True, True, False, False, True]
    assert (pool != before).flatten(1).any(1).tolist() == [False] * 5 + [True] * 2


@every_backend
def test_a_batch_without_offsets(backend, device):
    call = make_call((2, 1), tokens=3, device=device)
    with kernellib.backend("reference"):
        expected = decode(**duplicate(call))
    with kernellib.backend(backend):
        for got, wanted in zip(update(call, [2, 1]), expected, strict=True):
            assert_close(got, wanted)


@every_backend
def test_rows_of_the_buffer_can_be_chosen(backend, device):
    call = make_call((0, 1, 2), tokens=2, device=device)
    in_order, chosen = torch.zeros(2, 3, 2, 2, 128, 128, device=device)
    with kernellib.backend(backend):
        expected, _ = gdn.gated_delta_rule_mtp(**call, intermediate_states_buffer=in_order)
        rows = indices([1, -1, 2], device)
        output, _ = gdn.gated_delta_rule_mtp(
            **call, intermediate_states_buffer=chosen[:2], intermediate_state_indices=rows
        )
    expected[2] = torch.nan
    assert_close(output, expected)
    assert torch.equal(chosen[1], in_order[0])
    assert not chosen[::2].any()


@pytest.mark.parametrize(
    ("slots", "starts", "options", "message"),
    [
        ([1, 2], [0, 2, 4], {"is_kda": True}, "is_kda=True is not supported"),
        ([1, 2], [0, 2, 4], {"beta_scale": 2.0}, "beta_scale=2.0 is not supported"),
        ([1, 2], [0, 2, 4], {"inplace_final_state": False}, "inplace_final_state=False is not supported"),
        ([1, 2], [0, 4], {}, r"ssm_state_indices has shape \[2\]; expected \[N=1\]"),
        ([1, 2], [0, 2, 4], {"num_accepted_tokens": indices([1, 1])}, r"expected \[N, columns\]"),
        ([1, 2], [0, 3, 2], {}, "expected offsets that rise from 0 to at most 4"),
        ([1, 1], [0, 2, 4], {}, "sends requests 0 and 1 to slot 1"),
        ([[1], [2]], [0, 2, 4], {}, "a request has 2 tokens; ssm_state_indices has slots for 1"),
        ([[1, 2], [3, 4]], [0, 2, 4], {"num_accepted_tokens": indices([1, 3])}, "expected at most 2"),
    ],
)
def test_bad_arguments_change_nothing(slots, starts, options, message):
    call = make_call((0,), tokens=4)
    before = call["initial_state"].clone()
    with kernellib.checked(), pytest.raises(ValueError, match=message):
        update(call, slots, starts, **options)
    assert torch.equal(call["initial_state"], before)


def test_a_packed_row_of_the_wrong_width_is_refused():
    call = make_call()
    with pytest.raises(ValueError, match=r"expected a width of 256 \* H \+ 256"):
        packed(call | {"q": call["q"][..., :64]})
