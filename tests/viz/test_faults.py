"""What the picture of a fault paints, against the traces and against the kernels' own arithmetic."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from kernellib import audit
from kernellib.audit.report import tracing
from kernellib.viz.drawing.scene_figure import PAINTS
from kernellib.viz.faults import draw_fault, fault_scene
from tests.viz import painted

FIRST, SECOND, BOTH = "tint-0", "tint-2", "clash"
EVERY_PAINT = PAINTS.keys() - {"tensor"}


def cells_of(report, finding=None, **options):
    """For each plot of the real figure, the paint of each cell."""
    plots = fault_scene(report, finding, **options).plots
    figure = draw_fault(report, finding, **options).figure
    pairs = zip(figure.axes, plots, strict=True)
    return [painted.cells(painted.boxes_in_figure(axes), plot, EVERY_PAINT) for axes, plot in pairs]


def by_offset(cells, strides):
    return {int(np.dot(index, strides)): paint for index, paint in cells.items()}


def live(side, thread=None):
    return {it.offset for it in side.lanes.lanes if it.state == "live" and thread in (None, it.thread)}


def overlaid(first, second):
    return dict.fromkeys(first, FIRST) | dict.fromkeys(second, SECOND) | dict.fromkeys(first & second, BOTH)


def race_in(report):
    return tracing.trace_race(*tracing.fault_in(report))


def cuda(body, block=64, grid=1, index=None, shared_bytes=0):
    source = "__global__ void kernel(float* x, float* out, const int* index, int n) {\nint t = threadIdx.x;\n"
    kernel = audit.cuda_kernel(source + body + "\n}", "kernel")

    def case():
        x, out = torch.randn(4096, device="cuda"), torch.zeros(4096, device="cuda")
        kernel(grid, block, x, out, index() if index else None, 7, shared_bytes=shared_bytes)

    report = audit.check(case)
    assert report.verdict == "fault", report
    return report


@triton.jit
def copy_tiles(x, out, stride, STEP: tl.constexpr):
    rows = tl.program_id(0) * STEP + tl.arange(0, 8)[:, None]
    offsets = rows * stride + tl.program_id(0) * STEP + tl.arange(0, 8)[None, :]
    tl.store(out + offsets, tl.load(x + offsets) + tl.program_id(0))


@pytest.mark.parametrize("shape", [(16, 20), (320,)])
def test_two_programs_keep_the_shape_of_their_tiles(shape):
    def case():
        copy_tiles[(2,)](torch.randn(shape, device="cuda"), torch.empty(shape, device="cuda"), 20, STEP=5)

    report = audit.check(case)
    race, (found,) = race_in(report), cells_of(report)
    starts = [5 * side.lanes.program[0] for side in (race.first, race.second)]
    assert found == overlaid(*({(at + row, at + column) for row, column in np.ndindex(8, 8)} for at in starts))
    assert by_offset(found, (20, 1)) == overlaid(live(race.first), live(race.second))
    assert "both write 9 elements of out" in draw_fault(report).title
    assert report.trace() == race.first.lanes


def test_two_views_of_one_storage_are_drawn_on_the_written_one():
    def case():
        pool = torch.randn(30, 8, device="cuda")
        copy_tiles[(2,)](pool[6:], pool[1:], 8, STEP=8)

    report = audit.check(case)
    finding = next(it for it in report.faults if it.race.first.witness.program != it.race.second.witness.program)
    (found,) = cells_of(report, finding)
    assert by_offset(found, (8, 1)) == overlaid(set(range(72, 136)), set(range(40, 104)))


@triton.jit
def store_box(descriptor, x):
    tile = tl.load(x + tl.program_id(0) * 256 + tl.arange(0, 8)[:, None] * 32 + tl.arange(0, 32)[None, :])
    descriptor.store([tl.program_id(0) * 6, 32], tile)


def test_a_tma_store_is_drawn_as_its_whole_box():
    from triton.tools.tensor_descriptor import TensorDescriptor

    def case():
        out = torch.empty(12, 64, device="cuda")
        store_box[(2,)](TensorDescriptor.from_tensor(out, [8, 32]), torch.randn(512, device="cuda"))

    report = audit.check(case)
    race, (found,) = race_in(report), cells_of(report)
    starts = [6 * side.lanes.program[0] for side in (race.first, race.second)]
    boxes = ({(row, column) for row in range(at, min(at + 8, 12)) for column in range(32, 64)} for at in starts)
    assert found == overlaid(*boxes)


def assert_threads_are_painted(report, strides, **options):
    race = race_in(report)
    common = live(race.first, race.first.thread) & live(race.second, race.second.thread)
    assert race.race.offset_bytes // race.first.lanes.itemsize in common
    sides = zip((race.first, race.second), (FIRST, SECOND), cells_of(report, **options), strict=True)
    for side, paint, found in sides:
        own = dict.fromkeys(live(side, side.thread), "first") | dict.fromkeys(common, BOTH)
        assert by_offset(found, strides) == dict.fromkeys(live(side), paint) | own
    return race


def test_two_threads_in_a_square_of_shared_memory():
    body = """__shared__ float tile[8][8];
    tile[threadIdx.y][t] = x[threadIdx.y * 8 + t];
    out[threadIdx.y * 8 + t] = tile[t][threadIdx.y];"""
    report = cuda(body, block=(8, 8))
    assert_threads_are_painted(report, (8, 1))
    writes, reads = ({(box.top, box.left): int(box.text) for box in it.boxes} for it in fault_scene(report).plots)
    assert writes == {(row, column): 8 * row + column for row, column in np.ndindex(8, 8)}
    assert reads == {(row, column): 8 * column + row for row, column in np.ndindex(8, 8)}
    assert_threads_are_painted(report, (16, 1), shape=(4, 16))
    with pytest.raises(ValueError, match=r"tile has the shape \(64,\), in elements of 4 bytes"):
        draw_fault(report, shape=(16, 16))


@pytest.mark.parametrize("pragma", ["#pragma unroll 1", ""])
def test_two_iterations(pragma):
    body = f"""__shared__ float row[64];
    {pragma}
    for (int i = 0; i < n; ++i) {{
        row[t] = x[i * 64 + t];
        __syncthreads();
        out[i * 64 + t] = row[63 - t];
    }}"""
    report = cuda(body)
    race = assert_threads_are_painted(report, (32, 1))
    assert race.first.thread + race.second.thread == 63
    assert not pragma or race.first.lanes.iterations[0] == race.second.lanes.iterations[0] + 1
    assert all(draw_fault(report, fault).title for fault in report.faults)


def test_a_loop_with_no_closed_form():
    body = """__shared__ float part[64];
    part[t] = x[t];
    __syncthreads();
    for (int step = blockDim.x / 2; step > 0; step /= 2)
        if (t < step) part[t] += part[t + step];
    if (t == 0) out[0] = part[0];"""
    assert_threads_are_painted(cuda(body), (32, 1))


def test_a_thread_and_its_own_copy():
    body = """__shared__ __align__(16) float stage[256];
    unsigned to = __cvta_generic_to_shared(stage + 4 * t);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" :: "r"(to), "l"(x + 4 * t) : "memory");
    out[t] = stage[4 * t + 1];"""
    report = cuda(body)
    race = assert_threads_are_painted(report, (32, 1))
    assert live(race.first) == set(range(256))
    assert draw_fault(report).title.endswith("nothing orders that with its own copy")


def test_threads_whose_index_the_witness_does_not_give_are_left_out():
    body = "__shared__ float bins[32]; bins[index[t]] = x[t]; __syncthreads(); out[t] = bins[t % 32];"
    report = cuda(body, index=lambda: torch.randint(33, (64,), device="cuda").int())
    finding = next(it for it in report.faults if it.kind == "shared-bounds")
    assert [(it.offset, it.state) for it in report.trace(finding).lanes] == [(32, "out-of-range")]
    assert "are left out" in fault_scene(report, finding).heading


def test_an_overrun_of_dynamic_shared_memory():
    body = "extern __shared__ float row[]; row[t] = x[t]; __syncthreads(); out[t] = row[0];"
    report = cuda(body, shared_bytes=4 * 60)
    assert cells_of(report) == [{(t,): "live" if t < 60 else "out-of-range" for t in range(64)}]


@pytest.mark.parametrize("array", ["x", "tile"])
def test_misaligned_vectors(array):
    body = f"""__shared__ __align__(16) float tile[64];
    tile[t] = x[t];
    __syncthreads();
    if (t < 8) ((float4*)out)[t] = *(float4*)({array} + 6 * t);"""
    report = cuda(body)
    expected = {6 * t + i: BOTH if t % 2 else FIRST for t in range(8) for i in range(4)}
    assert by_offset(cells_of(report)[0], (32, 1)) == expected
    assert {it.offset for it in report.trace().lanes if it.state == "live"} == expected.keys()
    assert draw_fault(report).title.endswith("is 8 more than a multiple of 16")


def test_a_barrier_is_drawn_as_threads_and_has_no_lanes():
    report = cuda("if (t < 40 + n) __syncthreads();\nout[t] = x[t];", block=80)
    assert cells_of(report) == [{divmod(t, 32): FIRST if t < 47 else BOTH for t in range(80)}]
    assert draw_fault(report).title == "33 of 80 threads do not come to the barrier on line 3"
    with pytest.raises(audit.UsageError, match="touches no memory"):
        report.trace()


@triton.jit
def fill_corner(out, stride, n_rows, n_columns):
    rows, columns = tl.program_id(0) * 8 + tl.arange(0, 8)[:, None], tl.arange(0, 16)[None, :]
    tl.store(out + rows * stride + columns, 1.0, (rows < n_rows) & (columns < n_columns))


@triton.jit
def read_last_rows(x, out, stride, first_row):
    rows, columns = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    tl.store(out + rows * 8 + columns, tl.load(x + (first_row + rows) * stride + 6 + columns))


@pytest.mark.parametrize(("n_rows", "first_column"), [(12, 0), (12, 4), (1_000_000, 0)])
def test_unwritten_memory(n_rows, first_column):
    def case():
        x = torch.empty(n_rows, 20, device="cuda")[:, first_column:]
        fill_corner[(triton.cdiv(n_rows, 8),)](x, 20, n_rows - 3, 11)
        read_last_rows[(1,)](x, torch.empty(8, 8, device="cuda"), 20, n_rows - 8)

    def paint(row, column):
        is_read = row >= n_rows - 8 and 6 <= column < 14
        return ((None, BOTH), (FIRST, "live"))[row < n_rows - 3 and column < 11][is_read]

    report = audit.check(case)
    (found,), placement = cells_of(report), fault_scene(report).plots[0].placement
    shown = [(row, column) for (row,) in placement.rows.indices.tolist() for column in range(20 - first_column)]
    assert found == {index: paint(*index) for index in shown if paint(*index)}
    assert n_rows > 12 or len(shown) == 12 * (20 - first_column)
    read = {offset for offset, paint in by_offset(found, (20, 1)).items() if paint != FIRST}
    assert read == {it.offset for it in report.trace().lanes if it.state == "live"}
    assert draw_fault(report).title == "Program 0 reads 39 elements of x that nothing has written"


def test_unwritten_shared_memory():
    report = cuda("__shared__ float row[96]; if (t < 50) row[t] = x[t]; __syncthreads(); out[t] = row[t + 16];")
    expected = dict.fromkeys(range(16), FIRST) | {it: "live" if it < 50 else BOTH for it in range(16, 80)}
    assert by_offset(cells_of(report)[0], (32, 1)) == expected


def test_a_witness_that_cannot_be_followed_says_why():
    body = "__shared__ float row[64]; row[64 + (x[t] > 0)] = 1; __syncthreads(); out[t] = row[t];"
    report = cuda(body)
    for show in (report.trace, lambda: draw_fault(report)):
        with pytest.raises(audit.UsageError, match=r"shared-bounds fault on line 3 cannot be traced: it depends on"):
            show()


def test_any_access_to_shared_memory_can_be_traced():
    source = """__global__ void kernel(double* x) {
        __shared__ double row[64];
        row[2 * threadIdx.x] = x[threadIdx.x];
        __syncthreads();
        x[threadIdx.x] = row[62 - 2 * threadIdx.x];
    }"""
    (launch,) = audit.launches(lambda: audit.cuda_kernel(source, "kernel")(1, 32, torch.randn(32).double().cuda()))
    trace = audit.trace(launch, "row", operation="load")
    assert (trace.itemsize, trace.shape) == (8, (64,))
    assert {it.thread: it.offset for it in trace.lanes} == {t: 62 - 2 * t for t in range(32)}


def test_other_faults_are_drawn_as_lanes_and_a_clean_report_is_refused():
    def case(rows):
        copy_tiles[(1,)](torch.randn(rows, 8, device="cuda"), torch.empty(8, 8, device="cuda"), 8, STEP=8)

    assert "live outside x" in draw_fault(audit.check(case, rows=7)).title
    with pytest.raises(audit.UsageError, match="no such fault"):
        draw_fault(audit.check(case, rows=8))
    with pytest.raises(TypeError, match="expected the report"):
        draw_fault("report")
