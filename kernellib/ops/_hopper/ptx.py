"""Single PTX instructions. A word is an Int32, a pair is a word of two fp16 numbers, and shared addresses are Int32."""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint32

from kernellib.ops._launch.cute_launch import inline_ptx

WARP = 32
FP32_BIAS, FP32_MANTISSA = 127, 23
ZEROS = (0.0, 0.0, 0.0, 0.0)


def _word(text: str, *operands: Any) -> Int32:
    return inline_ptx(text, [Int32], *operands)[0]


def _number(text: str, *operands: Any) -> Float32:
    return inline_ptx(text, [Float32], *operands)[0]


def _registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


# Integers


def divide(number: Any, divisor: Any) -> tuple[Int32, Int32]:
    """The quotient and the remainder of numbers that are not negative, which spares the instructions for a sign."""
    return Int32(Uint32(number) // Uint32(divisor)), Int32(Uint32(number) % Uint32(divisor))


def divide_up(number: Any, divisor: Any) -> Int32:
    return divide(number + (divisor - 1), divisor)[0]


def clamp(number: Int32, least: Int32 | int, most: Int32 | int) -> Int32:
    return cutlass.max(cutlass.min(number, most), least)


def select(condition: Boolean, if_true: Any, if_false: Any) -> Any:
    """Without a branch."""
    return type(if_true)(cutlass.select_(condition, if_true, if_false))


def add_if_at_least(word: Int32, addend: int, number: Float32, edge: Float32) -> Int32:
    text = f"{{.reg .pred p; setp.ge.f32 p, $2, $3; mov.b32 $0, $1; @p add.s32 $0, $0, {addend};}}"
    return _word(text, word, number, edge)


def add_shifted(addend: Int32, word: Int32, bits: int) -> Int32:
    return _word(f"mad.lo.u32 $0, $1, {1 << bits}, $2;", word, addend)


def choose_bits(mask: Int32, where_set: Int32, where_clear: Int32) -> Int32:
    return _word("lop3.b32 $0, $1, $2, $3, 0xCA;", mask, where_set, where_clear)


def permute(first: Int32, second: Int32, selector: int) -> Int32:
    return _word(f"prmt.b32 $0, $1, $2, {selector};", first, second)


def shift_right(low: Int32, high: Int32, bits: Int32 | int) -> Int32:
    """The 32 bits of `high:low` that start at `bits`, which is below 32."""
    return _word("shf.r.wrap.b32 $0, $1, $2, $3;", low, high, Int32(bits))


def scale_byte(word: Int32, byte: int, factor: int, addend: Int32) -> Int32:
    """One byte of the word times `factor`, plus `addend`: a dot product does all three steps at once."""
    return _word(f"dp4a.u32.u32 $0, $1, {factor << 8 * byte}, $2;", word, addend)


def lowest_bit(word: Int32) -> Int32:
    """The place of the lowest bit that is set."""
    return _word("{.reg .b32 r; brev.b32 r, $1; clz.b32 $0, r;}", word)


def count_bits(word: Int32) -> Int32:
    return _word("popc.b32 $0, $1;", word)


def bit_length(word: Int32) -> Int32:
    return 32 - _word("clz.b32 $0, $1;", word)


def wide_product(word: Int32, factor: int) -> list[Int32]:
    """The low and the high word of an unsigned product."""
    return inline_ptx(f"{{.reg .b64 p; mul.wide.u32 p, $2, {factor}; mov.b64 {{$0, $1}}, p;}}", [Int32] * 2, word)


def as_word(number: Float32) -> Int32:
    return _word("mov.b32 $0, $1;", number)


def as_number(word: Int32) -> Float32:
    return _number("mov.b32 $0, $1;", word)


def pinned(word: Int32) -> Int32:
    """The same word, which the compiler then keeps in a register and does not work out again in each pass of a loop."""
    return _word("mov.b32 $0, $1;", word)


# Floats


def pack(low: Float32, high: Float32, kind: str = "f16") -> Int32:
    return _word(f"cvt.rn.{kind}x2.f32 $0, $2, $1;", low, high)


def pack_all(numbers: Sequence[Float32]) -> list[Int32]:
    return [pack(*numbers[at : at + 2]) for at in range(0, len(numbers), 2)]


def unpack(pair: Int32, kind: str) -> list[Float32]:
    """`kind` is "f16" or "bf16"."""
    text = f"{{.reg .b16 a, b; mov.b32 {{a, b}}, $2; cvt.f32.{kind} $0, a; cvt.f32.{kind} $1, b;}}"
    return inline_ptx(text, [Float32] * 2, pair)


def saturated_product(first: Float32, second: Float32) -> Float32:
    """Brought between 0 and 1. NaN becomes 0."""
    return _number("mul.sat.f32 $0, $1, $2;", first, second)


def extreme(which: str, kind: str, first: Int32, second: Int32) -> Int32:
    """The "min" or "max" of two words that hold floats of that kind. A NaN wins."""
    return _word(f"{which}.NaN.{kind} $0, $1, $2;", first, second)


def add_if_above(total: Any, addend: Any, number: Float32, edge: Float32) -> Any:
    """For a Float32 or an Int32 total."""
    add = "add.f32" if isinstance(total, Float32) else "add.s32"
    text = f"{{.reg .pred p; setp.gt.f32 p, $3, $4; mov.b32 $0, $1; @p {add} $0, $0, $2;}}"
    return inline_ptx(text, [type(total)], total, addend, number, edge)[0]


def multiply_add(first: Float32, second: Float32, addend: Float32) -> Float32:
    return _number("fma.rn.f32 $0, $1, $2, $3;", first, second, addend)


def add_toward_zero(first: Float32, second: Float32) -> Float32:
    return _number("add.rz.f32 $0, $1, $2;", first, second)


def widen_e4m3(word: Int32) -> list[Int32]:
    """Four FP8 numbers as two pairs."""
    text = "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;}"
    return inline_ptx(text, [Int32] * 2, word)


def add_squares(pair: Int32, sums: Int32) -> Int32:
    return _word("fma.rn.f16x2 $0, $1, $1, $2;", pair, sums)


def rounded_product(first: Float32, second: Float32) -> Float32:
    """Never fused with a sum that follows."""
    return _number("mul.rn.f32 $0, $1, $2;", first, second)


def largest(first: Float32, *others: Float32) -> Float32:
    """A NaN loses to any number."""
    for other in others:
        first = _number("max.f32 $0, $1, $2;", Float32(first), Float32(other))
    return first


def smallest(first: Float32, second: Float32 | float) -> Float32:
    """A NaN loses to any number."""
    return _number("min.f32 $0, $1, $2;", Float32(first), Float32(second))


def magnitude(number: Float32) -> Float32:
    return _number("abs.f32 $0, $1;", number)


def exp2(number: Float32) -> Float32:
    return _number("ex2.approx.ftz.f32 $0, $1;", number)


def log2(number: Float32, *, subnormal: bool = False) -> Float32:
    """Unless `subnormal`, such a number counts as zero."""
    return _number(f"lg2.approx{'' if subnormal else '.ftz'}.f32 $0, $1;", number)


def reciprocal(number: Float32) -> Float32:
    return _number("rcp.approx.ftz.f32 $0, $1;", number)


def square_root(number: Float32) -> Float32:
    return _number("sqrt.rn.f32 $0, $1;", number)


def inverse_root(number: Float32) -> Float32:
    return _number("rsqrt.approx.ftz.f32 $0, $1;", number)


# A whole warp


def mma(left: Sequence[Int32], right: Sequence[Int32], sums: Sequence[Any], kind: str = "f16") -> list[Float32]:
    """A 16 x 8 product in fp32. Lane 4 g + t gets columns 2 t and 2 t + 1 of row g, and then of row g + 8."""
    shape = {"f16": "m16n8k16", "bf16": "m16n8k16", "tf32": "m16n8k8"}[kind]
    operands = ", ".join([_registers(0, 4), _registers(4, 4), _registers(8, 2), _registers(10, 4)])
    text = f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 {operands};"
    return inline_ptx(text, [Float32] * 4, *left, *right, *map(Float32, sums))


def transpose(pairs: Int32) -> Int32:
    return _word("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", pairs)


def across_warp(operation: str, word: Int32) -> Int32:
    """The "min", the "max" or the sum ("add") of all lanes."""
    return _word(f"redux.sync.{operation}.s32 $0, $1, 0xffffffff;", word)


def across_lanes(operation: Callable[[Any, Any], Any], value: Any, distances: Sequence[int]) -> Any:
    """Reduce over the lanes whose numbers differ only in the bits `distances`."""
    for distance in distances:
        value = operation(value, cute.arch.shuffle_sync_bfly(value, distance))
    return value


# Memory, which is shared memory unless the name says otherwise


def shared_memory() -> Int32:
    """The address at which the block's shared memory starts."""
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=128).toint())


def load_matrices(address: Int32, count: int, *, transposed: bool) -> list[Int32]:
    """`count` matrices of 8 rows of 16 bytes. Lane 8 m + r gives the address of row r of matrix m."""
    text = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16 {_registers(0, count)}, [${count}];"
    return inline_ptx(text, [Int32] * count, address)


def load_word(address: Int32) -> Int32:
    return _word("ld.shared.b32 $0, [$1];", address)


def load_words(address: Int32, count: int) -> list[Int32]:
    return inline_ptx(f"ld.shared.v{count}.b32 {_registers(0, count)}, [${count}];", [Int32] * count, address)


def load_low_half(address: Int32) -> Int32:
    return _word("ld.shared.u16 $0, [$1];", address)


def load_half(address: Int32) -> Float32:
    return _number("{.reg .b16 h; ld.shared.b16 h, [$1]; cvt.f32.f16 $0, h;}", address)


def load_numbers(address: Int32, count: int) -> list[Float32]:
    return inline_ptx(f"ld.shared.v{count}.f32 {_registers(0, count)}, [${count}];", [Float32] * count, address)


def store_vector(address: Int32, values: Sequence[Any]) -> None:
    inline_ptx(f"st.shared.v{len(values)}.b32 [$0], {_registers(1, len(values))};", [], address, *values)


def store_number(address: Int32, number: Float32) -> None:
    inline_ptx("st.shared.f32 [$0], $1;", [], address, number)


def store_low_bits(address: Int32, word: Int32, bits: int) -> None:
    inline_ptx(f"st.shared.u{bits} [$0], $1;", [], address, word)


def count_at(address: Int32, condition: Boolean) -> None:
    """Add 1 to a word, atomically."""
    inline_ptx("{.reg .pred p; setp.ne.s32 p, $1, 0; @p red.shared.add.u32 [$0], 1;}", [], address, Int32(condition))


def load_global(address: Int64, count: int, is_live: Boolean | bool = True, other: int = 0) -> list[Int32]:
    """One, two or four words. Unless `is_live`, nothing is read and each is `other`."""
    load = f"ld.global{f'.v{count}' * (count > 1)}.b32 {_registers(0, count)}, [${count}];"
    if is_live is True:
        return inline_ptx(load, [Int32] * count, address)
    defaults = " ".join(f"mov.b32 ${number}, {other};" for number in range(count))
    text = f"{{.reg .pred p; setp.ne.s32 p, ${count + 1}, 0; {defaults} @p {load}}}"
    return inline_ptx(text, [Int32] * count, address, Int32(is_live))


def load_global_bits(address: Int64, bits: int, is_live: Boolean) -> Int32:
    """An unsigned number of 16 or 32 bits. Unless `is_live`, nothing is read and it is 0."""
    text = f"{{.reg .pred p; setp.ne.s32 p, $2, 0; mov.b32 $0, 0; @p ld.global.u{bits} $0, [$1];}}"
    return _word(text, address, Int32(is_live))


def store_global(address: Int64, words: Sequence[Int32]) -> None:
    inline_ptx(f"st.global.v{len(words)}.b32 [$0], {_registers(1, len(words))};", [], address, *words)


def store_global_half(address: Int64, word: Int32, condition: Boolean) -> None:
    inline_ptx("{.reg .pred p; setp.ne.s32 p, $2, 0; @p st.global.u16 [$0], $1;}", [], address, word, Int32(condition))


def prefetch_global(address: Int64) -> None:
    inline_ptx("prefetch.global.L2 [$0];", [], address)


# Barriers and bulk copies


def meet(threads: int) -> None:
    """Wait for the first `threads` threads of the block, on a barrier that the others do not use."""
    inline_ptx(f"bar.sync 1, {threads};", [])


def pause(cycles: Int32) -> None:
    """Spin, since `nanosleep` may take anything up to twice its time."""
    text = """{
        .reg .u32 start, passed;
        .reg .pred more;
        mov.u32 start, %clock;
        SPIN:
        mov.u32 passed, %clock;
        sub.u32 passed, passed, start;
        setp.lt.u32 more, passed, $0;
        @more bra SPIN;
    }"""
    inline_ptx(text, [], cycles)


def set_registers(change: str, count: int) -> None:
    """Four warps together "inc" or "dec" the registers of each of their threads to `count`."""
    inline_ptx(f"setmaxnreg.{change}.sync.aligned.u32 {count};", [])


def init_barrier(barrier: Int32, arrivals: int) -> None:
    inline_ptx(f"mbarrier.init.shared::cta.b64 [$0], {arrivals}; fence.mbarrier_init.release.cluster;", [], barrier)


def arrive(barrier: Int32) -> None:
    inline_ptx("mbarrier.arrive.shared::cta.b64 _, [$0];", [], barrier)


def expect_bytes(barrier: Int32, nbytes: int) -> None:
    """Arrive. The barrier then also waits for so many bytes from `send`."""
    inline_ptx(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {nbytes};", [], barrier)


def send(block: Int32, address: Int32, words: Sequence[Int32], barrier: Int32) -> None:
    """Store two or four words in a block of the cluster. The address and the barrier are given as this block's own."""
    text = f"""{{
        .reg .b32 target, counter;
        mapa.shared::cluster.u32 target, $1, $0;
        mapa.shared::cluster.u32 counter, $2, $0;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{len(words)}.b32
            [target], {_registers(3, len(words))}, [counter];
    }}"""
    inline_ptx(text, [], block, address, barrier, *words)


def wait(barrier: Int32, parity: Int32) -> None:
    text = "{\n.reg .pred done;\nWAIT:\nmbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;\n@!done bra WAIT;\n}"
    inline_ptx(text, [], barrier, parity)


def copy_vector(target: Int32, source: Int64, is_live: Boolean | bool = True) -> None:
    """Start to copy 16 bytes from global memory. Unless `is_live`, nothing is read and zeros are written."""
    # It has no cache hint, since with one ptxas 12.9 can emit an illegal instruction, whose descriptor is `desc[UR1]`.
    if is_live is True:
        inline_ptx("cp.async.cg.shared.global [$0], [$1], 16;", [], target, source)
        return
    text = "{.reg .pred p; setp.eq.s32 p, $2, 0; cp.async.cg.shared.global [$0], [$1], 16, p;}"
    inline_ptx(text, [], target, source, Int32(is_live))


def arrive_after_copies(barrier: Int32) -> None:
    """The arrival counts once all that this thread gave to `copy_vector` is in shared memory."""
    inline_ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", [], barrier)


def commit_copies() -> None:
    """Close a group of this thread's calls of `copy_vector`."""
    inline_ptx("cp.async.commit_group;", [])


def wait_for_groups(pending: int) -> None:
    """Wait for all of this thread's groups of copies but the last `pending`."""
    inline_ptx(f"cp.async.wait_group {pending};", [])


def wait_for_copies() -> None:
    inline_ptx("cp.async.wait_all;", [])


def arrive_with_copy(barrier: Int32, target: Int32, source: Int64, nbytes: int) -> None:
    """The arrival counts once the bytes are in shared memory. They are read once, so L2 may drop them first."""
    text = f"""{{
        .reg .b64 policy;
        createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
        mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {nbytes};
        cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
            [$1], [$2], {nbytes}, [$0], policy;
    }}"""
    inline_ptx(text, [], barrier, target, source)
