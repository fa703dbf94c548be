"""Up to eight tokens as a warp holds them, and their recurrence on a tile's sums.

Token t adds `w_t k_t` to each row, with k as it was loaded. With S the first state and D(s, t) the decay from after
token s to after token t, where s = -1 stands for S:

    w_t = gain_t * (v_t - norm_t * (D(-1, t) S.k_t + sum over s < t of D(s, t) w_s k_s.k_t))
    output_t = D(-1, t) S.q_t + sum over s <= t of D(s, t) w_s k_s.q_t, and then scaled

Only w depends on the row, so all the factors are worked out once, while the state is on its way.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32

from kernellib.ops._hopper import ptx
from kernellib.ops.gdn._cute_common import Inputs, gates, inverse_norm
from kernellib.ops.gdn._mma_state import (
    MEMBERS,
    TILE_ROWS,
    Place,
    Result,
    Share,
    Words,
    add_weighted,
    load_vector,
    times_keys,
)

# The tokens that one `mma.sync` takes.
GROUP = 8


class Loaded(NamedTuple):
    """Group t holds the k and the q of token t. The rest is for the member's two tokens."""

    keys: Words
    queries: Words
    values: list[Result]  # For each tile.
    gate_inputs: list[list[Float32]]


class Factors(NamedTuple):
    """Each is a pair, for the member's two tokens, unless its comment says otherwise."""

    alphas: list[Float32]
    gains: list[Float32]
    recalls: list[Float32]  # Of the first state's sum with k, in w.
    overlaps: list[list[Float32]]  # Of w_s in w, for each earlier step s.
    reads: list[Float32]  # Of the member's two weights in the output of token `group`.
    decays: list[Float32]  # D(-1, t).
    scales: list[Float32]


def own_tokens(place: Place) -> list[Int32]:
    return [2 * place.member, 2 * place.member + 1]


def load_tokens(share: Share, place: Place, inputs: Inputs) -> Loaded:
    """Threads past the last token read it again, and `prepare` leaves them out."""
    mQ, mK, mV, mA, mB, mALog, mDtBias = inputs
    request, head, last = place.request, place.head, mV.shape[1] - 1
    key_head = ptx.divide(head, mV.shape[2] // mK.shape[2])[0]
    keys, queries = (
        load_vector(share, place, mX[request, cutlass.min(place.group, last), key_head, None]) for mX in (mK, mQ)
    )
    tokens = [cutlass.min(token, last) for token in own_tokens(place)]
    rows = [[place.row + tile * TILE_ROWS + row for row in range(2)] for tile in range(share.tiles)]
    values = [[mV[request, token, head, row] for row in each for token in tokens] for each in rows]
    gate_inputs = [[mA[request, token, head], mB[request, token, head], mALog[head], mDtBias[head]] for token in tokens]
    return Loaded(keys, queries, values, gate_inputs)


def later_products(place: Place, alphas: list[Float32]) -> tuple[list[Float32], Float32]:
    """For each of the member's two decays, the product of the later ones among the group's eight. Also that of all.

    They are products and not quotients, since a decay may be 0.
    """
    total, later = alphas[0] * alphas[1], Float32(1.0)
    for distance in (1, 2):
        other = cute.arch.shuffle_sync_bfly(total, distance)
        total, later = total * other, ptx.select(place.member & distance == 0, later * other, later)
    return [later * alphas[1], later], total


def prepare(place: Place, loaded: Loaded, n_tokens: Any, scale: Float32, normalise: bool) -> Factors:
    shuffle, tokens = cute.arch.shuffle_sync, own_tokens(place)
    one, zero = Float32(1.0), Float32(0.0)
    both_gates = [gates(*(each.to(Float32) for each in inputs)) for inputs in loaded.gate_inputs]
    alphas = [ptx.select(token < n_tokens, alpha, one) for token, (alpha, _) in zip(tokens, both_gates, strict=True)]
    betas = [ptx.select(token < n_tokens, beta, zero) for token, (_, beta) in zip(tokens, both_gates, strict=True)]
    # Group t works out D(s, t), by leaving out the decays after token t.
    between, so_far = later_products(place, [ptx.select(tokens[e] <= place.group, alphas[e], one) for e in (0, 1)])
    gram = times_keys(loaded.keys, loaded.queries, loaded.keys)
    with_keys = [ptx.select(tokens[e] < place.group, gram[e] * between[e], zero) for e in (0, 1)]
    reads = [ptx.select(tokens[e] <= place.group, gram[2 + e] * between[e], zero) for e in (0, 1)]

    # The member now fetches what the groups of its own two tokens have found.
    groups = [MEMBERS * token for token in tokens]
    decays, norms, scales = [shuffle(so_far, lane) for lane in groups], [one, one], [scale, scale]
    if normalise:
        # Rounding a scaled vector to bf16 again would lose digits, so the lengths are applied to the products.
        squares = times_keys(loaded.queries, loaded.queries, loaded.queries)
        norms = [inverse_norm(shuffle(gram[e], groups[e] + place.member)) for e in (0, 1)]
        scales = [scale * inverse_norm(shuffle(squares[e], groups[e] + place.member)) for e in (0, 1)]
    gains = [norms[e] * betas[e] for e in (0, 1)]
    losses = [-gains[e] * norms[e] for e in (0, 1)]
    steps = range(n_tokens - 1 if isinstance(n_tokens, int) else GROUP - 1)
    overlaps = [[losses[e] * shuffle(with_keys[s % 2], groups[e] + s // 2) for e in (0, 1)] for s in steps]
    return Factors(alphas, gains, [losses[e] * decays[e] for e in (0, 1)], overlaps, reads, decays, scales)


def recur(place: Place, factors: Factors, values: Result, with_k: Result, with_q: Result) -> tuple[Result, Result]:
    """From the first state's sums with each k and each q, the weights w and the outputs."""
    weights = [factors.gains[at % 2] * values[at].to(Float32) + factors.recalls[at % 2] * with_k[at] for at in range(4)]
    for step, overlaps in enumerate(factors.overlaps):
        # This step's weights are complete, and every later token takes them into account.
        done = [cute.arch.shuffle_sync(weights[row + step % 2], MEMBERS * place.group + step // 2) for row in (0, 2)]
        weights = [weights[at] + overlaps[at % 2] * done[at // 2] for at in range(4)]
    outputs = add_weighted([factors.decays[at % 2] * with_q[at] for at in range(4)], weights, factors.reads)
    return weights, [factors.scales[at % 2] * outputs[at] for at in range(4)]


@cute.jit
def store_outputs(
    place: Place, tile: cutlass.Constexpr, mOutput: cute.Tensor, outputs: Result, live: Boolean, filler: Float32
) -> None:
    for e in cutlass.range_constexpr(2):
        token = 2 * place.member + e
        if token < mOutput.shape[1]:
            for row in cutlass.range_constexpr(2):
                output = ptx.select(live, outputs[2 * row + e], filler).to(mOutput.element_type)
                mOutput[place.request, token, place.head, place.row + tile * TILE_ROWS + row] = output
