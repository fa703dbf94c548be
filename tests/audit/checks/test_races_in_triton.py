"""Races in global memory, between the programs of a Triton launch and between the warps of one."""

import itertools
import random
from functools import partial

import pytest
import triton
import triton.language as tl

from kernellib.audit.checks.run import analyse
from tests.audit.analysis import launching
from tests.audit.analysis.launching import (
    blamed_text,
    first_fault,
    known,
    launch,
    line_with,
    ranged,
    tensor,
)

assert_clean = partial(launching.assert_clean, skip=())
first_gap = partial(launching.first_gap, skip=())


@triton.jit(do_not_specialize=["n_rows", "n_columns", "pitch", "row_step", "batch_step"])
def scale_tiles(out, scales, n_rows, n_columns, pitch, row_step, batch_step, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    rows = tl.program_id(0) * row_step + tl.arange(0, HEIGHT)[:, None]
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    program = (tl.program_id(2) * 64 + tl.program_id(1)) * 64 + tl.program_id(0)
    cells = tl.program_id(2) * batch_step + rows * pitch + columns
    tl.store(out + cells, tl.load(scales + program), mask=(rows < n_rows) & (columns < n_columns))


def programs_overlap(grid, n_rows, n_columns, pitch, row_step, batch_step, height, width):
    owners = {}
    for program in itertools.product(*map(range, grid)):
        rows = range(program[0] * row_step, min(program[0] * row_step + height, n_rows))
        for row, column in itertools.product(rows, range(program[1] * width, min((program[1] + 1) * width, n_columns))):
            if owners.setdefault(program[2] * batch_step + row * pitch + column, program) != program:
                return True
    return False


@pytest.mark.parametrize(("height", "width", "warps"), [(8, 16, 1), (16, 32, 4)])
def test_tiles_agree_with_brute_force(height, width, warps):
    random_, outcomes = random.Random(height), set()
    for _ in range(40):
        n_rows, n_columns = random_.randint(1, 50), random_.randint(1, 70)
        pitch = max(n_columns + random_.choice([0, 0, 0, 7, -1]), 1)
        row_step, batch_step = height - random_.choice([0, 0, 0, 1]), n_rows * pitch - random_.choice([0, 0, 0, 1])
        grid = (triton.cdiv(n_rows, row_step), triton.cdiv(n_columns, width), random_.randint(1, 3))
        sizes = (n_rows, n_columns, pitch, row_step, batch_step)
        record = launch(
            scale_tiles, grid, tensor(1 << 20), tensor(1 << 14), *sizes, num_warps=warps, HEIGHT=height, WIDTH=width
        )
        expected = "fault" if programs_overlap(grid, *sizes, height, width) else "clean"
        assert analyse(record).verdict == expected, (grid, sizes)
        outcomes.add(expected)
    assert outcomes == {"fault", "clean"}


def test_a_race_names_both_accesses_and_the_byte_where_they_meet():
    record = launch(scale_tiles, 2, tensor(1024), tensor(2), 15, 16, 16, 7, 0, HEIGHT=8, WIDTH=16)
    race = first_fault(record, "race").race
    assert {race.first.witness.program, race.second.witness.program} == {(0, 0, 0), (1, 0, 0)}
    assert (race.space, race.offset_bytes // 4 // 16) == ("global", 7)


@triton.jit
def shift_left(values, out, n):
    offsets = tl.program_id(0) * 32 + tl.arange(0, 32)
    following = tl.load(values + offsets + 1, mask=offsets + 1 < n)
    tl.store(out + offsets, following, mask=offsets < n)


def test_a_shift_in_place_races_once_there_is_a_second_program():
    values = tensor(64)
    assert_clean(launch(shift_left, 1, values, values, 32))
    assert_clean(launch(shift_left, 2, values, tensor(64), 33))
    race = first_fault(launch(shift_left, 2, values, values, 33), "race").race
    assert (race.first.operation, race.first.source.line) == ("store", line_with(shift_left, "tl.store"))
    assert (race.second.operation, race.second.source.line) == ("load", line_with(shift_left, "tl.load"))
    assert race.offset_bytes == 32 * 4


@triton.jit
def scatter_rows(pool, rows, slots):
    slot, columns = tl.load(slots + tl.program_id(0)), tl.arange(0, 64)
    tl.store(pool + slot * 64 + columns, tl.load(rows + tl.program_id(0) * 64 + columns), mask=slot >= 0)


def scatter(slots, n_slots=4):
    return launch(scatter_rows, n_slots, tensor(64 * 10_000), tensor(64 * n_slots), slots)


@pytest.mark.parametrize(("low", "high"), [(-1, 99), (0, 0)])
def test_random_slots_are_assumed_to_be_distinct(low, high):
    (assumption,) = assert_clean(scatter(ranged(4, low, high))).assumptions
    assert "slots are distinct" in assumption.statement


@pytest.mark.parametrize(
    ("slots", "n_slots"),
    [
        (ranged(4, 0, 3, distinct=True), 4),
        (known([7, -1, 2, -1]), 4),
        (known(random.Random(0).sample(range(10_000), 10_000)), 10_000),
    ],
)
def test_slots_that_are_known_to_be_distinct_need_no_assumption(slots, n_slots):
    assert not assert_clean(scatter(slots, n_slots)).assumptions


@triton.jit
def scatter_to_pages(pool, rows, slots, lowest, highest):
    slot, columns = tl.load(slots + tl.program_id(0)), tl.arange(0, 64)
    clamped = tl.minimum(tl.maximum(slot, 0), 1599)
    cells = clamped // 16 * 1100 + clamped % 16 * 67 + columns
    tl.store(pool + cells, tl.load(rows + tl.program_id(0) * 64 + columns), mask=(slot >= lowest) & (slot <= highest))


@pytest.mark.parametrize(("lowest", "highest", "is_clean"), [(0, 1599, True), (-1, 1599, False), (0, 1600, False)])
def test_clamped_slots_are_distinct_only_where_the_mask_leaves_them_unchanged(lowest, highest, is_clean):
    record = launch(scatter_to_pages, 4, tensor(110_000), tensor(256), ranged(4, -5, 2000), lowest, highest)
    if is_clean:
        assert_clean(record)
    else:
        first_fault(record, "race")


@triton.jit
def move_rows(pool, sources, targets):
    source, target = tl.load(sources + tl.program_id(0)), tl.load(targets + tl.program_id(0))
    tl.store(pool + target * 32 + tl.arange(0, 32), 2 * tl.load(pool + source * 32 + tl.arange(0, 32)))


def test_two_tensors_of_random_slots_are_assumed_to_share_no_value():
    assumptions = assert_clean(launch(move_rows, 4, tensor(3200), ranged(4, 0, 99), ranged(4, 0, 99))).assumptions
    assert any("sources and targets are distinct" in it.statement for it in assumptions)
    first_fault(launch(move_rows, 2, tensor(3200), known([0, 1]), known([1, 2])), "race")


@pytest.mark.parametrize(("low", "high", "warns"), [(0, 2, True), (0, 3, False), (-1, 1, False)])
def test_more_indices_than_values_get_a_warning(low, high, warns):
    findings = assert_clean(scatter(ranged(4, low, high))).findings
    assert any(it.kind == "repeated-index" for it in findings) == warns


def test_a_known_duplicate_is_a_fault():
    race = first_fault(scatter(known([7, 3, 2, 3])), "race").race
    assert {race.first.witness.program[0], race.second.witness.program[0]} == {1, 3}


@triton.jit
def row_sums(out, x, parts, n_columns, MODE: tl.constexpr):
    """Each row is shared by several programs."""
    row, part = tl.program_id(0), tl.program_id(1)
    first = 0 if MODE == "all compute the whole" else part * 128
    total = tl.zeros([128], tl.float32)
    for start in range(first, n_columns, 128 * parts):
        total += tl.load(x + row * n_columns + start + tl.arange(0, 128))
    if MODE == "atomic":
        tl.atomic_add(out + row, tl.sum(total))
    elif MODE == "flag":
        tl.store(out + row, 1.0)
    else:
        tl.store(out + row, tl.sum(total))


def sums(mode):
    return launch(row_sums, (8, 2), tensor(8), tensor(8 * 1024), 2, 1024, num_warps=4, MODE=mode)


@pytest.mark.parametrize("mode", ["atomic", "flag", "all compute the whole"])
def test_atomics_and_equal_values_are_no_race(mode):
    assert_clean(sums(mode))


def test_partial_sums_that_overwrite_each_other_race():
    assert "tl.sum" in blamed_text(first_fault(sums("plain store"), "race"))


@triton.jit
def clamped_tail(out, x, n):
    offsets = tl.minimum(tl.program_id(0) * 64, n - 64) + tl.arange(0, 64)
    tl.store(out + offsets, tl.exp(tl.load(x + offsets)) * 3)


def test_a_last_tile_that_recomputes_the_same_elements_is_no_race():
    assert_clean(launch(clamped_tail, 2, tensor(100), tensor(100), 100))


@triton.jit
def take_ticket(counter, out, BARRIER: tl.constexpr, SHARES: tl.constexpr):
    ticket = tl.load(counter)
    if SHARES:
        tl.store(out + tl.arange(0, 128), ticket)
    if BARRIER:
        tl.debug_barrier()
    tl.store(counter, ticket + 1)


@pytest.mark.parametrize(("warps", "barrier", "shares"), [(1, False, True), (4, True, True), (4, False, False)])
def test_a_scalar_that_is_updated_in_place(warps, barrier, shares):
    assert_clean(launch(take_ticket, 1, tensor(1), tensor(128), num_warps=warps, BARRIER=barrier, SHARES=shares))


def test_another_warp_may_read_the_scalar_after_its_update():
    record = launch(take_ticket, 1, tensor(1), tensor(128), num_warps=4, BARRIER=False, SHARES=True)
    finding = first_fault(record, "race")
    assert finding.race.second.witness.thread[0] >= 32
    assert "tl.debug_barrier()" in finding.advice


@triton.jit
def locked_add(total, x, lock):
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    columns = tl.arange(0, 32)
    tl.store(total + columns, tl.load(total + columns) + tl.load(x + tl.program_id(0) * 32 + columns))
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


def test_accesses_under_a_lock_are_never_called_a_race():
    gap = first_gap(launch(locked_add, 4, tensor(32), tensor(128), known([0])))
    assert "may order them" in gap.reason
    assert gap.checks == ("race",)


@triton.jit
def swizzled_tiles(out, n_down, n_across):
    row, column = tl.swizzle2d(tl.program_id(0) // n_across, tl.program_id(0) % n_across, n_down, n_across, 8)
    cells = (row * 16 + tl.arange(0, 16)[:, None]) * n_across * 16 + column * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + cells, tl.program_id(0))


def test_swizzled_tiles_are_disjoint():
    assert_clean(launch(swizzled_tiles, 300 * 77, tensor(300 * 77 * 256), 300, 77))


@triton.jit
def ragged_rows(out, starts, EXTRA: tl.constexpr):
    first, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    for start in range(first, end, 16):
        rows = start + tl.arange(0, 16)[:, None]
        tl.store(out + rows * 8 + tl.arange(0, 8)[None, :], tl.program_id(0), mask=rows < end + EXTRA)


def test_ragged_sequences_keep_to_their_own_rows():
    starts = known([0, 5, 5, 40, 1000])
    assert_clean(launch(ragged_rows, 4, tensor(9000), starts, EXTRA=0))
    first_fault(launch(ragged_rows, 4, tensor(9000), starts, EXTRA=1), "race")


@triton.jit
def flattened_tiles(out, x, n_down, n_across, depth):
    for tile in tl.range(tl.program_id(0), n_down * n_across, tl.num_programs(0), flatten=True):
        row, column = tl.swizzle2d(tile // n_across, tile % n_across, n_down, n_across, 8)
        total = tl.zeros([16, 16], tl.float32)
        for step in range(depth):
            total += tl.load(x + tile + step)
        rows, columns = row * 16 + tl.arange(0, 16)[:, None], column * 16 + tl.arange(0, 16)[None, :]
        tl.store(out + rows * n_across * 16 + columns, total)


def test_a_persistent_kernel_with_flattened_loops():
    assert_clean(launch(flattened_tiles, 7, tensor(30 * 11 * 256), tensor(999), 30, 11, 5, num_warps=2))


@triton.jit
def overlapping_rows(out, x, weights, share, n_rows):
    columns = tl.arange(0, 128)[None, :]
    for first in range(tl.program_id(0) * share, (tl.program_id(0) + 1) * share, 32):
        rows = (first + tl.arange(0, 32)).to(tl.int64)[:, None]
        values = tl.load(x + rows * 128 + columns, rows < n_rows, 0.0).to(tl.float32)
        gated = tl.sigmoid(values) * tl.load(weights + columns).to(tl.float32)
        tl.store(out + rows * 128 + columns, gated.to(tl.float16), rows < n_rows)


def test_tiles_that_overlap_and_compute_the_same_rows_are_no_fault():
    halves = [tensor(1056 * 128, "float16") for _ in range(3)]
    assert not analyse(launch(overlapping_rows, 132, *halves, 8, 1056, num_warps=4)).faults


@triton.jit
def scatter_with_a_stride(pool, slots, stride):
    tl.store(pool + tl.load(slots + tl.program_id(0)) * stride, tl.program_id(0))


def test_a_pool_of_one_slot_whose_stride_is_zero():
    assert assert_clean(launch(scatter_with_a_stride, 4, tensor(1), ranged(4, 0, 0), 0)).assumptions
    first_fault(launch(scatter_with_a_stride, 4, tensor(9), ranged(4, 0, 8), 0), "race")


@triton.jit
def by_rows(out, values, pitch, n, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    flat = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + flat // WIDTH * pitch + flat % WIDTH, tl.load(values + flat, flat < n), flat < n)


@pytest.mark.parametrize(("pitch", "verdict"), [(14_336, "clean"), (14_320, "fault")])
@pytest.mark.parametrize(("block", "warps"), [(512, 4), (4096, 32)])
@pytest.mark.parametrize("rows", [2, 100_000])
def test_a_flat_offset_that_is_divided_into_rows(pitch, verdict, block, warps, rows):
    n = rows * 14_336
    record = launch(by_rows, n // block, tensor(n), tensor(n), pitch, n, num_warps=warps, WIDTH=14_336, BLOCK=block)
    assert analyse(record).verdict == verdict


@triton.jit
def halve_and_mirror(out, scratch, values, WAITS_AGAIN: tl.constexpr):
    lanes = tl.arange(0, 128)
    numbers, limit = tl.load(values + lanes), tl.load(values)
    while limit > 1.0:
        tl.store(scratch + lanes, numbers * 0.5)
        tl.debug_barrier()
        numbers, limit = tl.load(scratch + 127 - lanes), limit * 0.5
        if WAITS_AGAIN:
            tl.debug_barrier()
    tl.store(out + lanes, numbers)


@pytest.mark.parametrize("waits_again", [True, False])
def test_barriers_in_a_loop_whose_length_depends_on_floats(waits_again):
    record = launch(halve_and_mirror, 1, tensor(128), tensor(128), tensor(128), num_warps=4, WAITS_AGAIN=waits_again)
    assert (analyse(record).checks["race"] == "proved") == waits_again
