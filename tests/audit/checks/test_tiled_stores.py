"""The TMA stores of a persistent kernel, whose tiles come from a swizzle."""

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kernellib.audit.runner import judging


@gluon.jit
def stamp(out, n_tiles, n_columns, step, row_height):
    layout: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
    tile = gl.allocate_shared_memory(gl.float32, [32, 32], out.layout)
    tile.store(gl.full([32, 32], 1.0, gl.float32, layout) * gl.program_id(0))
    fence_async_shared()
    for number in range(gl.program_id(0), n_tiles, step):
        row, place = number // n_columns, number % n_columns
        column = gl.where(row % 2 == 1, n_columns - 1 - place, place)
        tma.async_copy_shared_to_global(out, [row * row_height, column * 32], tile)
    tma.store_wait(0)


def case(step=7, row_height=32):
    def launch():
        layout = gl.NVMMASharedLayout.get_default_for([32, 32], gl.float32)
        out = TensorDescriptor.from_tensor(torch.empty(40 * 32 - 5, 11 * 32 - 8, device="cuda"), [32, 32], layout)
        stamp[(7,)](out, 40 * 11, 11, step, row_height)

    return launch


def test_tiles_in_a_serpentine_order_do_not_race(run_case):
    run_case(case())


@pytest.mark.parametrize("mistake", [{"step": 6}, {"row_height": 31}])
def test_tiles_that_overlap_are_never_clean(run_case, mistake):
    result = run_case(case(**mistake), None)
    assert "race" in [it.kind for it in result.findings] or any("race" in it.checks for it in result.gaps)


def test_a_launch_that_repeats_with_other_descriptors_is_analysed_once(run_case):
    def twice():
        case(row_height=64)()
        n_remembered = len(judging._decided)
        case(row_height=64)()
        assert len(judging._decided) == n_remembered > 0

    run_case(twice)
