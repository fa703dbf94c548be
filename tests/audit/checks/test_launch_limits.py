"""Launches that a GPU refuses, or that Triton drops."""

import pytest
import torch
import triton
import triton.language as tl

from kernellib import audit


def launch(directives, grid, block, index="0", size=1):
    ptx = f""".version 8.6
.target sm_90
.address_size 64
.visible .entry k(.param .u64 p) {directives} {{
.reg .u64 base, offset;
.reg .u32 index;
ld.param.u64 base, [p];
mov.u32 index, {index};
mul.wide.u32 offset, index, 4;
add.u64 base, base, offset;
st.global.u32 [base], 0;
ret;
}}"""
    return lambda: audit.ptx_kernel(ptx, "k")(grid, block, torch.empty(size, device="cuda"))


@pytest.mark.parametrize(
    ("directives", "accepted", "refused"),
    [
        ("", (1, 32), (0, 32)),
        ("", ((65_536, 32_768), 32), ((4, 0), 32)),
        (".maxntid 64, 2", (1, 96), (1, 160)),
        (".reqntid 128", (1, 128), (1, 64)),
        (".reqntid 0x20, 4", (1, (32, 4)), (1, (32, 2))),
        (".explicitcluster .reqnctapercluster 2, 1, 1", (4, 32), (3, 32)),
        (".reqnctapercluster 1, 4", ((3, 8), 32), ((4, 6), 32)),
    ],
)
def test_a_launch_must_suit_the_kernel(run_case, directives, accepted, refused):
    run_case(launch(directives, *accepted))
    assert run_case(launch(directives, *refused), "fault").findings[0].kind == "grid-limit"


def test_a_cluster_may_be_too_large_or_unknown(run_case):
    assert run_case(launch(".reqnctapercluster 32", 32, 32), "fault").findings[0].kind == "grid-limit"
    run_case(launch(".explicitcluster", 4, 32), "undecided")


@pytest.mark.parametrize(("register", "size"), [("%cluster_ctarank", 4), ("%clusterid.x", 3)])
def test_the_cluster_registers_follow_the_kernels_cluster(run_case, register, size):
    run_case(launch(".reqnctapercluster 4", 12, 32, register, size))
    run_case(launch(".reqnctapercluster 4", 12, 32, register, size - 1), "fault")


@triton.jit
def touch(x):
    tl.store(x, 1.0)


@pytest.mark.parametrize(
    ("grid", "outcome"),
    [((0,), "clean"), ((65_536, 32_767), "clean"), ((65_536, 32_768), "fault"), ((2**22, 32, 32), "fault")],
)
def test_triton_counts_its_programs_in_int32(run_case, grid, outcome):
    run = run_case(lambda: touch[grid](torch.empty(1, device="cuda")), outcome)
    assert [it.kind for it in run.findings] == ["grid-limit"] * (outcome == "fault")
