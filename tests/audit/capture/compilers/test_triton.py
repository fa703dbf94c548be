"""Launch records hold what Triton's own launcher would have passed."""

import struct

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.audit import kernels
from tests.audit.kernels import cloned, look


@triton.jit
def scalars(x, small, large, one, flag, scale, nothing, pair, half: tl.float16):
    pass


def test_parameters_follow_tritons_specialisation(run_case):
    def case():
        x = torch.empty(4, 8, dtype=torch.bfloat16, device="cuda")
        scalars[(2, 3)](x[1:, ::2], -5, 2**31, 1, True, 0.5, None, (x, 7), 2.0, num_warps=2)

    launch = run_case(case).launches[0].launch
    view, base = launch.tensors
    assert (launch.grid, launch.block, launch.site.file) == ((2, 3, 1), (64, 1, 1), __file__)
    assert (view.shape, view.strides, view.address - base.address, view.storage.nbytes) == ((3, 4), (8, 2), 16, 64)
    assert dict(zip(launch.parameter_names, launch.parameters, strict=True)) == {
        "x": struct.pack("<Q", view.address),
        "small": struct.pack("<i", -5),
        "large": struct.pack("<q", 2**31),
        "flag": b"\1",
        "scale": struct.pack("<f", 0.5),
        "pair[0]": struct.pack("<Q", base.address),
        "pair[1]": struct.pack("<i", 7),
        "half": struct.pack("<e", 2.0),
        "global_scratch": bytes(8),
        "profile_scratch": bytes(8),
    }


@triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 64 == 0})
@triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64, 128)], key=[], reset_to_zero=["out"])
@triton.jit
def tuned(out, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    tl.static_assert(BLOCK > 32)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, 1.0, (offsets < n) | EVEN)


def fill():
    tuned[lambda meta: (triton.cdiv(192, meta["BLOCK"]),)](torch.empty(192, device="cuda"), n=192)


def test_the_first_configuration_that_compiles_is_audited_and_the_report_says_so(run_case):
    run = run_case(fill)
    assert [it.grid for it in run.launches] == [(3, 1, 1)]
    assert "BLOCK: 64" in run.launches[0].config
    assert "first autotune configuration" in run.ending.notes[0]


def test_all_configurations_are_audited_at_every_call(run_all_configs_on_ampere):
    for _ in range(2):
        run = run_all_configs_on_ampere(fill, "fault")
        assert {it.grid[0]: it.result.verdict for it in run.launches} == {3: "clean", 2: "fault"}
        assert "BLOCK: 128" in run.config_of(run.findings[0])
        assert ".target sm_80" in run.launches[0].launch.ptx


@pytest.mark.parametrize(
    ("grid", "outcome"), [((0,), "clean"), ((1, 65_535), "clean"), ((1, 65_536), "fault"), ((2**31,), "fault")]
)
def test_grids(run_case, grid, outcome):
    run_case(lambda: look[grid](0), outcome)


def test_a_compiled_kernel_that_is_launched_directly(run_case):
    def case():
        x = torch.empty(100, device="cuda")
        compiled = kernels.copy.warmup(x, x, 100, BLOCK=128, MASKED=False, grid=(1,))
        compiled[(1, 1, 1)](x, x, 100, 128, False)

    assert len(run_case(case, "fault").launches) == 1


def test_benchmarks_run(run_case):
    run_case(lambda: print(1 / triton.testing.do_bench(lambda: cloned(torch.empty(5, device="cuda")))))


def test_a_repeated_launch_still_makes_contents_stale(run_case):
    def case():
        for _ in range(2):
            index = torch.zeros(4, dtype=torch.int64, device="cuda")
            kernels.copy[(1,)](index, torch.empty_like(index), 4, BLOCK=128)
        kernels.gathered(index, 1)

    run_case(case, "undecided")


@triton.jit
def through_table(table, n: tl.constexpr):
    tl.store(tl.load(table).to(tl.pointer_type(tl.int64)) + tl.arange(0, n), 7)


def test_tensors_behind_a_table_of_pointers_are_recorded_and_get_their_new_contents(run_case):
    def case():
        target = torch.zeros(8, dtype=torch.int64, device="cuda")
        through_table[(1,)](torch.tensor([target.data_ptr()], device="cuda"), 8)
        look[(1,)](target)

    first, second = run_case(case, None).launches
    assert first.result.verdict == "clean"
    assert [(it.name, it.storage.nbytes) for it in first.launch.tensors] == [("table", 8), ("*table[0]", 64)]
    assert second.launch.tensors[0].storage.contents == (7).to_bytes(8, "little") * 8


@triton.jit
def by_descriptor(tiles):
    tiles.store([16, 0], tiles.load([0, 0]))


@pytest.mark.parametrize(("runner", "width"), [("run_case", 128), ("run_all_configs_on_ampere", 8)])
def test_descriptors_with_and_without_tma(request, runner, width):
    def case():
        by_descriptor[(1,)](TensorDescriptor.from_tensor(torch.empty(40, 32, device="cuda"), [16, 32]))

    run = request.getfixturevalue(runner)(case)
    assert len(run.launches[0].launch.parameters[0]) == width
    assert run.launches[0].launch.tensors[0].shape == (40, 32)
