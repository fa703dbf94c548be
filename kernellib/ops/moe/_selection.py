"""Exact top-k of int32 keys, with ties to the lower place. A tile is [row, thread, place within the thread]."""

import triton
import triton.language as tl

# Both lie below the key of every number, -inf included.
TAKEN = tl.constexpr(-(2**31))
EXCLUDED = tl.constexpr(-(2**31) + 1)
# A word's high 27 bits hold a key's distance below its row's best. The low 5 hold its place, or its thread.
PLACE_BITS = tl.constexpr(5)
PLACE_MASK = tl.constexpr(2**5 - 1)
# Words can tell apart 32 threads of 32 places. Padded groups may need more: 3 groups of 300 experts take 4 x 512.
NEARBY_PLACES = tl.constexpr(2**5 * 2**5)
# The largest distance, which spans a factor of 65,536 between two scores. With one more, `word + 1` could wrap.
FAR = tl.constexpr(2**27 - 2)


@triton.jit
def ordered(merits: tl.tensor) -> tl.tensor:
    """Integers that sort as the floats do. NaN counts as -inf."""
    bits = tl.maximum(merits, float("-inf")).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def row_max(tile: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tile, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def keep_best_groups(
    keys: tl.tensor, merits: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr, TWO: tl.constexpr
) -> tl.tensor:
    """Exclude the keys of all but the best groups. With TWO, a group counts as the sum of its two best merits."""
    ROWS: tl.constexpr = keys.shape[0]
    PADDED_GROUPS: tl.constexpr = triton.next_power_of_2(GROUPS)
    SIZE: tl.constexpr = keys.shape[1] * keys.shape[2] // PADDED_GROUPS
    merits = merits.reshape(ROWS, PADDED_GROUPS, SIZE)
    merit = tl.max(merits, 2, keep_dims=True)
    if TWO:
        is_best = merits == merit
        runner_up = tl.max(tl.where(is_best, float("-inf"), merits), 2, keep_dims=True)
        merit += tl.where(tl.sum(tl.where(is_best, 1.0, 0.0), 2, keep_dims=True) > 1, merit, runner_up)
    key = ordered(merit)
    group = tl.arange(0, PADDED_GROUPS)[None, :, None]
    rank = tl.zeros_like(key)
    # A group's rank is the number of groups ahead of it. No iteration waits for the result of another.
    for other in tl.range(GROUPS, loop_unroll_factor=8):
        other_key = tl.sum(tl.where(group == other, key, 0), 1, keep_dims=True)
        rank += (other_key + (other < group) > key).to(tl.int32)
    return tl.where(rank < KEPT, keys.reshape(ROWS, PADDED_GROUPS, SIZE), EXCLUDED).reshape(keys.shape)


@triton.jit
def best_nearby(keys: tl.tensor, turns: tl.tensor, TOPK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The place chosen in each turn, and the last one's distance below the best. If that is FAR, discard the places.

    A thread's words are distinct, so its next candidate is the smallest one at or above a floor. Subtracting the floor
    makes the words already taken wrap to large numbers. Hopper subtracts and takes a minimum in one instruction.
    """
    PER_THREAD: tl.constexpr = keys.shape[2]
    tl.static_assert(keys.shape[1] <= PLACE_MASK + 1 and PER_THREAD <= PLACE_MASK + 1)
    thread = tl.arange(0, keys.shape[1]).to(tl.uint32)[None, :, None]
    distance = tl.minimum(tl.sub(row_max(keys), keys, sanitize_overflow=False).to(tl.uint32, bitcast=True), FAR)
    words = (distance << PLACE_BITS) + tl.arange(0, PER_THREAD).to(tl.uint32)[None, None, :]
    floor = tl.zeros([keys.shape[0], keys.shape[1], 1], tl.uint32)
    winner = tl.zeros([keys.shape[0], 1, 1], tl.uint32)
    places = tl.zeros_like(turns)
    for turn in range(TOPK):
        above_floor = tl.min(tl.sub(words, floor, sanitize_overflow=False), 2, keep_dims=True)
        # A thread with nothing left offers the largest word, 2**32 - 1.
        offer = tl.minimum(above_floor, ~floor) + floor
        winner = tl.min((offer >> PLACE_BITS << PLACE_BITS) | thread, 1, keep_dims=True)
        won = (winner & PLACE_MASK) == thread
        floor = tl.where(won, tl.add(offer, 1, sanitize_overflow=False), floor)
        place = tl.max(tl.where(won, thread * PER_THREAD + (offer & PLACE_MASK), 0), 1, keep_dims=True)
        places = tl.where(turns == turn, place.to(tl.int32), places)
    return places, (winner >> PLACE_BITS).to(tl.int32)


@triton.jit
def best_anywhere(keys: tl.tensor, turns: tl.tensor, TOPK: tl.constexpr) -> tl.tensor:
    """The place chosen in each turn, however far apart the keys are. It takes about four times the instructions."""
    every_place = (
        tl.arange(0, keys.shape[1])[None, :, None] * keys.shape[2] + tl.arange(0, keys.shape[2])[None, None, :]
    )
    places = tl.zeros_like(turns)
    for turn in range(TOPK):
        place = -row_max(tl.where(keys == row_max(keys), -every_place, TAKEN))
        keys = tl.where(every_place == place, TAKEN, keys)
        places = tl.where(turns == turn, place, places)
    return places
