"""Slots on both sides of 2**31 and 2**32 elements. On a CPU the pools are address space only."""

import pytest
import torch

import kernellib
from kernellib.incidents.gdn.overflow import allocate
from kernellib.incidents.gdn.pool import Pool
from tests.ops.backends import every_kernel
from tests.ops.gdn.calls import assert_close, decode, indices, make_call

PADDED_FP32, PACKED_BF16 = Pool(32, "float32", padding_heads=1), Pool(32, "bfloat16")
SENTINEL = 0.25
past_the_limit = pytest.mark.parametrize(
    ("pool", "slot"),
    [*((PADDED_FP32, slot) for slot in (3971, 3972, 7944, 8191)), *((PACKED_BF16, slot) for slot in (4096, 4196))],
    ids=lambda value: getattr(value, "dtype", value),
)


def large_pool(pool, slots, device):
    memory = allocate(slots * pool.slot_stride, getattr(torch, pool.dtype), device)
    if device == "cuda":
        memory.fill_(SENTINEL)
    return memory, memory.as_strided(pool.shape(slots), pool.strides)


def assert_nothing_else_changed(memory, *used):
    if memory.is_cuda:
        for view in used:
            view.fill_(SENTINEL)
        assert [extreme.item() for extreme in memory.aminmax()] == [SENTINEL, SENTINEL]


@pytest.fixture(autouse=True)
def _room(device):
    if device == "cuda" and torch.cuda.get_device_properties(0).total_memory < 20e9:
        pytest.skip("needs a CUDA device with 20 GB")
    yield
    torch.cuda.empty_cache()


@every_kernel
@past_the_limit
def test_reads_and_writes(backend, device, pool, slot):
    memory, states = large_pool(pool, slot + 1, device)
    # In place, then reading alone, then writing alone. With a bf16 state, two tokens reach the tensor-core kernel.
    for tokens, read, write in [(1, slot, slot), (2, slot, 1), (2, 1, slot)]:
        call = make_call([0], tokens=tokens, key_heads=16, heads=32, pool_slots=1, state=states.dtype, device=device)
        states[write] = 0
        states[read] = call["initial_state"][0]
        with kernellib.backend("reference"):
            expected_output, expected_state = decode(**call)
        call |= {"initial_state": states, "initial_state_indices": indices([read], device)}
        with kernellib.backend(backend):
            output, _ = decode(**call, output_state_indices=indices([write], device))
        assert_close(output, expected_output)
        assert_close(states[write], expected_state[0])
    assert_nothing_else_changed(memory, states[slot], states[1])


@every_kernel
@past_the_limit
def test_intermediate_buffer(backend, device, pool, slot):
    """The second request's second step lies where `slot` would."""
    memory, states = large_pool(pool, slot + 1, device)
    buffer = memory.as_strided((2, 2, *states.shape[1:]), ((slot - 1) * pool.slot_stride, *pool.strides))
    call = make_call((1, 0), tokens=2, key_heads=16, heads=32, pool_slots=2, state=states.dtype, device=device)
    expected = states.new_empty(buffer.shape)
    for name, steps in [("reference", expected), (backend, buffer)]:
        with kernellib.backend(name):
            decode(**call, intermediate_states_buffer=steps, disable_state_update=True)
    assert_close(buffer, expected)
    assert_close(states[slot], expected[1, 1])
    assert_nothing_else_changed(memory, buffer)
