"""Size the kernel for the card, and chain it with the merge."""

from typing import Any

import torch

from kernellib.ops._launch.card import planned_card
from kernellib.ops._launch.operation import Operation, Plan, do_nothing
from kernellib.ops._launch.triton_launch import bind
from kernellib.ops.paged_decode import _arguments, _reference
from kernellib.ops.paged_decode._arguments import Options, Tensors, token_major
from kernellib.ops.paged_decode._cute import coverage

# A tensor core instruction multiplies 16 rows. A larger group of query heads is shared among several programs.
QUERIES = 16
# The size of a tile of keys, and of a tile of values. With D = 128, this is 64 tokens.
TILE_BYTES = 16 * 1024
WARPS = 4
# These keep one tile in flight, and fit four programs on a Hopper SM. Two tiles and three programs are 1 to 3% slower.
STAGES, SHARED_BYTES, REGISTERS = 3, 56 * 1024, 128
# The interpreter plays a small card, so that it too cuts requests.
INTERPRETED_PROGRAMS = 12
# With this many, the merge needs 56 registers, and nearly all its programs fit on the card at once.
SLOTS_AT_ONCE = 16


def tile_tokens(head_size: int) -> int:
    return TILE_BYTES // (2 * head_size)


def count_workers(device: torch.device, heads: int, kv_heads: int) -> int:
    """As many workers as the card runs at once, so that all end together. A worker has a program for each KV head."""
    programs = INTERPRETED_PROGRAMS
    if card := planned_card(device):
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


def _for_hopper(tensors: tuple[Any, ...], layout: str) -> coverage.Call:
    q, keys, values, indices, spans, *_, out, lse = tensors
    caches = (token_major(keys, layout), token_major(values, layout))
    return coverage.Call(q, *caches, indices, spans, None, None, None, None, None, out, lse)


def _plan_hopper(call: Tensors, options: Options) -> Plan:
    """The kernel shares out the spans' tokens itself, and needs no other table of the plan."""
    from kernellib.ops.paged_decode._cute.plan import Settings, plan_launch

    settings = Settings(1, True, -1, options.soft_cap, options.scale, options.value_scale, lse_unit=1.0)
    launch, _ = plan_launch(_for_hopper(call, options.layout), settings)
    return lambda *tensors: launch(*_for_hopper(tensors, options.layout), Tensors(*tensors).partial.view(-1))


def _plan(call: Tensors, options: Options) -> Plan:
    _arguments.check_call(call, options)
    need = coverage.obstacle(_for_hopper(call, options.layout), 1, options.may_split, call.partial.numel())
    backend = coverage.choose(call.q.device, need if call.q.numel() else None)
    if backend == "reference":
        return lambda *tensors: _reference.decode(Tensors(*tensors), options)
    if not call.q.numel():
        return do_nothing
    return _plan_hopper(call, options) if backend == "cute" else _plan_kernels(call, options)


decode = Operation("paged_decode", Tensors, Options, ("partial", "out", "lse"), _plan, _arguments.check_pages)
