"""The only kernel that must read the whole input. It writes the maximum and the mass of each block of tokens."""

import triton
import triton.language as tl

from kernellib.ops._launch.early import wait_for_previous
from kernellib.ops.sampling._rows import nothing, parameter, scale_of, weigh


@triton.jit(do_not_specialize=["temperature"])
def summarise_kernel(
    values_ptr: tl.tensor,
    temperature: tl.tensor,
    summary_ptr: tl.tensor,
    strides: tl.tuple,
    vocabulary: tl.tensor,
    TEMPERATURE_STRIDE: tl.constexpr,
    SPREADS_NAN: tl.constexpr,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    LINE: tl.constexpr,
    EARLY_LAUNCH: tl.constexpr,
) -> None:
    """Each program summarises `CHUNK` blocks of one row. `LINE` tokens fill one cache line."""
    n_blocks = tl.cdiv(vocabulary, SHAPE.block)
    n_chunks = tl.cdiv(n_blocks, CHUNK)
    # At 151,936 tokens a row, `row * strides[0]` would wrap in int32 from row 14,135.
    row = (tl.program_id(0) // n_chunks).to(tl.int64)
    first = tl.program_id(0) % n_chunks * CHUNK
    # The tile lists every block's first cache line, then every block's second, and so on. Eight threads load a line,
    # and the same eight load the block's other lines, so most of each reduction stays within a thread.
    lines = tl.arange(0, SHAPE.block // LINE * CHUNK)[:, None]
    tokens = (first + lines % CHUNK) * SHAPE.block + lines // CHUNK * LINE + tl.arange(0, LINE)[None, :]
    values_ptr += row * strides[0]
    wait_for_previous(EARLY_LAUNCH)
    values = tl.load(values_ptr + tokens.to(tl.int64) * strides[1], tokens < vocabulary, other=float("-inf"))
    values = tl.reshape(values.to(tl.float32), [SHAPE.block // LINE, CHUNK, LINE])

    is_drawable = values > nothing(SHAPE)
    maxima = tl.max(tl.max(tl.where(is_drawable, values, nothing(SHAPE)), 0), 1)
    scale = scale_of(parameter(temperature, row, TEMPERATURE_STRIDE))
    weights = weigh(values, maxima[None, :, None], scale, SHAPE)
    # The softmax lets a NaN reach the sum, as torch does. Every other function gives it no weight.
    weights = tl.where(values <= nothing(SHAPE), 0.0, weights) if SPREADS_NAN else tl.where(is_drawable, weights, 0.0)

    blocks = first + tl.arange(0, CHUNK)
    summary_ptr += row * (2 * n_blocks)
    tl.store(summary_ptr + blocks, maxima, blocks < n_blocks)
    tl.store(summary_ptr + n_blocks + blocks, tl.sum(tl.sum(weights, 0), 1), blocks < n_blocks)
