import numpy as np
import pytest
import triton
import triton.language as tl

from tests.audit.analysis.launching import (
    assert_clean,
    blamed_text,
    first_fault,
    first_gap,
    known,
    launch,
    line_with,
    ranged,
    tensor,
)


@triton.jit
def walk(x, n_rows, stride, MODE: tl.constexpr):
    offsets = tl.arange(0, 32)
    for row in range(n_rows):
        if MODE == "pointer":
            tl.store(x + offsets, 1.0)
            x += stride
        elif MODE == "offset":
            tl.store(x + offsets, 1.0)
            offsets += stride
        else:
            start = row * stride
            tl.store(x + start + offsets, 1.0)


@pytest.mark.parametrize(("mode", "text"), [("offset", "offsets += stride"), ("counter", "start = row * stride")])
def test_a_late_iteration_wraps(mode, text):
    assert_clean(launch(walk, 1, tensor(2**33), 2**21, 1024, MODE=mode))
    fault = first_fault(launch(walk, 1, tensor(2**33), 2**22, 1024, MODE=mode), "overflow")
    assert text in blamed_text(fault)
    assert [(i.loop.line, i.index) for i in fault.witness.iterations] == [(line_with(walk, "for row"), 2**21)]


def test_a_pointer_advances_in_64_bits():
    assert_clean(launch(walk, 1, tensor(2**33), 2**23, 1024, MODE="pointer"))
    first_fault(launch(walk, 1, tensor(2**33), 2**23 + 1, 1024, MODE="pointer"), "out-of-bounds")


@triton.jit
def grid_stride(x, n):
    for start in range(tl.program_id(0) * 128, n, tl.num_programs(0) * 128):
        offsets = start + tl.arange(0, 128)
        tl.store(x + offsets, 1.0, offsets < n)


def test_the_counter_itself_wraps():
    last = 2**31 - 132 * 128
    assert_clean(launch(grid_stride, 132, tensor(last), last))
    fault = first_fault(launch(grid_stride, 132, tensor(last + 1), last + 1), "overflow")
    assert fault.line == line_with(grid_stride, "for start")
    assert "goes on when it should end" in fault.message


@triton.jit
def matmul(a, b, c, m, n, k, MASK_K: tl.constexpr, PERSISTENT: tl.constexpr):
    tiles_m, tiles_n = tl.cdiv(m, 64), tl.cdiv(n, 64)
    for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=PERSISTENT):
        tile_m, tile_n = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, 8)
        rows, columns, depth = tile_m * 64 + tl.arange(0, 64), tile_n * 64 + tl.arange(0, 64), tl.arange(0, 32)
        total = tl.zeros([64, 64], tl.float32)
        for step in range(tl.cdiv(k, 32)):
            inner = step * 32 + depth
            inside = inner < k if MASK_K else inner >= 0
            left = tl.load(a + (rows % m)[:, None] * 4096 + inner[None, :], inside[None, :])
            right = tl.load(b + inner[:, None] * 4096 + (columns % 4096)[None, :], inside[:, None])
            total = tl.dot(left, right, total)
        tl.store(c + rows[:, None] * n + columns[None, :], total, (rows < m)[:, None] & (columns < n)[None, :])


@pytest.mark.parametrize("persistent", [False, True])
def test_pipelined_matmul_with_swizzled_tiles(persistent):
    def run(k, masked):
        m, n = 10_000, 4096
        tensors = tensor(m * 4096, "float16"), tensor(k * n, "float16"), tensor(m * n)
        return launch(matmul, 132, *tensors, m, n, k, MASK_K=masked, PERSISTENT=persistent, num_warps=4)

    assert "cp.async" in run(4000, masked=False).ptx
    assert_clean(run(4000, masked=False))
    assert_clean(run(4001, masked=True))
    assert first_fault(run(4001, masked=False), "out-of-bounds").tensor == "b"


@triton.jit
def varlen(x, starts, MASKED: tl.constexpr):
    sequence, head = tl.program_id(0) // 4, tl.program_id(0) % 4
    start, end = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    for chunk in range(tl.cdiv(end - start, 64)):
        token = chunk * 64 + tl.arange(0, 64)
        tl.store(x + (start + token) * 4 + head, 1.0, token < end - start if MASKED else None)


def test_sequences_of_different_lengths():
    starts = known([0, 100, 100, 7000, 7128])
    assert_clean(launch(varlen, 16, tensor(7128 * 4), starts, MASKED=True))
    assert_clean(launch(varlen, 16, tensor(7128 * 4), starts, MASKED=False))
    fault = first_fault(
        launch(varlen, 16, tensor(7129 * 4), known([0, 100, 100, 7000, 7129]), MASKED=False), "out-of-bounds"
    )
    assert {loaded.value for loaded in fault.witness.loaded} == {7000, 7129}
    assert first_fault(launch(varlen, 20, tensor(7128 * 4), starts, MASKED=True), "out-of-bounds").tensor == "starts"


@triton.jit
def paged(out, cache, table, lengths, table_width, page_size, STAGES: tl.constexpr, WIDE: tl.constexpr):
    request = tl.program_id(0)
    length = tl.load(lengths + request)
    per_split = tl.cdiv(length, tl.num_programs(1))
    start = tl.program_id(1) * per_split
    end = tl.minimum(start + per_split, length)
    total = tl.zeros([32, 32], tl.float32)
    for first in tl.range(start, end, 32, num_stages=STAGES):
        token = first + tl.arange(0, 32)
        page = tl.load(table + request * table_width + token // page_size, token < end, other=0)
        if WIDE:
            page = page.to(tl.int64)
        slot = page * page_size + token % page_size
        keys = tl.load(cache + slot[:, None] * 32 + tl.arange(0, 32)[None, :], (token < end)[:, None], other=0.0)
        total = tl.dot(keys, keys, total)
    tl.store(out + request, tl.sum(total))


def attend(table, lengths, n_pages, stages, wide=True):
    tensors = tensor(8), tensor(n_pages * 16 * 32, "float16"), table, lengths
    return launch(paged, (8, 4), *tensors, 128, 16, STAGES=stages, WIDE=wide, num_warps=2)


@pytest.mark.parametrize("stages", [1, 3, 5])
def test_block_table_of_any_pages(stages):
    n_pages, lengths = 10**8, ranged(8, 0, 2048)
    table = ranged(8 * 128, 0, n_pages - 1)
    assert_clean(attend(table, lengths, n_pages, stages))
    assert first_fault(attend(table, lengths, n_pages - 1, stages), "out-of-bounds").tensor == "cache"
    assert first_fault(attend(table, ranged(8, 0, 2049), n_pages, stages), "out-of-bounds").tensor == "table"
    fault = first_fault(attend(table, lengths, n_pages, stages, wide=False), "overflow")
    assert ("table", 2**22) in [(loaded.tensor, loaded.value) for loaded in fault.witness.loaded]


@pytest.mark.parametrize("stages", [1, 3, 5])
def test_block_table_padded_with_minus_one(stages):
    lengths = np.array([0, 1, 16, 17, 1000, 2048, 1777, 31])
    table = np.where(np.arange(128) * 16 < lengths[:, None], np.arange(1024).reshape(8, 128), -1)
    assert_clean(attend(known(table), known(lengths), 1024, stages))
    table[6, 70] = -1
    fault = first_fault(attend(known(table), known(lengths), 1024, stages), "out-of-bounds")
    assert fault.witness.program == (6, 2, 0)
    assert ("table", 6 * 128 + 70, -1) in [(v.tensor, v.element, v.value) for v in fault.witness.loaded]


@triton.jit
def binary_search(out, haystack, needles, n, READ_RESULT: tl.constexpr):
    needle = tl.load(needles + tl.program_id(0))
    low, high = 0, n
    while low < high:
        middle = (low + high) // 2
        if tl.load(haystack + middle) < needle:
            low = middle + 1
        else:
            high = middle
    tl.store(out + tl.program_id(0), tl.load(haystack + low) if READ_RESULT else low)


def test_binary_search():
    out = tensor(4, "int32")
    assert_clean(launch(binary_search, 4, out, tensor(10**6, "int32"), tensor(4, "int32"), 10**6, READ_RESULT=False))
    haystack = known(range(0, 200, 2))
    assert_clean(launch(binary_search, 4, out, haystack, ranged(4, 0, 198), 100, READ_RESULT=True))
    fault = first_fault(
        launch(binary_search, 4, out, haystack, ranged(4, 0, 199), 100, READ_RESULT=True), "out-of-bounds"
    )
    assert fault.line == line_with(binary_search, "READ_RESULT else")


@triton.jit
def linked_list(x, following):
    node = tl.program_id(0)
    while node >= 0:
        tl.store(x + node, 1.0)
        node = tl.load(following + node)


def test_linked_list():
    assert_clean(launch(linked_list, 4, tensor(1000), ranged(1000, -1, 999)))
    assert_clean(launch(linked_list, 1, tensor(4), known([2, 999, 3, -1])))
    fault = first_fault(launch(linked_list, 1, tensor(4), known([2, 0, 3, 4, -1])), "out-of-bounds")
    assert fault.witness.iterations[0].index == 3


@triton.jit
def running_sum(x, lengths, n):
    position = 0
    for i in range(n):
        tl.store(x + position, 1.0)
        position += tl.load(lengths + i)


def test_running_sum():
    assert_clean(launch(running_sum, 1, tensor(10**6 * 7), ranged(10**6, 0, 7), 10**6))
    lengths = [50, 1, 1, 1, 9, 1, 1000]
    assert_clean(launch(running_sum, 1, tensor(64), known(lengths), 7))
    assert (
        first_fault(launch(running_sum, 1, tensor(63), known(lengths), 7), "out-of-bounds").landing.offset_bytes
        == 63 * 4
    )
    assert "no closed form" in first_gap(launch(running_sum, 1, tensor(10**6), known([1, 2] * 10**6), 10**6)).reason


@triton.jit
def triangle(x, n):
    for row in range(n):
        for column in range(0, row + 1, 32):
            offsets = column + tl.arange(0, 32)
            tl.store(x + row * (row + 1) // 2 + offsets, 1.0, offsets <= row)


def test_inner_bound_depends_on_the_outer_loop():
    assert_clean(launch(triangle, 1, tensor(3000 * 3001 // 2), 3000))
    fault = first_fault(launch(triangle, 1, tensor(3000 * 3001 // 2 - 1), 3000), "out-of-bounds")
    assert [iteration.index for iteration in fault.witness.iterations] == [2999, 2999 // 32]


@triton.jit
def count_down(x, start, step):
    position = start
    while position >= 0:
        tl.store(x + position, 1.0)
        position -= step
    tl.store(x + position + 2, 1.0)


def test_value_after_the_loop():
    assert_clean(launch(count_down, 1, tensor(10**9), 10**8, 3))
    assert first_fault(launch(count_down, 1, tensor(10**9), 10**8 - 1, 3), "out-of-bounds").landing.offset_bytes == -4


@triton.jit
def uneven_steps(x, n, stride, GROWING: tl.constexpr):
    offset = 0
    for i in range(n):
        tl.store(x + offset, 1.0)
        offset += i if GROWING else tl.where(i % 4 == 1, stride, 1)


@pytest.mark.parametrize("growing", [True, False])
def test_steps_that_grow_or_recur(growing):
    last = sum(i if growing else 1000 if i % 4 == 1 else 1 for i in range(4999))
    assert_clean(launch(uneven_steps, 1, tensor(last + 1), 5000, 1000, GROWING=growing))
    first_fault(launch(uneven_steps, 1, tensor(last), 5000, 1000, GROWING=growing), "out-of-bounds")
    first_fault(launch(uneven_steps, 1, tensor(2**50), 10**7, 1000, GROWING=growing), "overflow")


@triton.jit
def big_steps(x, n, stride, POINTER: tl.constexpr):
    step = 64 * stride
    offsets = tl.arange(0, 32)
    for _ in range(n):
        tl.store(x + offsets, 1.0)
        if POINTER:
            x += step
        else:
            offsets += step


@pytest.mark.parametrize("pointer", [True, False])
def test_a_step_that_had_already_wrapped_is_blamed(pointer):
    fault = first_fault(launch(big_steps, 1, tensor(2**33), 2, 2**25, POINTER=pointer), "overflow")
    assert blamed_text(fault) == "step = 64 * stride"
    assert fault.arithmetic.startswith("33,554,432 x 64 = ")
