"""The Hopper kernels compile without a GPU. CuTe DSL reads its target once, so they get a process of their own."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from kernellib.ops.turboquant import TurboQuant
from kernellib.ops.turboquant._arguments import DecodeOptions, DecodeTensors, StoreTensors
from kernellib.ops.turboquant._cute import coverage, decode_plan, store_plan
from tests.ops.turboquant.calls import every_preset


def make_call(name, head_size, kv_heads, group, block_size=16):
    preset = TurboQuant(name, head_size)
    slot, query = preset._format, torch.empty(2, kv_heads * group, head_size, dtype=torch.bfloat16)
    paged = (preset.new_cache(2, block_size, kv_heads), torch.zeros(2, 4).int(), torch.zeros(2).int())
    tables = (None, None) if slot.key_fp8 else (preset.rotation, preset.centroids)
    options = DecodeOptions(slot.key_bits, slot.values_at, slot.value_bits, 1.0, True, 32)
    return DecodeTensors(query, *paged, *tables, None, query, None), options, slot


def compile_each_kind_of_field():
    for shape in [("4bit_nc", 128, 8, 4), ("k8v4", 256, 1, 16), ("3bit_nc", 64, 3, 2)]:
        call, options, slot = make_call(*shape)
        decode_plan.compile_for(call, decode_plan.choose_kernel(call, options, slot))
    key = call.query[:, :3]
    store_plan.compile_for(StoreTensors(key, key, call.kv_cache, call.seq_lens, call.rotation, torch.zeros(7)), slot)


def test_the_kernels_compile(tmp_path, pytestconfig):
    settings = {"CUTE_DSL_ARCH": "sm_90a", "CUTE_DSL_KEEP": "ptx", "CUTE_DSL_DUMP_DIR": str(tmp_path)}
    code = "from tests.ops.turboquant.test_compilation import *; compile_each_kind_of_field()"
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | settings,
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, ""), "a warning would reach every user"
    modules = [path.read_text() for path in tmp_path.glob("*.ptx")]
    assert sorted("cp.async.bulk" in ptx for ptx in modules) == [False, True, True, True]
    for ptx in modules:
        assert ptx.count("griddepcontrol.wait") == ptx.count(".entry"), "every kernel is launched early"
        assert "mma.sync" in ptx
        assert ".local" not in ptx, "the sums stay in registers"


@every_preset
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_every_model_gets_a_ring_of_whole_aligned_runs(name, head_size):
    call, options, slot = make_call(name, head_size, 1, 1)
    for kv_heads, group, block_size in itertools.product([1, 2, 3, 4, 6, 8, 12, 40], [1, 8, 16], [8, 16, 24, 128]):
        shapes = {"query": (1, kv_heads * group, head_size), "kv_cache": (1, block_size, kv_heads, slot.size)}
        shaped = call._replace(**{field: torch.empty(shape, device="meta") for field, shape in shapes.items()})
        kernel = decode_plan.choose_kernel(shaped, options, slot)
        ring = kernel.ring
        assert ring.stages >= 2
        assert kernel.shared_bytes <= 232_448, "the most that a block gets on Hopper"
        assert ring.run_bytes % 16 == block_size % ring.run_tokens == 32 % ring.runs == 0
        assert ring.stage_bytes * kernel.tiling.bands == ring.stage_tokens * kv_heads * slot.size


def test_which_calls_the_decode_kernel_takes(monkeypatch):
    call, options, slot = make_call("4bit_nc", 128, 2, 4)
    assert coverage.decode_obstacle(call, options, slot) == "a Hopper GPU"
    monkeypatch.setattr(coverage, "_is_hopper", lambda device: True)

    def obstacle(options=options, **tensors):
        return coverage.decode_obstacle(call._replace(**tensors), options, slot)

    pool = torch.zeros(4, 16 * 2 * 134 + 16, dtype=torch.uint8)
    assert obstacle() is None
    assert obstacle(kv_cache=pool[:, 16:].unflatten(1, (16, 2, 134))) is None
    assert "16 bytes" in obstacle(kv_cache=pool[:, 2:-14].unflatten(1, (16, 2, 134)))
    assert "token by token" in obstacle(kv_cache=pool[:, 16:].unflatten(1, (2, 16, 134)).transpose(1, 2))
    assert "8 slots" in obstacle(kv_cache=call.kv_cache[:, :3])
    assert "max_num_kv_splits" in obstacle(options._replace(max_splits=1))
    assert "not empty" in obstacle(block_table=call.block_table[:, :0])
    assert "fewer" in obstacle(
        query=call.query[:1].expand(64, -1, -1), block_table=call.block_table[:1, :1].expand(64, 2**25)
    )
