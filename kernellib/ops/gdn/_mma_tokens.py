"""Up to eight tokens of a head: their vectors in shared memory, and their recurrence on one row's sums.

A token turns the state into `alpha * S + w k`, with k as it was loaded. So it turns the row's product with any vector x
into `alpha * S.x + w * k.x`, and the recurrence needs only the first state's products and those between the vectors.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, range_constexpr

from kernellib.ops._hopper import ptx
from kernellib.ops._launch.operation import VECTOR_BYTES
from kernellib.ops.gdn._cute_common import HEAD_SIZE, Inputs, gates, inverse_norm
from kernellib.ops.gdn._mma_state import GROUPS, Place, Staging, Words, load_vector, vectors_times

# The threads that copy one bf16 vector.
CHUNKS = 2 * HEAD_SIZE // VECTOR_BYTES


class Loaded(NamedTuple):
    values: list[Any]  # The thread's own row of each token's v.
    gate_inputs: list[Any]  # Of token `lane`.


class Steps(NamedTuple):
    """Each has an entry for each token. The weights and the outputs are those of the thread's own row."""

    alphas: list[Float32]
    weights: list[Float32]
    outputs: list[Float32]


@cute.jit
def start_loads(staging: cutlass.Constexpr, place: Place, inputs: Inputs) -> Loaded:
    """The places of tokens that the call lacks get its last token again, and `recur` leaves them out."""
    mQ, mK, mV, mA, mB, mALog, mDtBias = inputs
    request, head, last = place.request, place.head, mV.shape[1] - 1
    key_head = ptx.divide(head, mV.shape[2] // mK.shape[2])[0]
    own_vector, chunk = ptx.divide(place.row, CHUNKS)
    for first in range_constexpr(0, 2 * staging.tokens, GROUPS):
        vector = first + own_vector
        k_at, q_at = [mX[request, cutlass.min(vector >> 1, last), key_head, None].iterator.toint() for mX in (mK, mQ)]
        if vector < 2 * staging.tokens:
            source = ptx.select(vector & 1 == 0, k_at, q_at) + chunk * VECTOR_BYTES
            ptx.copy_vector(staging.vector_at(vector) + chunk * VECTOR_BYTES, source)
    values = [mV[request, cutlass.min(token, last), head, place.row] for token in range(staging.tokens)]
    own = cutlass.min(place.lane, last)
    return Loaded(values, [mA[request, own, head], mB[request, own, head], mALog[head], mDtBias[head]])


def load_octets(staging: Staging, place: Place) -> list[Words]:
    """The tokens' vectors, eight at a time, of which each group holds one."""
    firsts = range(0, 2 * staging.tokens, GROUPS)
    return [load_vector(staging, place, cutlass.min(first + place.group, 2 * staging.tokens - 1)) for first in firsts]


def load_keys(staging: Staging, place: Place) -> Words:
    """Group t gets the k of token t."""
    return load_vector(staging, place, 2 * cutlass.min(place.group, staging.tokens - 1))


@cute.jit
def tabulate(
    staging: cutlass.Constexpr,
    place: Place,
    octets: list[Words],
    others: list[Words],
    first: cutlass.Constexpr,
    count: cutlass.Constexpr,
    factors: list[Any],
) -> None:
    """For one warp: put the products of `count` vectors from `first` on, which are `others`, into the table.

    Each product is multiplied by the factor of the group's first or second vector.
    """
    for octet in range_constexpr(len(octets)):
        products = vectors_times(others[0], others[-1], octets[octet])
        column = octet * GROUPS + 2 * place.member
        for half in range_constexpr(len(others)):
            vector, pair = half * GROUPS + place.group, [factors[half] * products[2 * half + at] for at in range(2)]
            if (vector < count) & (column < 2 * staging.tokens):
                ptx.store_vector(staging.product_at(first + vector, column), pair)


def load_products(staging: Staging, vector: int, first: int = 0) -> dict[int, Float32]:
    """A vector's products with the tokens' vectors from `first` on."""
    width = min(4, 2 * staging.tokens)
    starts = range(first // width * width, 2 * staging.tokens, width)
    loaded = [each for start in starts for each in ptx.load_numbers(staging.product_at(vector, start), width)]
    return {other: product for other, product in enumerate(loaded, starts[0]) if other >= first}


def recur(staging: Staging, loaded: Loaded, sums: list[Float32], n_tokens: Any, normalise: bool) -> Steps:
    """`sums` are the row's products with k0, q0, k1, q1 and so on."""
    lane_gates = gates(*(each.to(Float32) for each in loaded.gate_inputs))
    sums, steps = list(sums), Steps([], [], [])
    for token in range(staging.tokens):
        k, q = 2 * token, 2 * token + 1
        alpha, beta = (cute.arch.shuffle_sync(gate, token) for gate in lane_gates) if staging.tokens > 1 else lane_gates
        products, k_norm, q_norm = load_products(staging, k, k), Float32(1.0), Float32(1.0)
        if normalise:
            # Rounding a scaled vector to bf16 again would lose digits, so the lengths are applied to the products.
            k_norm = inverse_norm(products[k])
            q_norm = inverse_norm(ptx.as_number(ptx.load_word(staging.product_at(q, q))))
        weight = k_norm * beta * (loaded.values[token].to(Float32) - k_norm * alpha * sums[k])
        if token:
            alpha = ptx.select(token < n_tokens, alpha, Float32(1.0))
            weight = ptx.select(token < n_tokens, weight, Float32(0.0))
        for later in range(q, 2 * staging.tokens):
            sums[later] = alpha * sums[later] + weight * products[later]
        for entries, entry in zip(steps, (alpha, weight, q_norm * sums[q]), strict=True):
            entries.append(entry)
    return steps


def fade(steps: Steps) -> tuple[Float32, list[Float32]]:
    """What is left, after the last token, of the first state and of each token's weight."""
    decay, weights = Float32(1.0), []
    for alpha, weight in zip(reversed(steps.alphas), reversed(steps.weights), strict=True):
        weights.append(decay * weight)
        decay *= alpha
    return decay, weights[::-1]


@cute.jit
def store_outputs(place: Place, mOutput: cute.Tensor, outputs: list[Float32]) -> None:
    for token in range_constexpr(len(outputs)):
        if Int32(token) < mOutput.shape[1]:
            mOutput[place.request, token, place.head, place.row] = outputs[token].to(mOutput.element_type)
