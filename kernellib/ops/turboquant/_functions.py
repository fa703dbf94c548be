"""The public functions: vLLM's two signatures, each mapped onto an operation."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from kernellib.ops._checks import check_is_tensor
from kernellib.ops._launch.operation import Operation, Plan, choose_backend, do_nothing
from kernellib.ops._modes import Backend
from kernellib.ops.turboquant import _arguments, _reference
from kernellib.ops.turboquant._arguments import DecodeOptions, DecodeTensors, StoreOptions, StoreTensors
from kernellib.ops.turboquant._cute import coverage
from kernellib.ops.turboquant._format import SlotFormat


def triton_turboquant_store(
    key: Tensor,
    value: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    PiT: Tensor,
    midpoints: Tensor,
    mse_bits: int,
    key_packed_size: int,
    value_quant_bits: int,
    key_fp8: bool = False,
) -> None:
    """Compress each token's key and value into its slot of the cache.

    Args:
        key, value: [N, Hk, D], fp16 or bf16, with D = 64, 128 or 256.
        kv_cache: uint8 [blocks, block_size, Hk, slot]. Every slot starts at an even address.
        slot_mapping: [N], int32 or int64; block * block_size + position. An entry outside the cache stores nothing.
        PiT: fp32 [D, D], the rotation. midpoints: fp32 [2 ** mse_bits - 1]. Neither is used with FP8 keys.
        mse_bits: 3 or 4 bits for each coordinate of a key; not used with FP8 keys.
        key_packed_size: the bytes of a slot before its value codes.
        value_quant_bits: 3 or 4.
    """
    tables = (None, None) if key_fp8 else (PiT, midpoints)
    options = _arguments.slot_options(mse_bits, key_packed_size, value_quant_bits, key_fp8)
    _store((key, value, kv_cache, slot_mapping, *tables), options)


def triton_turboquant_decode_attention(
    query: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    Pi: Tensor,
    centroids: Tensor,
    scale: float,
    mse_bits: int,
    key_packed_size: int,
    value_quant_bits: int,
    key_fp8: bool = False,
    norm_correction: bool = False,
    PiT: Tensor | None = None,
    mid_o_buf: Tensor | None = None,
    output_buf: Tensor | None = None,
    lse_buf: Tensor | None = None,
    buf_holder: Any = None,
    max_num_kv_splits: int = 32,
) -> Tensor:
    """Attention of one token a request over the compressed cache. Returns [B, Hq, D] in the query's dtype.

    Args:
        query: [B, Hq, D], fp16, bf16 or fp32. Hq is a multiple of the cache's Hk.
        block_table: [>= B, max_blocks], int32 or int64. Entries past a request's length may hold anything. Within it,
            a negative one gives that request zeros, and one past the cache's end gives NaN.
        seq_lens: [>= B]. 0 or less gives zeros, and more than the table has room for gives NaN.
        Pi, PiT: fp32 [D, D], the rotation and, optionally, its transpose. centroids: fp32 [2 ** mse_bits].
        norm_correction: scale each key's centroids back to length 1.
        mid_o_buf: fp32 [>= B, >= Hq, >= max_num_kv_splits, D + 1], scratch.
        output_buf: [>= B, >= Hq, >= D]; the result is its leading part.
        lse_buf: fp32 [>= B, >= Hq]; gets the natural log-sum-exp of the scores.
        buf_holder: a buffer that is missing or does not fit is allocated, and kept on this object as `_tq_mid_o_buf`,
            `_tq_output_buf` or `_tq_lse_buf`. Without a holder, a buffer that does not fit raises ValueError.
        max_num_kv_splits: the most programs of the Triton kernel that share one request's tokens. The Hopper kernel
            splits as it likes and has its own scratch, so a limit of 1 selects the Triton kernel.

    The other arguments are those of `triton_turboquant_store`.
    """
    check_is_tensor("query", query)
    if query.ndim != 3:
        raise ValueError(f"query has shape {list(query.shape)}; expected [B, Hq, D]")
    if not isinstance(max_num_kv_splits, int | Integral) or max_num_kv_splits < 1:
        raise ValueError(f"max_num_kv_splits is {max_num_kv_splits!r}; expected a whole number, at least 1")
    if not isinstance(scale, float | int):
        raise ValueError(f"scale is a {type(scale).__name__}; expected a Python number")
    if not key_fp8 and PiT is None:
        check_is_tensor("Pi", Pi)
        PiT = Pi.transpose(0, -1)
    batch, heads, head_size = query.shape
    block_table, seq_lens = _first_rows(block_table, batch), _first_rows(seq_lens, batch)
    partial_shape = (batch, heads, max_num_kv_splits, head_size + 1)
    partial = _buffer("mid_o_buf", mid_o_buf, partial_shape, torch.float32, query, buf_holder)
    lse = _buffer("lse_buf", lse_buf, (batch, heads), torch.float32, query, buf_holder)
    output = _buffer("output_buf", output_buf, query.shape, query.dtype, query, buf_holder)
    if output is None:
        output = torch.empty_like(query, memory_format=torch.contiguous_format)
    tables = (None, None) if key_fp8 else (PiT, centroids)
    slot = _arguments.slot_options(mse_bits, key_packed_size, value_quant_bits, key_fp8)
    _decode(
        (query, kv_cache, block_table, seq_lens, *tables, partial, output, lse),
        (*slot, float(scale), bool(norm_correction), int(max_num_kv_splits)),
    )
    return output


def _first_rows(tensor: Tensor, batch: int) -> Tensor:
    """A server keeps these for its largest batch. Anything else that is wrong gets its error from the checks."""
    return tensor[:batch] if isinstance(tensor, Tensor) and tensor.ndim and tensor.shape[0] > batch else tensor


def _buffer(
    name: str, given: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, query: Tensor, holder: Any
) -> Tensor | None:
    if given is not None:
        check_is_tensor(name, given)
        fits = given.ndim == len(shape) and all(size >= need for size, need in zip(given.shape, shape, strict=True))
        if fits and given.dtype == dtype:
            return given[tuple(slice(size) for size in shape)]
        if holder is None:
            raise ValueError(f"{name} is {given.dtype} {list(given.shape)}; expected {dtype}, at least {list(shape)}")
    if holder is None:
        return None
    buffer = query.new_empty(shape, dtype=dtype)
    setattr(holder, f"_tq_{name}", buffer)
    return buffer


def _choose_backend(device: torch.device, slot: SlotFormat, obstacle: str | None) -> Backend:
    """`obstacle` is what the CuTe DSL kernel needs and this call lacks."""
    backend = choose_backend(device, fastest="triton" if obstacle else "cute")
    if backend == "cute" and obstacle:
        raise ValueError(f"the 'cute' back end needs {obstacle}; use 'triton'")
    if slot.key_fp8 and device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise ValueError(f"key_fp8 needs sm_89 or newer, and {device} is older; vLLM stores another FP8 format there")
    return backend


def _plan_store(call: StoreTensors, options: StoreOptions) -> Plan:
    slot = _arguments.check_store(call, options)
    backend = _choose_backend(call.key.device, slot, coverage.store_obstacle(call, slot))
    if backend == "reference":
        return lambda *tensors: _reference.store(StoreTensors(*tensors), slot)
    if not call.key.numel():
        return do_nothing
    if backend == "cute":
        from kernellib.ops.turboquant._cute import store_plan

        return store_plan.plan(call, slot)
    from kernellib.ops.turboquant import _store_kernel

    return _store_kernel.plan(call, slot)


def _plan_decode(call: DecodeTensors, options: DecodeOptions) -> Plan:
    slot = _arguments.check_decode(call, options)
    backend = _choose_backend(call.query.device, slot, coverage.decode_obstacle(call, options, slot))
    if backend == "reference":
        return lambda *tensors: _reference.decode(DecodeTensors(*tensors), options, slot)
    if not call.query.numel():
        return do_nothing
    if backend == "cute":
        from kernellib.ops.turboquant._cute import decode_plan

        return decode_plan.plan(call, options, slot)
    from kernellib.ops.turboquant import _decode_plan

    return _decode_plan.plan(call, options, slot)


_store = Operation(
    "turboquant_store", StoreTensors, StoreOptions, ("kv_cache",), _plan_store, _arguments.check_slot_mapping
)
_decode = Operation(
    "turboquant_decode",
    DecodeTensors,
    DecodeOptions,
    ("partial", "output", "lse"),
    _plan_decode,
    _arguments.check_tables,
)
