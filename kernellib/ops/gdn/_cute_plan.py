"""Choose a tile for the CuTe DSL kernel, and compile it for a call's layouts."""

import cutlass

from kernellib.ops._checks import check_grid
from kernellib.ops._launch.cute_launch import architecture, compile_kernel, layout
from kernellib.ops._launch.operation import Plan, on_device
from kernellib.ops.gdn._arguments import Options, Tensors
from kernellib.ops.gdn._cute_kernel import HEAD_SIZE, GdnDecode, Tile


def choose_tile(call: Tensors) -> Tile:
    return Tile(warps=4, row_lanes=8, thread_rows=2)


def compile_for(call: Tensors, options: Options, tile: Tile, arch: int, index_bits: int = 64) -> Plan:
    # One token is compiled in, since that is most calls. Every other count shares a kernel.
    free = 1 if call.q.shape[1] == 1 else 2
    layouts = (
        *(layout(tensor, free) for tensor in (call.q, call.k, call.v, call.a, call.b)),
        *(layout(tensor, 0) for tensor in (call.A_log, call.dt_bias)),
        layout(call.pool, 1, vectors=True),
        *(layout(tensor, 1) for tensor in (call.read_slots, call.write_slots)),
        layout(call.token_slots, 2),
        layout(call.steps, 2, vectors=True),
        layout(call.output, free),
    )
    kernel = GdnDecode(tile, options.normalise, options.write_back, index_bits, early_launch=arch >= 90 and tile.pdl)
    return compile_kernel(kernel, layouts, (cutlass.Float32,), index_bits)


def plan(call: Tensors, options: Options, index_bits: int = 64) -> Plan:
    batch, _, heads, _ = call.v.shape
    tile = choose_tile(call)
    check_grid("v", batch * heads * (HEAD_SIZE // tile.rows))
    compiled = compile_for(call, options, tile, architecture(call.q.device), index_bits)
    scale = options.scale
    return on_device(call.q.device, lambda *tensors: compiled(*tensors, scale))
