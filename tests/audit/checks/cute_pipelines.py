"""A copying warp and four reading warps in CuTe DSL, with TMA loads and the library's own pipeline."""

import cutlass
import torch
from cutlass import cute, pipeline
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import from_dlpack

STAGES, ROWS, COLUMNS = 3, 4, 128
READING_WARPS = COLUMNS // 32


@cute.kernel
def column_sums(atom: cute.CopyAtom, mX: cute.Tensor, mOut: cute.Tensor, n: cutlass.Int32, mistake: cutlass.Constexpr):
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    start = cute.arch.get_dyn_smem(cutlass.Float32, 128)
    layout = cute.make_layout((ROWS, COLUMNS, STAGES), stride=(COLUMNS, 1, ROWS * COLUMNS))
    sX = cute.make_tensor(start, layout)
    ring = pipeline.PipelineTmaAsync.create(
        barrier_storage=cute.recast_ptr(start + cute.cosize(layout), dtype=cutlass.Int64),
        num_stages=STAGES,
        producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread),
        consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, READING_WARPS - (mistake == "too few readers")),
        tx_count=4 * ROWS * COLUMNS * (2 if mistake == "twice the bytes" else 1),
        cta_layout_vmnk=cute.make_layout((1, 1, 1, 1)),
    )
    gX = cute.local_tile(mX, (ROWS, COLUMNS), (None, block))
    tXsX, tXgX = cpasync.tma_partition(
        atom, 0, cute.make_layout(1), cute.group_modes(sX, 0, 2), cute.group_modes(gX, 0, 2)
    )
    if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == READING_WARPS:
        filling = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, STAGES)
        for tile in cutlass.range(n, unroll=1):
            ring.producer_acquire(filling)
            cute.copy(atom, tXgX[None, tile], tXsX[None, filling.index], tma_bar_ptr=ring.producer_get_barrier(filling))
            filling.advance()
    else:
        user = (
            pipeline.PipelineUserType.Producer if mistake == "the other parity" else pipeline.PipelineUserType.Consumer
        )
        reading, total = pipeline.make_pipeline_state(user, STAGES), cutlass.Float32(0)
        for _ in cutlass.range(n, unroll=1):
            if cutlass.const_expr(mistake != "no wait"):
                ring.consumer_wait(reading)
            if cutlass.const_expr(mistake == "an early release"):
                ring.consumer_release(reading)
            for row in cutlass.range_constexpr(ROWS):
                total += sX[row, thread, reading.index]
            # One lane releases the stage for its warp.
            cute.arch.sync_warp()
            if cutlass.const_expr(mistake != "an early release"):
                ring.consumer_release(reading)
            reading.advance()
        mOut[block * COLUMNS + thread] = total


@cute.jit
def launch(mX: cute.Tensor, mOut: cute.Tensor, n: cutlass.Int32, mistake: cutlass.Constexpr):
    tile = cute.make_layout((ROWS, COLUMNS), stride=(COLUMNS, 1))
    atom, mTiled = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), mX, tile, (ROWS, COLUMNS))
    column_sums(atom, mTiled, mOut, n, mistake).launch(
        grid=(mX.shape[1] // COLUMNS, 1, 1), block=(COLUMNS + 32, 1, 1), smem=STAGES * (4 * ROWS * COLUMNS + 16)
    )


def case(mistake=None, n=1000):
    x, out = torch.randn(n * ROWS, 4 * COLUMNS, device="cuda"), torch.empty(4 * COLUMNS, device="cuda")
    launch(from_dlpack(x, assumed_align=16), from_dlpack(out), n, mistake)
