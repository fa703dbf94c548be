"""The CuTe DSL kernels compile without a GPU. CuTe DSL reads its target once, so each gets its own process."""

import itertools
import os
import subprocess
import sys

import pytest

from kernellib.ops.gdn._cute_plan import TOKEN_ROOMS
from kernellib.ops.gdn._mma_state import Staging

COMPILE = """
import sys, torch
from cutlass.cutlass_dsl.cutlass import cuda_helpers
from kernellib.ops.gdn import _cute_plan
from kernellib.ops.gdn._arguments import Options, Tensors
from tests.ops.gdn.calls import make_call

# CuTe DSL 4.5.3 asks the driver for an SM's shared memory when a kernel wants several blocks on one.
cuda_helpers.get_device_attribute = lambda *arguments: 228 * 1024
for tokens, state, keeps_steps in [(1, torch.float32, False), (4, torch.bfloat16, False), (4, torch.bfloat16, True)]:
    *inputs, pool, slots = make_call(tokens=tokens, state=state).values()
    steps = pool.new_empty(2, tokens, *pool.shape[1:]) if keeps_steps else None
    call = Tensors(*inputs, pool, slots, slots, None, steps, inputs[2])
    _cute_plan.compile_for(call, _cute_plan.choose_kernel(call, Options(1.0, True, True), int(sys.argv[1])))
"""


@pytest.mark.parametrize("arch", [80, 90])
def test_cute_kernels_compile(arch, tmp_path, pytestconfig):
    settings = {"CUTE_DSL_ARCH": f"sm_{arch}", "CUTE_DSL_KEEP": "ptx", "CUTE_DSL_DUMP_DIR": str(tmp_path)}
    command = [sys.executable, "-c", COMPILE, str(arch)]
    subprocess.run(command, env=os.environ | settings, cwd=pytestconfig.rootpath, check=True)
    kernels = [path.read_text() for path in tmp_path.glob("*.ptx")]
    assert sorted("mma.sync" in ptx for ptx in kernels) == [False, False, True]
    for ptx in kernels:
        assert f".target sm_{arch}" in ptx
        assert ("griddepcontrol.wait" in ptx) == (arch >= 90)
        assert any(load in ptx for load in ("ld.global.v4", "ld.global.v2.b64", "cp.async.cg")), (
            "the state is read 16 bytes at a time"
        )
        assert ".local" not in ptx, "the state stays in registers"


@pytest.mark.parametrize(("arch", "kilobytes"), [(80, 164), (86, 100), (89, 100), (90, 228), (120, 100)])
def test_the_blocks_that_a_tensor_core_kernel_asks_for_fit_an_sm(arch, kilobytes):
    for itemsize, tokens, entries in itertools.product((2, 4), TOKEN_ROOMS, (0, 16)):
        staging = Staging(arch, itemsize, tokens, entries)
        assert 0 < staging.resident * (staging.shared_bytes + 1024) <= kilobytes * 1024
