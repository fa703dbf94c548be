"""Choose between the CuTe DSL kernels and their tiles, and compile for a call's layouts."""

import cutlass
import torch

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.cute_launch import architecture, compile_kernel, layout
from kernellib.ops._launch.operation import Plan
from kernellib.ops.gdn._arguments import Options, Tensors
from kernellib.ops.gdn._cute_common import HEAD_SIZE
from kernellib.ops.gdn._cute_kernel import GdnDecode, Tile
from kernellib.ops.gdn._cute_mma_kernel import GdnDecodeMma
from kernellib.ops.gdn._mma_state import Staging
from kernellib.ops.gdn._operation import tensor_core_obstacle

# On an H200, the fastest block for one token is one warp with 4 KB of state. Smaller blocks finish faster than the card
# can start new ones (0.83 blocks a nanosecond). With larger ones, the memory's throughput falls by 1 to 4%.
FP32_TILE = Tile(warps=1, row_threads=32, thread_rows=8)
BF16_TILE = Tile(warps=1, row_threads=8, thread_rows=4)
# With few heads most of the card is idle, so the tile with the least work for each thread wins. At 32 heads it takes
# 2.8 us, where the usual tile takes 3.4.
FEW_HEADS = 64
FEW_HEADS_TILE = Tile(warps=1, row_threads=8, thread_rows=1)
# Four warps prepare four tokens at once. That takes 141 us, where two warps take 182 (fp32, batch 128).
SEVERAL_TOKENS_TILE = Tile(warps=4, row_threads=8, thread_rows=2)
# The tensor-core kernels are compiled for up to so many tokens. One `mma.sync` takes the k and the q of four.
TOKEN_ROOMS = (1, 4, 8)


def room_for(tokens: int) -> int:
    return next(room for room in TOKEN_ROOMS if tokens <= room)


def choose_kernel(call: Tensors, options: Options, arch: int, index_bits: int = 64) -> GdnDecode | GdnDecodeMma:
    _, tokens, heads, _ = call.v.shape
    heads_in_batch = call.requests * heads
    choices = (options.normalise, options.write_back, options.first_slot, index_bits, arch >= 90)
    if (
        not tensor_core_obstacle(call.q, call.k, call.pool)
        and all(each is None for each in (call.steps, call.token_slots, call.starts))
        and 1 < tokens <= TOKEN_ROOMS[-1]
    ):
        return GdnDecodeMma(Staging(arch, call.pool.itemsize, room_for(tokens)), *choices)
    if tokens > (1 if call.starts is None else call.requests):
        return GdnDecode(SEVERAL_TOKENS_TILE, *choices)
    if heads_in_batch < FEW_HEADS:
        return GdnDecode(FEW_HEADS_TILE, *choices)
    return GdnDecode(FP32_TILE if call.pool.dtype == torch.float32 else BF16_TILE, *choices)


def compile_for(call: Tensors, kernel: GdnDecode | GdnDecodeMma) -> Plan:
    # Most calls have one token, so that count gets a kernel of its own. All other counts share one.
    free = 1 if call.q.shape[1] == 1 else 2
    layouts = (
        *(layout(tensor, free, vectors=isinstance(kernel, GdnDecodeMma)) for tensor in (call.q, call.k)),
        *(layout(tensor, free) for tensor in (call.v, call.a, call.b)),
        *(layout(tensor, 0) for tensor in (call.A_log, call.dt_bias)),
        layout(call.pool, 1, vectors=True),
        *(layout(tensor, 1) for tensor in (call.read_slots, call.write_slots)),
        layout(call.token_slots, 2),
        layout(call.steps, 2, vectors=True),
        layout(call.output, free),
        *(layout(tensor, 1) for tensor in (call.step_rows, call.starts, call.accepted)),
    )
    return compile_kernel(kernel, layouts, (cutlass.Float32,), kernel.index_bits)


def plan(call: Tensors, options: Options, index_bits: int = 64) -> Plan:
    kernel = choose_kernel(call, options, architecture(call.q.device), index_bits)
    check_grid("v", call.requests * call.v.shape[2] * (HEAD_SIZE // kernel.rows))
    compiled, scale = compile_for(call, kernel), options.scale
    return lambda *tensors: compiled(*tensors, scale)
