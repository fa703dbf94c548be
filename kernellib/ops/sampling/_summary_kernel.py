"""The one pass over the whole input: the largest value and the mass of each block of tokens."""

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
    n_blocks = tl.cdiv(vocabulary, SHAPE.block)
    n_chunks = tl.cdiv(n_blocks, CHUNK)
    # At 151,936 tokens a row, an int32 offset wraps from row 14,134.
    row = (tl.program_id(0) // n_chunks).to(tl.int64)
    first = tl.program_id(0) % n_chunks * CHUNK
    # Eight threads share a block, a cache line at a time, so most of each reduction stays within a thread.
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
    weights = tl.where(values <= nothing(SHAPE), 0.0, weights) if SPREADS_NAN else tl.where(is_drawable, weights, 0.0)

    blocks = first + tl.arange(0, CHUNK)
    summary_ptr += row * (2 * n_blocks)
    tl.store(summary_ptr + blocks, maxima, blocks < n_blocks)
    tl.store(summary_ptr + n_blocks + blocks, tl.sum(tl.sum(weights, 0), 1), blocks < n_blocks)
