import pytest

from kernellib.audit.model.records import SourceLine
from kernellib.audit.ptx import PtxError, parse
from kernellib.audit.ptx.flow import Loop, UnstructuredFlowError, control_flow
from kernellib.audit.ptx.slicing import address_slice
from kernellib.audit.ptx.syntax import Address, Group, Immediate, Name, Register


def module(body):
    return f"""
.version 8.0
.target sm_90
.address_size 64
.visible .entry k(.param .u64 .ptr .global .align 1 x, .param .align 8 .b8 pair[16]) .reqntid 32
{{
.reg .pred %p<4>; .reg .b32 %r<9>; .reg .b64 %rd<4>; .reg .f32 %f<4>;
{body}
}}
.file 1 "/a//b.py"
.file 2 "/helper.py"
.section .debug_info {{ .b8 1 }}
\0"""


def kernel(body):
    return parse(module(body)).entry("k")


def test_operands():
    load, compare = kernel(
        "@!%p1 ld.global.L1::evict_last.v2.b32 {%r1, _}, [%rd1+-0x10]; setp.lt.and.f32 %p1|%p2, %f1, 0f3F800000, !%p3;"
    ).instructions
    assert (load.guard, load.spaces) == (Register("%p1", 1, negated=True), ("global",))
    assert load.operands == (Group((Register("%r1", 32), Register("_"))), Address(Register("%rd1", 64), -16))
    assert (compare.writes, compare.reads) == (("%p1", "%p2"), ("%f1", "%p3"))
    assert compare.operands[2] == Immediate(0x3F800000)
    assert [parameter.nbytes for parameter in kernel("").parameters] == [8, 16]


def test_inline_assembly_keeps_its_names_to_itself():
    block = "{ .reg .pred p; again: setp.eq.b32 p, %r1, 0; @p bra again; }"
    parsed = kernel(block * 2)
    assert len({instruction.writes for instruction in parsed.instructions[::2]}) == 2
    targets = [instruction.operands[0] for instruction in parsed.instructions[1::2]]
    assert [parsed.labels[target.name] for target in targets if isinstance(target, Name)] == [0, 2]


def test_source_lines():
    parsed = kernel("""
        .loc 1 10 4
        .loc 2 3 1, function_name $L__name, inlined_at 1 10 4
        .loc 2 7 2, function_name $L__name, inlined_at 2 3 1
        mov.b32 %r1, 0;
        .loc 1 11 0
        // begin inline asm
        .loc 1 12 0
        mov.b32 %r2, 0;
        // end inline asm
        .loc 1 0 0
        mov.b32 %r3, 0;
    """)
    inlined, assembly, unplaced = (instruction.location for instruction in parsed.instructions)
    assert inlined.source == SourceLine("/helper.py", 7)
    assert inlined.inlined_at == (SourceLine("/helper.py", 3), SourceLine("/a//b.py", 10))
    assert (assembly.source.line, assembly.exact) == (11, True)
    assert (unplaced.source.line, unplaced.exact) == (11, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "does not start with .version"),
        (module("mov.b32 %r1, 0;").partition("0;")[0], "ends inside a statement"),
        (module("mov.b32 %r1, 0;").partition("\n}")[0], "body of k is not closed"),
        (module("ld.global.b32 %r1, [%rd1, %r1;"), "line 8: expected ']'"),
        (module("add.s32 %r1, , 1;"), "line 8: expected an operand"),
        (module("} mov.b32 %r1, 0; {"), "outside any function"),
        (module("bra nowhere;"), "line 8: the branch names no label"),
        (".version 8.0", "no kernel named k"),
    ],
)
def test_malformed(text, message):
    with pytest.raises(PtxError, match=message):
        control_flow(parse(text).entry("k"))


def test_loops_nest():
    flow = control_flow(kernel("outer: mov.b32 %r1, 0; inner: @%p1 bra inner; @%p2 bra outer; ret;"))
    (outer,) = (node for node in flow.body if isinstance(node, Loop))
    assert [isinstance(node, Loop) for node in outer.body] == [False, True, False]
    with pytest.raises(UnstructuredFlowError, match="two entries"):
        control_flow(kernel("@%p1 bra second; first: mov.b32 %r1, 0; second: @%p2 bra first;"))


def test_the_slice_leaves_out_data():
    flow = control_flow(
        kernel("""
        ld.param.u64 %rd1, [x]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd2, %r1, 4, %rd1;
        xor.b32 %r2, %r1, 5; st.global.b32 [%rd2], %r2;
        """)
    )
    kept = [i.opcode for instructions in address_slice(flow).instructions.values() for i in instructions]
    assert kept == ["ld", "mov", "mad", "st"]
