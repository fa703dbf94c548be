import re

import pytest
import torch

from kernellib import audit, workbench
from kernellib.viz.explorers.listings import changes_by_line
from kernellib.workbench import edit
from tests.workbench import kernels

# Each thread reads 16 bytes and 2 bytes, and writes 8. The tile has 64 x 4 = 256 bytes.
CUDA = """
__global__ void mix(const float4* wide, const short* narrow, double* out) {
    __shared__ float tile[64];
    float4 four = wide[threadIdx.x];
    tile[threadIdx.x] = four.x + four.y + four.z + four.w;
    __syncthreads();
    out[threadIdx.x] = tile[63 - threadIdx.x] * narrow[threadIdx.x];
}
"""


@pytest.fixture(scope="module")
def wider():
    edits = edit(kernels, BLOCK=512).replace("x * GAIN", "tl.sqrt(x)")
    return workbench.ptx(kernels.amplify, edits=edits, n=1024)


def test_widths_follow_the_tile(wider):
    # One warp has 32 floats before the edit, and 256 after it.
    assert (wider.before.loads, wider.before.stores, wider.before.grid) == ({4: 1}, {4: 1}, (32, 1, 1))
    assert (wider.after.loads, wider.after.stores, wider.after.grid) == ({16: 2}, {16: 2}, (4, 1, 1))
    assert wider.after.registers > wider.before.registers > 0
    assert (wider.after.spill_bytes, wider.after.shared_bytes) == (0, 0)


def test_each_instruction_is_listed_and_linked_to_its_line(wider):
    body = wider.after.ptx.partition(".section")[0]
    assert wider.after.instructions == len(re.findall(r"^\s*[@a-z][^\n]*;", body, re.MULTILINE))
    assert [each.split(".")[0] for each in wider.after.instructions_of("tl.sqrt")] == ["sqrt"] * 8
    assert sum("ld.global.v4" in each for each in wider.after.instructions_of("tl.load")) == 2


def test_the_change_is_told_by_source_line(wider):
    first = changes_by_line(wider.before, wider.after)[0]
    assert (wider.after.rows[first.row_after].text.strip(), first.is_edited) == ("return tl.sqrt(x)", True)
    assert (first.before, first.after) == (1, 8)
    assert f"from {wider.before.instructions} to {wider.after.instructions}" in repr(wider)


def test_cute_dsl_and_cuda_cpp_have_their_lines_and_their_shared_memory():
    def mix():
        tensors = (torch.empty(256, device="cuda") for _ in range(3))
        audit.cuda_kernel(CUDA, "mix")((1, 1, 1), 64, *tensors)

    view = workbench.ptx(mix, before=lambda: kernels.decode(2))
    assert (view.after.loads, view.after.stores, view.after.shared_bytes) == ({16: 1, 2: 1}, {8: 1}, 256)
    assert any("ld.global" in each for each in view.after.instructions_of("wide[threadIdx.x]"))
    cute = view.before
    assert cute.shared_bytes > 0
    assert all("/kernellib/ops/" in row.file for row in cute.rows)
    assert sum(bool(each.rows) for each in cute.statements) > 0.9 * cute.instructions


def test_a_compile_error_in_a_helper_gives_its_line():
    with pytest.raises(
        workbench.KernelError, match=r"edited_kernels.py:\d+: It does not compile.*power of 2\n.*arange"
    ):
        workbench.ptx(kernels.amplify, edits=edit(kernels).replace("x * GAIN", "x + tl.arange(0, 3)"), n=64)


def test_an_unused_edit_is_an_error_in_the_compilers_process_too():
    with pytest.raises(workbench.EditError, match="never uses the edit of GAIN"):
        workbench.ptx(kernels.softmax, edits=edit(kernels, GAIN=3.0), width=64)
