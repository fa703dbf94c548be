"""The library's kernels, stepped with the GPU's tiling, against their references."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import kernellib
from kernellib import stepping, workbench
from kernellib.ops import gdn
from tests.stepping import families

# Each case, the launch that writes its results, and how near they are to the reference's.
LAST_WRITERS = [
    (families.gdn_decode, "gdn_decode_kernel", 1e-3),
    (families.routing, "moe_topk_kernel", 1e-6),
    (families.quantise, "fp4_quantize_kernel", 0),
    (families.renormalise, "rewrite_kernel", 1e-6),
    (families.turboquant_decode, "merge_splits_kernel", 2e-2),
    (families.paged_decode, "paged_decode_kernel", 2e-3),
]


def reference(case):
    with stepping.interpreted() as run, kernellib.backend("reference"):
        results = case()
    assert run.launches == []
    return results


@pytest.mark.parametrize(("case", "kernel", "tolerance"), LAST_WRITERS)
def test_a_recorded_program_stores_what_the_reference_computes(case, kernel, tolerance):
    recording = stepping.record(case, kernel)
    assert recording.faults == []
    for name, expected in reference(case).items():
        store = recording.access(name, "store")
        live = store.states == "live"
        assert live.any()
        elements = (expected.float() if expected.is_floating_point() else expected).flatten().numpy()
        # FP4's codes are stored as words of several bytes.
        wanted = elements[store.offsets[live][:, None] + np.arange(store.width)]
        wanted = wanted.view(store.values.dtype) if store.width > 1 else wanted
        np.testing.assert_allclose(store.values[live], wanted.ravel(), rtol=0, atol=tolerance)


def test_the_variables_of_gdn_follow_the_delta_rule():
    recording = stepping.record(families.gdn_decode, program=3)
    loaded, decayed, updated = recording.values("state")
    np.testing.assert_array_equal(loaded, families.on_cpu(3, 1, 128, 128, dtype=torch.float32)[2, 0, 24:32])
    key = families.on_cpu(3, 1, 1, 1, 128)[1].flatten().float()
    np.testing.assert_allclose(recording.value("k"), key / key.norm(), atol=1e-6)
    np.testing.assert_allclose(updated - decayed, np.outer(recording.value("correction"), key / key.norm()), atol=1e-6)
    np.testing.assert_allclose(updated, reference(families.gdn_decode)["pool_ptr"][2, 0, 24:32], atol=1e-5)


def test_the_tiling_is_the_gpus_whichever_was_planned_first(monkeypatch):
    from kernellib.ops._launch import interpreter

    grids = []
    monkeypatch.setattr(interpreter, "interpret", lambda kernel, grid, *arguments, **keywords: grids.append(grid))
    q, k, v = torch.randn(3, 1, 1, 7, 128, dtype=torch.bfloat16)
    gates, per_head = torch.randn(1, 1, 7, dtype=torch.bfloat16), torch.zeros(7)
    state = torch.zeros(1, 7, 128, 128)

    def decode():
        with kernellib.backend("triton"):
            gdn.gated_delta_rule_decode_pretranspose(q, k, v, state, per_head, gates, per_head, gates)

    decode()
    assert stepping.record(decode).grid == (7 * 16, 1, 1)
    decode()
    assert grids == [(7,)] * 2


def test_the_wraps_in_random_numbers_are_not_marked_and_a_long_page_stays_small():
    recording = stepping.record(families.sample, "draw_kernel")
    assert recording.faults == []
    assert not any(value.wraps for step in recording.steps for value in step.variables.values())
    assert len(workbench.step(recording).html) < 420_000


def test_the_cute_back_end_is_refused():
    with pytest.raises(ValueError, match="cannot be stepped"), kernellib.backend("cute"):
        stepping.record(families.gdn_decode)


PRODUCTION_SIZE = """
import re, torch
from kernellib import stepping, workbench
from kernellib.incidents.gdn.overflow import run_variant, token

def decode(slot, bits):
    pool = torch.zeros(3972, 33, 128, 128, device="cuda")[:, :32]
    pool[slot].normal_()
    run_variant(token(32, "cuda"), pool, slot, bits, "triton")

for slot, bits in ((3970, 32), (3971, 32), (3971, 64)):
    recording = stepping.record(decode, program=464, slot=slot, bits=bits)
    workbench.step(recording)
    print(recording.value("state_offsets")[0, 0], *recording.access("pool").counts)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def test_an_offset_turns_negative_in_a_pool_of_production_size_in_under_a_gigabyte():
    done = subprocess.run([sys.executable, "-c", PRODUCTION_SIZE], capture_output=True, text=True, check=True)
    *lines, peak_kib = done.stdout.splitlines()
    assert lines == ["2146942976 live", "-2147483648 wrapped", "2147483648 live"]
    assert int(peak_kib) * 1024 < 1e9
