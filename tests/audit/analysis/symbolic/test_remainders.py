"""A remainder by a power of two that is then shifted, in the form that LLVM gives it."""

from tests.audit.analysis.launching import assert_clean, first_fault, ptx_launch, tensor


def row_of_a_table(shift, n_elements, n_rows=2**26):
    """Stores at `(row % 2**20) << shift`. The mask lacks the bits that the shift pushes out."""
    ptx = f""".version 8.0
.target sm_90
.address_size 64
.visible .entry rows(.param .u64 table) {{
.reg .b32 %row, %upper; .reg .b64 %at, %offset;
mov.u32 %row, %ctaid.x;
and.b32 %upper, %row, {2 ** (32 - shift) - 2**20};
sub.s32 %row, %row, %upper;
shl.b32 %row, %row, {shift};
cvt.s64.s32 %offset, %row;
ld.param.u64 %at, [table]; add.s64 %at, %at, %offset;
st.global.u8 [%at], %row;
ret;
}}"""
    return ptx_launch(ptx, n_rows, 1, table=tensor(n_elements, "int8"))


def test_the_bits_that_a_shift_pushes_out_of_a_remainder_are_no_overflow():
    assert_clean(row_of_a_table(7, 2**27))
    assert_clean(row_of_a_table(11, 2**31))
    first_fault(row_of_a_table(7, 2**27 - 128), "out-of-bounds")


def test_a_remainder_that_is_shifted_too_far_overflows():
    first_fault(row_of_a_table(12, 2**32, 2**20), "overflow")
