"""Device helpers that make an output's random numbers, and choose an index in proportion to weights."""

import triton
import triton.language as tl


@triton.jit
def word_of(words_ptr: tl.tensor, word: tl.tensor, output: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    """Return an output's seed or offset. It comes from a tensor if there is one, and is otherwise `word`."""
    if words_ptr is not None:
        word = tl.load(words_ptr + output * STRIDE)
    return word.to(tl.int64)


@triton.jit
def uniforms(stream: tl.tuple, attempt: tl.tensor) -> tl.tuple:
    """Return two numbers in (0, 1]. The offset, the output and the attempt each have a part of Philox's counter."""
    seed, offset, output = stream
    counter = offset.to(tl.uint32), (offset >> 32).to(tl.uint32), output.to(tl.uint32), attempt.to(tl.uint32)
    first, second, _, _ = tl.philox(seed, counter[0], counter[1], counter[2], counter[3])
    return (first.to(tl.float32) + 0.5) * 2.0**-32, (second.to(tl.float32) + 0.5) * 2.0**-32


@triton.jit
def pick(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """Choose an index along the last axis, in proportion to its weight."""
    AXIS: tl.constexpr = len(weights.shape) - 1
    SIZE: tl.constexpr = weights.shape[AXIS]
    # An index without weight gets the end -1, so it is never chosen, however the sums round.
    ends = tl.where(weights > 0, tl.cumsum(weights, AXIS), -1.0)
    places = tl.where(ends >= uniform * tl.max(ends, AXIS, keep_dims=True), tl.arange(0, SIZE).to(tl.float32), SIZE)
    return tl.min(places, -1).to(tl.int32) & (SIZE - 1)
