"""In Gluon the author lays out shared memory and places the barriers, so they are checked."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


@gluon.jit
def multiply(a, b, out, n_steps, last_stage, WAITS: gl.constexpr):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    a_tiles = gl.allocate_shared_memory(gl.float16, [2, 64, 64], a.layout)
    b_tiles = gl.allocate_shared_memory(gl.float16, [2, 64, 64], b.layout)
    mbarrier.init(arrived, count=1)
    total = gl.zeros([64, 64], gl.float32, layout)
    for step in range(n_steps):
        mbarrier.expect(arrived, 2 * a.block_type.nbytes)
        tma.async_copy_global_to_shared(a, [gl.program_id(0) * 64, step * 64], arrived, a_tiles.index(step % 2))
        tma.async_copy_global_to_shared(b, [step * 64, 0], arrived, b_tiles.index(step % 2))
        if WAITS:
            mbarrier.wait(arrived, step & 1)
        total = hopper.warpgroup_mma(a_tiles.index(step % 2), b_tiles.index(step % 2 * last_stage), total)
    rows = gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(1, layout))
    gl.store(out + rows[:, None] * 64 + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :], total)


def case(last_stage=1, waits=True):
    def launch():
        layout = gl.NVMMASharedLayout.get_default_for([64, 64], gl.float16)
        a, b = (
            TensorDescriptor.from_tensor(torch.empty(shape, device="cuda", dtype=torch.float16), [64, 64], layout)
            for shape in ((256, 320), (320, 64))
        )
        multiply[(4,)](a, b, torch.empty(256, 64, device="cuda"), 5, last_stage, waits)

    return launch


def test_a_product_of_tiles_that_tma_brings_is_clean(run_case):
    run_case(case())


@pytest.mark.parametrize(("mistake", "kind"), [({"last_stage": 5}, "shared-bounds"), ({"waits": False}, "race")])
def test_a_mistake_in_shared_memory_is_a_fault(run_case, mistake, kind):
    assert kind in [it.kind for it in run_case(case(**mistake), "fault").findings]
