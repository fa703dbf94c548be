"""Loads of global memory that an earlier launch, or an earlier store, has only partly written."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from kernellib import audit
from tests.audit.analysis.launching import blamed_text


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@triton.jit
def fill(out, n, step, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets * step, 1.0, offsets < n)


@triton.jit
def copy(out, x, n, step):
    offsets = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)
    tl.store(out + offsets, tl.load(x + offsets * step, offsets < n), offsets < n)


def read(x, n=None, step=1):
    n = x.numel() if n is None else n
    copy[(triton.cdiv(n, 128),)](empty(n), x, n, step)


def only_fault(run):
    (fault,) = (it for it in run.findings if it.severity == "fault")
    assert fault.kind == "uninitialised"
    assert not run.gaps
    return fault


def rounded_down(n):
    x = empty(n)
    fill[(n // 256,)](x, n, 1, 256)
    read(x)


@pytest.mark.parametrize("n", [257, 2**33 + 16])
def test_a_grid_that_is_rounded_down_leaves_a_tail(run_case, n):
    fault, first = only_fault(run_case(lambda: rounded_down(n), "fault")), n // 256 * 256
    assert f"element {first:,} of x" in fault.message
    assert "tl.load(x" in blamed_text(fault)
    assert [(box.start, box.end) for box in fault.unwritten.boxes] == [(4 * first, 4 * n)]
    assert (fault.unwritten.offset_bytes, fault.witness.program[0]) == (4 * first, first // 128)


def test_a_search_finds_the_first_size_with_a_tail():
    report = audit.check(rounded_down, n=range(256, 600))
    assert (report.first_failing, report.checks["uninitialised"]) == ({"n": 257}, "fault")
    assert audit.check(rounded_down, n=257, skip="uninitialised").verdict == "clean"


@pytest.mark.parametrize(
    ("start", "step", "outcome"), [(0, 3, "clean"), (0, 6, "clean"), (1, 3, "fault"), (0, 2, "fault")]
)
def test_a_strided_store_writes_only_its_elements(run_case, start, step, outcome):
    def case():
        x = empty(30_000)
        fill[(40,)](x, 10_000, 3, 256)
        read(x[start:], 5000, step)

    run_case(case, outcome)


def test_launches_add_up(run_case):
    def case(n_parts):
        x = empty(3000)
        for part in range(n_parts):
            fill[(4,)](x[part:], 1000, 3, 256)
        read(x)

    run_case(lambda: case(3))
    assert "element 2 of x" in only_fault(run_case(lambda: case(2), "fault")).message


@triton.jit
def split(partial, lse, lengths, WRITES_EMPTY: tl.constexpr, WRITES_LSE: tl.constexpr):
    request, part = tl.program_id(0), tl.program_id(1)
    slot = request * 4 + part
    if part * 100 < tl.load(lengths + request):
        tl.store(partial + slot * 64 + tl.arange(0, 64), 2.0)
        tl.store(lse + slot, 1.0)
    else:
        if WRITES_EMPTY:
            tl.store(partial + slot * 64 + tl.arange(0, 64), 0.0)
        if WRITES_LSE:
            tl.store(lse + slot, -float("inf"))


@triton.jit
def merge(out, partial, lse, lengths, HOW: tl.constexpr):
    request = tl.program_id(0)
    total = tl.zeros([64], tl.float32)
    for part in range(tl.cdiv(tl.load(lengths + request), 100) if HOW == "counts" else 4):
        score = tl.load(lse + request * 4 + part)
        values = tl.load(partial + (request * 4 + part) * 64 + tl.arange(0, 64))
        if HOW == "tests lse":
            values = tl.where(score > -float("inf"), values, 0.0)
        if HOW == "tests length":
            values = tl.where(part * 100 < tl.load(lengths + request), values, 0.0)
        total += values * tl.exp(score)
    tl.store(out + request * 64 + tl.arange(0, 64), total)


def attention(how, writes_empty=False, writes_lse=True, random=False):
    lengths = torch.randint(1, 401, (3,), dtype=torch.int32, device="cuda") if random else ints([400, 150, 301])
    partial, lse = empty(3, 4, 64), empty(3, 4)
    split[(3, 4)](partial, lse, lengths, writes_empty, writes_lse)
    merge[(3,)](empty(3, 64), partial, lse, lengths, how)


def test_a_merge_reads_a_split_that_wrote_nothing(run_case):
    fault = only_fault(run_case(lambda: attention("multiplies"), "fault"))
    assert "partial[1, 2, 0]" in fault.message
    assert (fault.unwritten.shape, fault.unwritten.strides) == ((3, 4, 64), (256, 64, 1))


@pytest.mark.parametrize("random", [False, True])
def test_both_sides_of_a_branch_together_write_everything(run_case, random):
    run_case(lambda: attention("multiplies", writes_empty=True, random=random))


@pytest.mark.parametrize("random", [False, True])
def test_a_merge_may_leave_out_the_empty_splits(run_case, random):
    run_case(lambda: attention("counts", writes_lse=False, random=random))
    run_case(lambda: attention("tests length", random=random))


def test_a_random_length_may_leave_a_split_empty(run_case):
    run_case(lambda: attention("multiplies", random=True), "fault")


def test_a_select_on_float_data_is_no_fault(run_case):
    assert "may be discarded" in run_case(lambda: attention("tests lse"), "undecided").gaps[0].reason


@triton.jit
def masked_total(out, x, n):
    offsets = tl.arange(0, 128)
    tl.store(out, tl.sum(tl.where(offsets < n, tl.load(x + offsets), 0.0)))


@pytest.mark.parametrize(("n_summed", "outcome"), [(100, "clean"), (101, "fault")])
def test_a_select_discards_what_is_unwritten(run_case, n_summed, outcome):
    def case():
        x = empty(128)
        fill[(1,)](x, 100, 1, 128)
        masked_total[(1,)](empty(1), x, n_summed)

    run_case(case, outcome)


@triton.jit
def double_in_place(x, n):
    offsets = tl.arange(0, 128)
    tl.store(x + offsets, 2 * tl.load(x + offsets, offsets < n), offsets < n)


def test_a_tensor_that_is_read_first_is_an_input(run_case):
    def case():
        changed, only_read = empty(128), empty(128)
        double_in_place[(1,)](changed, 50)
        read(only_read, 10)
        fill[(1,)](only_read, 20, 1, 128)
        read(changed)
        read(only_read)

    run_case(case)


@triton.jit
def running_sum(out, scratch, n, LAG: tl.constexpr):
    row = scratch + tl.program_id(0) * (n + 1) * 32 + tl.arange(0, 32)
    tl.store(row, 1.0)
    for i in range(1, n):
        tl.store(row + i * 32, tl.load(row + (i - LAG) * 32) * 3)
    tl.store(out + tl.program_id(0) * 32 + tl.arange(0, 32), tl.load(row + (n - 1) * 32))


@pytest.mark.parametrize(("lag", "outcome"), [(1, "clean"), (0, "fault")])
def test_scratch_must_be_stored_in_an_earlier_iteration(run_case, lag, outcome):
    run_case(lambda: running_sum[(5,)](empty(5, 32), empty(5, 1002, 32), 1001, lag, num_warps=1), outcome)


@triton.jit
def gather(out, x, index):
    tl.store(out + tl.program_id(0), tl.load(x + tl.load(index + tl.program_id(0))))


def test_a_random_index_is_assumed_to_find_written_data(run_case):
    def case(index):
        x = empty(128)
        fill[(1,)](x, 100, 1, 128)
        gather[(4,)](empty(4), x, index())

    (assumption,) = run_case(lambda: case(lambda: torch.randint(128, (4,), device="cuda"))).assumptions
    assert "values of index" in assumption.statement
    assert not run_case(lambda: case(lambda: torch.randint(100, (4,), device="cuda"))).assumptions
    assert "element 100 " in only_fault(run_case(lambda: case(lambda: ints([5, 99, 100, 0])), "fault")).message


@triton.jit
def scatter(out, index):
    tl.store(out + tl.load(index + tl.program_id(0)) * 32 + tl.arange(0, 32), 1.0)


def test_a_scatter_writes_everything_only_through_a_permutation(run_case):
    def case(index):
        x = empty(8, 32)
        scatter[(8,)](x, index())
        read(x)

    run_case(lambda: case(lambda: torch.randperm(8, device="cuda")))
    run_case(lambda: case(lambda: torch.randint(8, (8,), device="cuda")), "undecided")


@triton.jit
def swizzled_tiles(out, m, n, n_rows, n_columns):
    row, column = tl.swizzle2d(tl.program_id(0) // n_columns, tl.program_id(0) % n_columns, n_rows, n_columns, 8)
    rows, columns = row * 64 + tl.arange(0, 64)[:, None], column * 32 + tl.arange(0, 32)[None, :]
    tl.store(out + rows * n + columns, 1.0, (rows < m) & (columns < n))


@pytest.mark.parametrize(("n_missing", "outcome"), [(0, "clean"), (1, "fault")])
def test_tiles_in_a_swizzled_order(run_case, n_missing, outcome):
    def case(m=5001, n=3003):
        x, n_rows, n_columns = empty(m, n), triton.cdiv(m, 64), triton.cdiv(n, 32)
        swizzled_tiles[(n_rows * n_columns - n_missing,)](x, m, n, n_rows, n_columns)
        read(x)

    run_case(case, outcome)


@triton.jit
def count(totals):
    tl.atomic_add(totals + tl.arange(0, 32), 1.0)


def test_an_atomic_update_reads(run_case):
    def case(n_zeroed):
        totals = empty(32)
        totals[:n_zeroed] = 0
        count[(4,)](totals)

    run_case(lambda: case(32))
    assert only_fault(run_case(lambda: case(31), "fault")).operation == "atomic"


def test_a_later_kernel_must_be_right_for_every_configuration(run_all_configs):
    def case(n):
        x = empty(n)
        tuned = triton.autotune([triton.Config({"BLOCK": it}) for it in (64, 256)], key=[])(fill)
        tuned[lambda meta: (n // meta["BLOCK"],)](x, n, 1)
        read(x)

    run_all_configs(lambda: case(512))
    assert "element 512 " in only_fault(run_all_configs(lambda: case(576), "fault")).message


@triton.jit
def lower_triangles(out):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    tl.store(out + tl.program_id(0) * 4096 + rows * 64 + columns, 1.0, rows >= columns)


@triton.jit
def chunked_product(out, scores, values, n, DIAGONAL: tl.constexpr):
    rows, columns = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :]
    for chunk in tl.range(n, num_stages=3):
        cells = chunk * 4096 + rows * 64 + columns
        tile = tl.load(scores + cells)
        if DIAGONAL is not None:
            tile = tl.where(rows + DIAGONAL >= columns, tile, 0.0)
        tl.store(out + cells, tl.dot(tile, tl.load(values + cells)))


@pytest.mark.parametrize("n_warps", [2, 4])
@pytest.mark.parametrize(("diagonal", "outcome"), [(0, "clean"), (1, "fault"), (None, "fault")])
def test_a_pipelined_load_is_followed_through_shared_memory(run_case, n_warps, diagonal, outcome):
    def case():
        scores, values = (empty(10, 64, 64, dtype=torch.float16) for _ in range(2))
        lower_triangles[(10,)](scores)
        chunked_product[(1,)](empty(10, 64, 64), scores, values, 10, diagonal, num_warps=n_warps)

    run = run_case(case, outcome)
    assert outcome == "clean" or "scores[0, 0, 1]" in only_fault(run).message


@triton.jit
def fill_sequences(out, starts, SKIPS_LAST: tl.constexpr):
    first, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    for start in range(first, end - SKIPS_LAST, 16):
        rows = start + tl.arange(0, 16)[:, None]
        tl.store(out + rows * 32 + tl.arange(0, 32)[None, :], 1.0, rows < end)


@pytest.mark.parametrize(("skips_last", "outcome"), [(0, "clean"), (1, "fault")])
def test_sequences_of_known_lengths(run_case, skips_last, outcome):
    def case():
        x = empty(70_000, 32)
        fill_sequences[(4,)](x, ints([0, 5, 5, 1030, 70_000]), skips_last)
        read(x)

    run = run_case(case, outcome)
    assert outcome == "clean" or "x[1029, 0]" in only_fault(run).message


@triton.jit
def fill_boxes(tiles):
    tiles.store([tl.program_id(0) * 32, tl.program_id(1) * 64], tl.full([32, 64], 1.0, tl.float32))


@pytest.mark.parametrize(("n_columns", "outcome"), [(4, "clean"), (3, "fault")])
def test_a_tiled_copy_writes_its_clipped_box(run_case, n_columns, outcome):
    def case():
        x = empty(1000, 200)
        fill_boxes[(32, n_columns)](TensorDescriptor.from_tensor(x, [32, 64]))
        read(x)

    run_case(case, outcome)


GRID_STRIDE = """
__global__ void fill(float* x, int n) {
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) x[i] = 1;
}
"""


@pytest.mark.parametrize(("n_missing", "outcome"), [(0, "clean"), (1, "fault")])
def test_a_loop_over_the_grid(run_case, n_missing, outcome):
    def case(n=50_000_017):
        audit.cuda_kernel(GRID_STRIDE, "fill")(132, 256, x := empty(n), n - n_missing)
        read(x)

    run_case(case, outcome)
