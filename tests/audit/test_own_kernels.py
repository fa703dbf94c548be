"""Every kernel that we ship is proved clean at production sizes, through its public function."""

import pytest
import torch

import kernellib
from kernellib.incidents.gdn import cases as gdn_cases
from kernellib.incidents.gdn.overflow import token
from kernellib.ops import gdn, turboquant
from kernellib.survey.field import own_cases

PADDED = {"heads": 32, "padding_heads": 1}
# 130 GB of fp32 states.
SLOTS = 60_000


def test_the_cute_twin_with_32_bit_offsets_is_caught(run_case):
    run = run_case(lambda: gdn_cases.one_slot(7943, index_bits=32, backend="cute", **PADDED), "fault")
    assert (run.findings[0].kind, run.findings[0].kernel) == ("overflow", "GdnDecode.kernel")


# These reach each tile of the CuTe DSL kernel, and the tensor-core kernel with each state and each room for tokens.
@pytest.mark.parametrize(
    ("backend", "batch", "tokens", "dtype"),
    [
        ("triton", 256, 1, "float32"),
        ("triton", 256, 4, "bfloat16"),
        ("cute", 1, 1, "float32"),
        ("cute", 256, 1, "float32"),
        ("cute", 256, 1, "bfloat16"),
        ("cute", 256, 4, "float32"),
        ("cute", 256, 7, "bfloat16"),
    ],
)
def test_gdn_decode(run_case, backend, batch, tokens, dtype):
    run_case(lambda: gdn_cases.any_slot(SLOTS, batch, tokens, backend, dtype=dtype, **PADDED))


@pytest.mark.parametrize(
    ("form", "backend", "tokens", "dtype"),
    [
        ("deferred", "cute", 1, "bfloat16"),
        ("deferred", "cute", 8, "float32"),
        ("deferred", "triton", 2, "float32"),
        ("ragged", "cute", 3, "bfloat16"),
        ("ragged", "triton", 3, "bfloat16"),
    ],
)
def test_gdn_with_any_counts(run_case, form, backend, tokens, dtype):
    run_case(lambda: own_cases.gdn_tokens(SLOTS, tokens, dtype, form, backend))


def any_slot(*shape):
    return torch.randint(-1, SLOTS + 1, shape, dtype=torch.int32, device="cuda")


@pytest.mark.parametrize("backend", ["triton", "cute"])
@pytest.mark.parametrize("keeps_steps_in", ["buffer", "pool"])
def test_gdn_speculative_decode(run_case, backend, keeps_steps_in):
    def case(batch=1024, tokens=8):
        inputs = {
            name: it.repeat(batch, tokens, *[1] * (it.ndim - 2)) if it.ndim > 1 else it
            for name, it in token(32, "cuda").items()
        }
        if keeps_steps_in == "buffer":
            inputs["intermediate_states_buffer"] = torch.empty(batch, tokens, 32, 128, 128, device="cuda")
        else:
            inputs |= {"ssm_state_indices": any_slot(batch, tokens), "disable_state_update": False}
        pool = torch.empty(SLOTS, 32, 128, 128, device="cuda")
        with kernellib.backend(backend):
            gdn.gated_delta_rule_mtp(**inputs, initial_state=pool, initial_state_indices=any_slot(batch))

    run_case(case)


# With one KV head, the slots are only 2-byte aligned, and Triton loads them differently. The CuTe DSL kernel copies
# whole pages with 8 KV heads, and a part of each row with 16. With 2, a warp has two octets of query heads.
@pytest.mark.parametrize(
    ("backend", "preset", "kv_heads"),
    [
        *(("triton", preset, 8) for preset in ("k8v4", "4bit_nc", "k3v4_nc", "3bit_nc")),
        ("triton", "4bit_nc", 1),
        ("cute", "4bit_nc", 8),
        ("cute", "3bit_nc", 16),
        ("cute", "k3v4_nc", 2),
    ],
)
def test_turboquant_with_a_100_gb_cache(run_case, backend, preset, kv_heads):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="cuda")

    def case(tokens=65_536, requests=64, block_size=16):
        codec = turboquant.TurboQuant(preset, device="cuda")
        cache = codec.new_cache(10**11 // (block_size * kv_heads * codec.slot_size), block_size, kv_heads)
        # An uninitialised index stands for every value that its type can hold.
        slots, key = empty(tokens, dtype=torch.int64), empty(tokens, kv_heads, 128)
        table, lengths = empty(requests, 8192, dtype=torch.int32), empty(requests, dtype=torch.int32)
        with kernellib.backend(backend):
            codec.store(key, torch.empty_like(key), cache, slots)
            codec.decode(empty(requests, 32, 128), cache, table, lengths)

    # A pipeline needs known lengths, which the next test gives.
    assert len(run_case(case, skip=("race", "uninitialised") * (backend == "cute")).launches) >= 2


# With 3 KV heads, several blocks leave a part for each head, and so every request is merged.
@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (9, 3), (64, 4)])
def test_turboquant_on_hopper_under_every_check(run_case, heads, kv_heads):
    assert len(run_case(lambda: own_cases.turboquant_cache(1_000_000, heads, kv_heads, known=True)).launches) == 4
