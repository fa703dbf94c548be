from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernellib
from kernellib.ops import gdn
from tests.ops.backends import every_backend, every_kernel
from tests.ops.gdn.calls import (
    assert_close,
    assert_matches_reference,
    decode,
    duplicate,
    indices,
    make_call,
    whole_storage,
)

both_states = pytest.mark.parametrize("state", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])


@every_backend
@both_states
@pytest.mark.parametrize("name", ["t1", "t1_nol2", "t3"])
def test_upstream_golden_data(backend, device, state, name):
    with np.load(Path(__file__).parent / "golden" / f"gdn_decode_{name}.npz") as file:
        golden = {key: torch.from_numpy(file[key]).to(device) for key in file}
    call = {key: golden[key].bfloat16() for key in "qkvab"} | {key: golden[key] for key in ("A_log", "dt_bias")}
    call |= {"scale": golden["scale"].item(), "use_qk_l2norm": golden["use_qk_l2norm"].item()}
    buffers = [None]
    if "intermediate_rows" in golden:
        buffers.append(torch.zeros(2, 3, 4, 128, 128, dtype=state, device=device))
    for buffer in buffers:
        states, output = (golden["state_x64"] / 64).to(state), torch.full_like(golden["output"], torch.nan)
        with kernellib.backend(backend):
            returned = decode(**call, state=states, output=output, intermediate_states_buffer=buffer)
        assert returned[0] is output
        assert returned[1] is states
        torch.testing.assert_close(output, golden["output"], atol=2e-6, rtol=1e-5)
        assert_close(states[:, :, ::16], golden["new_state_rows"])
        if buffer is not None:
            assert_close(buffer[:, :, :, ::32], golden["intermediate_rows"])


@every_kernel
@both_states
@pytest.mark.parametrize("heads", [16, 32, 48, 64])
def test_model_shapes_in_a_padded_pool(backend, device, state, heads):
    call = make_call(
        (2, 0)[: 1 + (device == "cuda")], key_heads=16, heads=heads, state=state, padding=16384, device=device
    )
    assert_matches_reference(backend, call)


@every_kernel
@both_states
# 4 fills a round of token preparation, and 5 starts another. 8 fills the tensor-core kernel, and 9 is too many for it.
@pytest.mark.parametrize("tokens", [2, 3, 4, 5, 8, 9])
def test_several_tokens(backend, device, state, tokens):
    call = make_call((2, -1, 0, 7, 1), tokens=tokens, state=state, device=device)
    assert_matches_reference(backend, call | {"output_state_indices": indices([3, 2, -1, 0, 1], device)})
    assert_matches_reference(backend, call | {"disable_state_update": True})
    buffer = torch.randn(6, tokens + 2, 2, 128, 128, device=device).to(state)
    assert_matches_reference(backend, call | {"intermediate_states_buffer": buffer[:, : tokens + 1]})


@pytest.mark.gpu
@both_states
@pytest.mark.parametrize(("batch", "tokens"), [(40, 1), (9, 6), (40, 7)])
@pytest.mark.parametrize("normalise", [True, False])
def test_large_batches_on_tensor_cores(state, batch, tokens, normalise):
    call = make_call(
        range(-1, batch), tokens=tokens, key_heads=16, heads=32, pool_slots=batch, state=state, device="cuda"
    )
    call["k"] /= 12
    assert_matches_reference("cute", call | {"use_qk_l2norm": normalise})


@every_backend
@both_states
@pytest.mark.parametrize("tokens", [1, 3])
def test_indices_outside_the_pool_touch_nothing(backend, device, state, tokens):
    # 2**32 + 1 would be slot 1 to a kernel that narrows its indices.
    reads, writes = [-1, -(2**40), 5, 2**32 + 1, 0, 3, 4], [1, 1, 1, 1, 2**32 + 1, 5, -1]
    call = make_call(reads[:1] * 7, tokens=tokens, state=state, padding=8, device=device)
    call["initial_state_indices"] = indices(reads, device, torch.int64)
    before = whole_storage(call["initial_state"]).clone()
    with kernellib.backend(backend):
        output, pool = decode(**call, output_state_indices=indices(writes, device, torch.int64))
    assert torch.equal(whole_storage(pool), before)
    assert (output[:2] == 0).all()
    assert output[2:6].isnan().all()
    assert output[6].isfinite().all()
    assert output[6].any()


@every_backend
@both_states
def test_token_slots_get_what_the_buffer_would(backend, device, state):
    call = make_call((0, 1), tokens=3, pool_slots=7, state=state, device=device)
    buffer = torch.empty(2, 3, 2, 128, 128, dtype=state, device=device)
    before = call["initial_state"].clone()
    with kernellib.backend(backend):
        expected, pool = gdn.gated_delta_rule_mtp(**call, intermediate_states_buffer=buffer)
        assert torch.equal(pool, before), "by default the pool is left alone"
        slots = indices([[0, 4, 2], [-1, 7, 5]], device)
        output, pool = gdn.gated_delta_rule_mtp(**call, ssm_state_indices=slots, disable_state_update=False)
    assert_close(pool[[0, 4, 2, 5]], buffer.flatten(0, 1)[[0, 1, 2, 5]])
    assert torch.equal(pool[[1, 3, 6]], before[[1, 3, 6]])
    expected[1, 1] = torch.nan
    assert_close(output, expected)


@every_kernel
@both_states
@pytest.mark.parametrize("tokens", [1, 2])
def test_misaligned_and_transposed_views(backend, device, state, tokens):
    call = make_call(tokens=tokens, state=state, dtype=torch.float16, padding=3, device=device)
    call["initial_state"] = call["initial_state"][1:].transpose(1, 2).contiguous().transpose(1, 2)
    assert_matches_reference(backend, call)
    call = make_call(tokens=tokens, state=state, padding=3, device=device)
    call["initial_state"] = call["initial_state"][1:]
    call["k"] = call["k"].repeat_interleave(2, dim=-1)[..., 1::2]
    call["a"] = call["a"][:1].expand(2, -1, -1)
    call["A_log"] = torch.nn.Parameter(call["A_log"])
    call["dt_bias"] = call["dt_bias"].bfloat16()
    call["initial_state_indices"] = indices([[2, 9], [0, 9]], device)[:, 0]
    call["output"] = torch.zeros(128, 2, tokens, 3, device=device).permute(3, 2, 1, 0)[:2]
    assert_matches_reference(backend, call)


@every_kernel
@both_states
@pytest.mark.parametrize("tokens", [1, 4])
def test_extreme_gates_and_a_zero_key(backend, device, state, tokens):
    call = make_call((0, 1, 2, 3), tokens=tokens, state=state, device=device)
    call["A_log"][1] = 9.0  # A large rate magnifies any error in the softplus of a very negative number.
    for request, (a, b) in enumerate([(1000.0, -200.0), (-12.0, 200.0), (20.5, 0.0), (-200.0, 3.0)]):
        call["a"][request], call["b"][request] = a, b
    call["k"][3] = 0
    assert_matches_reference(backend, call)
    assert call["initial_state"].isfinite().all()


@every_backend
def test_empty_batch_and_empty_pool(backend, device):
    with kernellib.backend(backend):
        assert decode(**make_call((), device=device))[0].shape == (0, 1, 2, 128)
        assert not decode(**make_call((-1, -1), pool_slots=0, device=device))[0].any()


@every_backend
def test_direct_mode_is_a_pool_in_order(backend, device):
    pooled = make_call((0, 1), pool_slots=2, padding=64, device=device)
    direct = duplicate(pooled)
    direct["state"] = direct.pop("initial_state")
    del direct["initial_state_indices"]
    with kernellib.backend(backend):
        for got, expected in zip(decode(**direct), decode(**pooled), strict=True):
            assert torch.equal(got, expected)


@pytest.mark.parametrize(("device", "examples"), [("cpu", 60), pytest.param("cuda", 6, marks=pytest.mark.gpu)])
def test_any_shape_and_stride(device, examples):
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        slots = data.draw(st.lists(st.integers(-2, 6), min_size=1, max_size=3, unique=True))
        key_heads, tokens = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 3))
        call = make_call(
            slots,
            tokens=tokens,
            key_heads=key_heads,
            heads=key_heads * data.draw(st.integers(1, 3)),
            sizes=(data.draw(st.integers(1, 70)), data.draw(st.integers(1, 70))),
            state=data.draw(st.sampled_from([torch.float32, torch.bfloat16])),
            dtype=data.draw(st.sampled_from([torch.float16, torch.bfloat16])),
            padding=data.draw(st.integers(0, 9)),
            device=device,
        )
        for name in data.draw(st.sets(st.sampled_from("qkvab"))):
            order = data.draw(st.permutations(range(call[name].ndim)))
            call[name] = call[name].permute(order).contiguous().permute(np.argsort(order).tolist())
        if tokens > 1 and data.draw(st.booleans()):
            pool = call["initial_state"]
            call["intermediate_states_buffer"] = pool.new_ones(3, 4, *pool.shape[1:3], 71)[..., : pool.shape[3]]
        assert_matches_reference("triton", call)

    check()
