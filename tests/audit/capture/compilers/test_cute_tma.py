"""CuTe DSL's host code writes a tensor map into a parameter, and the auditor reads it from there."""

import cutlass
import cutlass.utils
import pytest
import torch
from cutlass import cute
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import from_dlpack

ROWS, COLUMNS = 16, 64


@cute.kernel
def scatter_kernel(atom: cute.CopyAtom, mPool: cute.Tensor, mPages: cute.Tensor):
    tile = cute.make_layout((ROWS, COLUMNS), stride=(COLUMNS, 1))
    sTile = cute.make_tensor(cute.arch.alloc_smem(cutlass.BFloat16, ROWS * COLUMNS, 128), tile)
    block, _, _ = cute.arch.block_idx()
    gTile = cute.local_tile(mPool, (ROWS, COLUMNS), (mPages[block], 1, 2))
    source, target = cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(sTile, 0, 2), cute.group_modes(gTile, 0, 2)
    )
    cute.copy(atom, source, target)


@cute.jit
def scatter(mPool, mPages, extra_layers: cutlass.Int32):
    rows, columns, layers = mPool.shape
    mClaimed = cute.make_tensor(
        mPool.iterator, cute.make_layout((rows, columns, layers + extra_layers), stride=mPool.stride)
    )
    tile = cute.make_layout((ROWS, COLUMNS), stride=(COLUMNS, 1))
    atom, mMapped = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileS2GOp(), mClaimed, tile, (ROWS, COLUMNS))
    scatter_kernel(atom, mMapped, mPages).launch(grid=(1, 1, 1), block=(32, 1, 1))


def case(n_pages=63, layers=3, extra_layers=0, rows=1000):
    def launch():
        pool = torch.empty(layers, rows, 120, device="cuda", dtype=torch.bfloat16).permute(1, 2, 0)
        pages = torch.randint(n_pages, (1,), device="cuda", dtype=torch.int32)
        mPool = from_dlpack(pool, assumed_align=16).mark_layout_dynamic(leading_dim=1)
        scatter(mPool, from_dlpack(pages), cutlass.Int32(extra_layers))

    return launch


# The tile is never filled.
SKIPPED = ("uninitialised",)


@pytest.mark.parametrize(("n_pages", "kinds"), [(63, []), (64, ["clipped-box"])])
def test_the_map_clips_each_box(run_case, n_pages, kinds):
    assert [it.kind for it in run_case(case(n_pages), skip=SKIPPED).findings] == kinds


# The second stride between layers needs more than 32 bits.
@pytest.mark.parametrize("rows", [1000, 2**29])
def test_a_map_that_claims_more_than_its_tensor_has(run_case, rows):
    fault = run_case(case(n_pages=1, layers=2, extra_layers=1, rows=rows), "fault", SKIPPED).findings[0]
    assert (fault.kind, fault.tensor) == ("out-of-bounds", "pool")


def test_a_page_whose_row_wraps(run_case):
    assert run_case(case(2**28 + 1), "fault", SKIPPED).findings[0].kind == "overflow"


def test_the_number_of_clusters_that_fit_is_that_of_the_card(run_case):
    def ask():
        hardware = cutlass.utils.HardwareInfo()
        assert (hardware.get_max_active_clusters(1), hardware.get_max_active_clusters(2)) == (132, 66)
        case()()

    run_case(ask, skip=SKIPPED)
