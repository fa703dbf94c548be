"""Only the forms in the table are proved, and every other form is named."""

import pytest
import triton
import triton.language as tl

from tests.audit.analysis import launching
from tests.audit.analysis.launching import analysed, assert_clean, first_fault, first_gap, ptx_launch, tensor


def launch(body, size=64, header="", declarations="", address_size=64):
    ptx = f""".version 8.8
.target sm_100a
.address_size {address_size}
{declarations}
.visible .entry k(.param .u64 p) {header} {{
.reg .b64 a, b;
.reg .b32 i, j, s;
.reg .pred first;
.reg .v2 .b32 %q;
.shared .align 16 .b8 tile[256];
ld.param.u64 a, [p];
mov.u32 i, %tid.x;
mov.u32 s, tile;
{body}
st.global.u32 [a], 0;
ret;
}}"""
    return ptx_launch(ptx, 1, 32, p=tensor(size))


STORE_AT_J = "mad.wide.u32 b, j, 4, a; st.global.u32 [b], 0;"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("frobnicate.b32 j, a;", "frobnicate.b32"),
        ("ld.global.twice.u32 j, [a];", ".twice"),
        ("add.s32 j, i, i, i;", "these operands"),
        ("discard.global.L2 [a], 128;", "discard"),
        ("mbarrier.init.global.b64 [a+4096], 1;", ".global"),
        ("cp.async.bulk.global.shared::cta.bulk_group.cp_mask [a], [s], 16, 1;", ".cp_mask"),
        ("cp.async.bulk.global.shared::cta.bulk_group [a], [s], 24;", "multiple of 16"),
        (f"ld.global.v2.b32 %q, [a]; mov.b32 j, %q.z; {STORE_AT_J}", "%q.z"),
    ],
)
def test_a_form_outside_the_table_is_undecided(body, named):
    result = analysed(launch(body))
    assert result.verdict == "undecided"
    assert any(named in gap.reason for gap in result.gaps)


def test_an_unknown_form_that_no_thread_reaches_is_harmless():
    assert_clean(launch("setp.gt.u32 first, i, 31; @first frobnicate.b32 j, a;"))
    first_gap(launch("setp.gt.u32 first, i, 30; @first frobnicate.b32 j, a;"))


def test_directives():
    assert_clean(launch("", header=".maxnreg 64 .minnctapersm 2"))
    assert ".twoctas" in first_gap(launch("", header=".twoctas")).reason
    assert ".address_size 32" in first_gap(launch("", address_size=32)).reason


@pytest.mark.parametrize(
    ("name", "nbytes", "verdict"),
    [("__cudart_i2opi_f", 24, "clean"), ("__cudart_i2opi_f", 8, "fault"), ("__cudart_mine", 24, "fault")],
)
def test_only_the_tables_of_libdevice_are_exempt(name, nbytes, verdict):
    body = f"mov.u64 b, {name}; mad.wide.u32 b, i, 4, b; ld.global.u32 j, [b];"
    assert analysed(launch(body, declarations=f".global .align 4 .b8 {name}[{nbytes}];")).verdict == verdict


def test_a_shuffle_from_a_lane_that_its_mask_leaves_out():
    def from_lane(lane):
        return launch(
            f"setp.lt.u32 first, i, 16; mov.u32 j, 0; @first shfl.sync.idx.b32 j, i, {lane}, 31, 0xFFFF; {STORE_AT_J}"
        )

    assert_clean(from_lane(15))
    first_gap(from_lane(16))


@pytest.mark.parametrize(
    ("access", "alignment"),
    [
        ("ld.global.v8.b32 {j, j, j, j, j, j, j, j}, [a+OFFSET];", 32),
        ("cp.async.cg.shared.global [s], [a+OFFSET], 16, 4;", 16),
        ("cp.async.bulk.global.shared::cta.bulk_group [a+OFFSET], [s], 48;", 16),
        ("atom.global.add.u64 b, [a+OFFSET], 1;", 8),
    ],
)
def test_each_access_needs_its_own_alignment(access, alignment):
    assert_clean(launch(access.replace("OFFSET", str(alignment))))
    first_fault(launch(access.replace("OFFSET", str(alignment // 2))), "misaligned")


def test_a_mask_that_may_be_a_cast_is_an_assumption():
    def masked(n_programs):
        body = f"mov.u32 j, %ctaid.x; and.b32 j, j, 255; {STORE_AT_J}"
        return assert_clean(ptx_launch(launch(body).ptx, n_programs, 32, p=tensor(1000))).assumptions

    assert masked(256) == ()
    assert "low 8 bits" in masked(257)[0].statement


@triton.jit
def product(a, b, c, depth):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros([64, 64], tl.float32)
    for k in range(depth):
        total = tl.dot(tl.load(a + k * 4096 + at), tl.load(b + at), total)
    tl.store(c + at, total)


@pytest.mark.parametrize("capability", [80, 100])
def test_a_matrix_product_on_other_cards(capability):
    def run(depth):
        a, b = tensor(4 * 4096, "float16"), tensor(4096, "float16")
        return launching.launch(product, 1, a, b, tensor(4096), depth, num_warps=4, capability=capability)

    assert_clean(run(4))
    first_fault(run(5), "out-of-bounds")


def test_the_parts_of_a_vector_register_are_followed():
    body = f"mov.b32 %q.x, 99; mov.b32 %q.g, i; mov.b32 j, %q.y; {STORE_AT_J}"
    assert_clean(launch(body, size=32))
    assert analysed(launch(body, size=31)).verdict == "fault"
    first_gap(launch(f"mov.b32 %q.x, 0; ld.global.v2.b32 %q, [a]; mov.b32 j, %q.x; {STORE_AT_J}"))
