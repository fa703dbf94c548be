"""A reader's own kernels: their values, their steps, and the state in which they leave the process."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kernellib import stepping, workbench
from tests.stepping import textbook

pytestmark = pytest.mark.filterwarnings("ignore:tl.make_block_ptr is deprecated")
needs_block_pointers = pytest.mark.skipif(
    tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9), reason="Triton 3.9 has no block pointers"
)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[needs_block_pointers] * (case is textbook.attention)) for case in textbook.CASES]
)
def test_a_textbook_kernel_computes_what_torch_does(case):
    with stepping.interpreted() as run:
        result, expected = case()
    torch.testing.assert_close(result, expected, atol=1e-2 if case is textbook.layer_norm else 1e-5, rtol=1e-5)
    assert run.faults == []
    assert any(access.operation != "load" for access in stepping.record(case).accesses)


def test_a_loop_is_recorded_iteration_by_iteration():
    recording = stepping.record(textbook.matmul, textbook.matmul_kernel, program=(1, 1))
    assert (recording.grid, recording.value("TILE")) == ((2, 2, 1), 32)
    assert recording.values("left") == [16, 16, 8]
    products = [a @ b for a, b in zip(recording.values("a"), recording.values("b"), strict=True)]
    np.testing.assert_allclose(recording.values("total", at="tl.dot"), np.cumsum(products, 0), atol=1e-5)
    assert recording.value("b_tile", at="b = tl.load", iteration=1)[2, 3] == 18 * 50 + 35
    last = recording.access("b", "load", iteration=2)
    assert (last.iteration, last.offsets.shape, last.counts["live"]) == (2, (16, 32), 8 * 18)
    loop = [(step.kind, step.iterations, step.outcome) for step in recording.steps if step.text.startswith("for ")]
    assert loop == [*(("iteration", (index,), None) for index in range(3)), ("loop-end", (), 3)]


@needs_block_pointers
def test_a_helper_has_its_own_steps_and_variables():
    recording = stepping.record(textbook.attention, program=(1, 1, 0))
    inner = recording.steps[recording.find("scores =", iteration=1)]
    assert (inner.function.name, inner.callers[0][0].name, inner.depth) == ("attend", "attention_kernel", 2)
    assert "start" not in inner.variables
    assert np.isneginf(inner.variables["scores"].data).sum() == 120
    assert recording.value("state[2]").shape == (16, 16)
    assert recording.access("k").offsets[0, 0] == 40 * 16


def test_a_page_stays_small_when_the_values_are_not():
    recording = stepping.record(textbook.matmul, k=4096, dtype=torch.float32)
    assert sum(total.nbytes for total in recording.values("total")) > 1_000_000
    assert len(workbench.step(recording).html) < 420_000


def test_a_program_that_returns_early_ends_there():
    steps = stepping.record(textbook.histogram, program=3).steps
    assert [(step.kind, step.outcome) for step in steps[-2:]] == [("branch", True), ("return", None)]


def test_the_accesses_of_all_programs_cover_the_output_once():
    found = stepping.accesses(textbook.transpose)
    assert found.programs == ((0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0))
    stored = [access.offsets[access.states == "live"] for access in found if access.tensor.name == "pointers[1]"]
    assert sorted(np.concatenate(stored)) == list(range(20 * 24))
    assert stepping.accesses(textbook.transpose, programs=[(1, 1)]).programs == ((1, 1, 0),)


@triton.jit
def add_one(x_ptr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + offsets, tl.load(x_ptr + offsets) + 1)


def three_launches(x=None):
    x = torch.zeros(8, device="cuda") if x is None else x
    for _ in range(3):
        add_one[(2,)](x, 4)
    raise AssertionError("the case went on after its last launch")


@pytest.mark.parametrize(("kernel", "before"), [(None, 0), (1, 1), ("add_one", 0), (("add_one", 2), 2)])
def test_earlier_launches_run_in_full(kernel, before):
    assert stepping.record(three_launches, kernel, program=1).access("x").values.tolist() == [before] * 4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_recording_leaves_the_callers_tensors_alone_and_interpreting_writes_them(device):
    x = torch.arange(16.0, device=device)
    assert stepping.record(three_launches, 2, x=x[4:]).access("x", "store").values.tolist() == [7, 8, 9, 10]
    assert x.tolist() == list(range(16))
    with stepping.interpreted():
        add_one[(1,)](x[4:], 4)
        assert (x + torch.ones(16, device="cuda"))[4] == 6
    assert x[3:9].tolist() == [3, 5, 6, 7, 8, 8]


@pytest.mark.gpu
@pytest.mark.parametrize("case", [textbook.softmax, textbook.matmul])
def test_a_kernel_still_runs_on_the_gpu_after_it_was_stepped(case):
    stepping.record(case)
    result, expected = case()
    assert result.is_cuda
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=1e-4)


def test_a_move_to_the_card_and_back_copies_as_it_does_on_a_gpu():
    original = torch.zeros(4)
    with stepping.interpreted():
        moved = original.cuda()
        before = moved.cpu()
        add_one[(1,)](moved.to("cuda"), 4)
        assert (moved.is_cuda, before.is_cuda, original.is_cuda) == (True, False, False)
    assert (original.sum(), before.sum(), moved.sum()) == (0, 0, 4)


def test_the_process_is_left_as_it_was():
    def case():
        torch.set_default_device("cuda")
        assert torch.rand(1).is_cuda
        textbook.matmul()

    def state():
        patched = (tl.load, tl.tensor.__add__, triton.JITFunction.run, torch.Generator, torch.cuda.is_available)
        return set(vars(textbook)), patched, torch.get_rng_state().tolist(), dict(textbook.matmul_kernel.cache)

    before = state()
    stepping.record(case)
    with pytest.raises(stepping.SteppingError):
        stepping.record(case, program=99)
    assert state() == before
    assert torch.empty(1).device.type == "cpu"
    stepping.record(three_launches)
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        source = ASTSource(add_one, {"x_ptr": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 64})
        assert "st.global" in triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"]


def test_a_case_under_torch_compile_is_stepped_as_written():
    assert stepping.record(torch.compile(three_launches), 1).access("x").values.tolist() == [1] * 4


@triton.jit
def narrow_floats(x_ptr, out_ptr, total_ptr):
    lanes = tl.arange(0, 4)
    x = tl.load(x_ptr + lanes)
    tl.store(out_ptr + lanes, tl.where(x > 0, -x * x, x - 0.5) + lanes.to(tl.bfloat16))
    tl.atomic_add(total_ptr, tl.sum(x))


def test_arithmetic_on_bf16_is_done_on_its_values_and_not_its_bits():
    x = torch.tensor([1.5, -2.25, 3.0, -0.125], dtype=torch.bfloat16)
    out, total = torch.empty_like(x), torch.ones(1, dtype=torch.bfloat16)
    with stepping.interpreted():
        narrow_floats[(2,)](x, out, total)
    assert torch.equal(out, torch.where(x > 0, -x * x, x - 0.5) + torch.arange(4))
    assert total == 1 + 2 * x.sum()
