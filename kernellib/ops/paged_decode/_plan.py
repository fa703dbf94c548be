"""Size the kernel for the card, and chain it with the merge."""

from typing import Any

import torch

from kernellib.ops._launch.operation import Operation, Plan, choose_backend, do_nothing
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.paged_decode import _arguments, _reference
from kernellib.ops.paged_decode._arguments import Options, Tensors, token_major

# The rows of an `mma`. A larger group of query heads takes several programs.
QUERIES = 16
# A tile of K, and one of V: 64 tokens at D = 128.
TILE_BYTES = 16 * 1024
WARPS = 4
# One tile in flight, and four programs to a Hopper SM. Two tiles and three programs are 1 to 3% slower.
STAGES, SHARED_BYTES, REGISTERS = 3, 56 * 1024, 128
# The interpreter plays a small card, so that it too cuts requests.
INTERPRETED_PROGRAMS = 12
# The merge then needs 56 registers, and nearly all its programs are resident at once.
SLOTS_AT_ONCE = 16


def tile_tokens(head_size: int) -> int:
    return TILE_BYTES // (2 * head_size)


def count_workers(device: torch.device, heads: int, kv_heads: int) -> int:
    """As many as are resident at once, so that all end together. A worker is one program for each KV head."""
    programs = INTERPRETED_PROGRAMS
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        programs = card.multi_processor_count * (card.shared_memory_per_multiprocessor // SHARED_BYTES)
    return max(1, programs // _programs_per_worker(heads, kv_heads))


def _programs_per_worker(heads: int, kv_heads: int) -> int:
    return kv_heads * -(-heads // kv_heads // QUERIES)


def _plan_kernels(call: Tensors, options: Options) -> Plan:
    from kernellib.ops.paged_decode._kernel import merge_segments_kernel, paged_decode_kernel

    device, workers = call.q.device, len(call.shares)
    key_strides, value_strides = (token_major(cache, options.layout).stride() for cache in (call.keys, call.values))
    results = {"output_strides": call.out.stride(), "lse_strides": (0, 0) if call.lse is None else call.lse.stride()}
    attend = bind(
        paged_decode_kernel,
        device,
        (workers * _programs_per_worker(options.heads, options.kv_heads),),
        query_strides=call.q.stride(),
        head_strides=(key_strides[2], value_strides[2]),
        **results,
        n_indices=len(call.indices),
        n_pages=len(call.keys),
        scale=options.scale,
        soft_cap=options.soft_cap or None,
        value_scale=options.value_scale,
        # As constants, the strides of a page and a token make each address one instruction.
        KEY_STRIDES=key_strides[:2],
        VALUE_STRIDES=value_strides[:2],
        KV_HEADS=options.kv_heads,
        GROUP=options.heads // options.kv_heads,
        D=options.head_size,
        PAGE_SIZE=options.page_size,
        QUERIES=QUERIES,
        TILE=tile_tokens(options.head_size),
        num_warps=WARPS,
        num_stages=STAGES,
        maxnreg=REGISTERS,
    )
    merge = bind(
        merge_segments_kernel,
        device,
        (workers * options.heads,),
        **results,
        HEADS=options.heads,
        D=options.head_size,
        BLOCK=SLOTS_AT_ONCE,
        num_warps=4,
    )

    def run(*tensors: Any) -> None:
        q, keys, values, indices, _, shares, segments, merges, partial, out, lse = tensors
        attend(q, keys, values, indices, shares, segments, partial, out, lse)
        merge(merges, partial, out, lse)

    return run


def _plan(call: Tensors, options: Options) -> Plan:
    _arguments.check_call(call, options)
    backend = choose_backend(call.q.device, fastest="triton")
    if backend == "cute":
        raise ValueError("the 'cute' back end has no paged decode kernel; use 'triton' or 'reference'")
    if backend == "reference":
        return lambda *tensors: _reference.decode(Tensors(*tensors), options)
    return _plan_kernels(call, options) if call.q.numel() else do_nothing


decode = Operation("paged_decode", Tensors, Options, ("partial", "out", "lse"), _plan, _arguments.check_pages)
