"""Small CuTe DSL kernels that the auditor's tests launch."""

import cuda.bindings.driver as cuda
import cutlass
from cutlass import cute


@cute.kernel
def gather_kernel(mUnused: cute.Tensor, mOut: cute.Tensor, mTable: cute.Tensor, mIndex: cute.Tensor):
    column, _, _ = cute.arch.thread_idx()
    row, _, _ = cute.arch.block_idx()
    mOut[row, column] = mTable[mIndex[row], column]


@cute.jit
def gather(mOut, mTable, mIndex):
    gather_kernel(mOut, mOut, mTable, mIndex).launch(grid=(mOut.shape[0], 1, 1), block=(64, 1, 1))


@cute.kernel
def fill_kernel(mIndex: cute.Tensor, value: cutlass.Int32):
    row, _, _ = cute.arch.block_idx()
    mIndex[row] = value


@cute.jit
def fill_then_gather(mOut, mTable, mIndex, value: cutlass.Int32, stream: cuda.CUstream):
    fill_kernel(mIndex, value).launch(grid=(mIndex.shape[0], 1, 1), block=(1, 1, 1), cluster=(2, 1, 1), stream=stream)
    gather_kernel(mOut, mOut, mTable, mIndex).launch(
        grid=(mOut.shape[0], 1, 1), block=(64, 1, 1), stream=stream, min_blocks_per_mp=2
    )


@cute.jit
def fill_pointer(pointer: cute.Pointer, rows: cutlass.Int32):
    fill_kernel(cute.make_tensor(pointer, cute.make_layout(rows)), cutlass.Int32(0)).launch(
        grid=(rows, 1, 1), block=(1, 1, 1)
    )
