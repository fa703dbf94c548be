"""`x & 8 ? y : 0`, in the form that LLVM gives it."""

from tests.audit.analysis.launching import assert_clean, first_fault, ptx_launch, tensor


def with_a_chosen_offset(n_elements):
    """Program x of 64 stores at `x + (x & 8 ? 100 : 0)`."""
    ptx = """.version 8.0
.target sm_90
.address_size 64
.visible .entry chosen(.param .u64 table) {
.reg .b32 %x, %mask; .reg .b64 %at, %offset;
mov.u32 %x, %ctaid.x;
shl.b32 %mask, %x, 28;
shr.s32 %mask, %mask, 31;
and.b32 %mask, %mask, 100;
add.s32 %x, %x, %mask;
cvt.s64.s32 %offset, %x;
ld.param.u64 %at, [table]; add.s64 %at, %at, %offset;
st.global.u8 [%at], %x;
ret;
}"""
    return ptx_launch(ptx, 64, 1, table=tensor(n_elements, "int8"))


def test_the_bits_that_a_test_of_one_bit_pushes_out_are_no_overflow():
    assert_clean(with_a_chosen_offset(164))
    first_fault(with_a_chosen_offset(163), "out-of-bounds")
