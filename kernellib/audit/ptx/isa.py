"""The forms of PTX that the analysis accepts, from PTX ISA 9.0. A thread that reaches any other form is not proved.

A form is listed only if its effect is modelled, or is known to be confined to its result and to on-chip memory.
Preconditions on values, such as alignment and the size of a copy, are stated where the instruction is executed.
"""

import re
from functools import lru_cache

from kernellib.audit.ptx.syntax import Address, Function, Instruction, Module

# libdevice indexes these by exponents that only comparisons of floats bound. Each name has its table's size in bytes.
LIBDEVICE_TABLES = {"__cudart_i2opi_f": 24, "__cudart_i2opi_d": 144, "__cudart_sin_cos_coeffs": 128}

_INT = "[bsu](8|16|32|64) [su]16x2 [su]8x4"
_FLOAT = "f(16|32|64) bf16 (f16|bf16|f32)x2"
_NARROW = r"tf32 u?e\dm\d(x[24])? s2f6x2 [su][24] b1"
_ROUNDING = "r[nzmp] ftz sat satfinite"
_DATA = f"{_INT} {_FLOAT} b128 v[248]"
_SHARED = "shared(::cta|::cluster)?"
_ORDER = "weak volatile relaxed acquire release acq_rel mmio cta cluster gpu sys"
_CACHE = "L[12]::evict_(normal|unchanged|first|last) L1::no_allocate L2::(cache_hint|64B|128B|256B)"
_REDUCTION = f"and or xor add inc dec min max noftz {_DATA}"
_RELATION = "eq ne lt le gt ge lo ls hi hs equ neu ltu leu gtu geu num nan and or xor ftz"
_GROUP = "cta_group::[12]"
_COMPLETION = "mbarrier::complete_tx::bytes"
_MULTICAST = "multicast::cluster(::16b|::32b)?"
_BULK = f"global {_SHARED} {_COMPLETION} bulk_group {_MULTICAST} L2::cache_hint"
_MATRIX = rf"sync aligned m\d+n\d+(k\d+)? row col {_INT} {_FLOAT} {_NARROW}"
_SCALED = r"kind::\w+ block_scale scale_vec::[124]X block(16|32)"
_PACKED = "b8x16 b6x16_p32 b4x16_p64"

# Each row has instruction names, a pattern of operands (v is a value and a is an address), and patterns of modifiers.
_ROWS = (
    ("add sub", "vvv", f"cc {_ROUNDING} {_INT} {_FLOAT}"),
    ("addc subc", "vvv", f"cc {_INT}"),
    ("mul mul24", "vvv", f"hi lo wide {_ROUNDING} {_INT} {_FLOAT}"),
    ("mad mad24 madc", "vvvv", f"hi lo wide cc {_ROUNDING} {_INT} {_FLOAT}"),
    ("fma", "vvvv", f"relu oob {_ROUNDING} {_FLOAT}"),
    ("div rem", "vvv", f"approx full {_ROUNDING} {_INT} {_FLOAT}"),
    ("abs neg", "vv", f"ftz {_INT} {_FLOAT}"),
    ("min max", "vvvv?", f"relu ftz NaN xorsign abs {_INT} {_FLOAT}"),
    ("rcp sqrt rsqrt sin cos lg2 ex2 tanh", "vv", f"approx {_ROUNDING} {_FLOAT}"),
    ("testp", "vv", f"finite infinite number notanumber normal subnormal {_FLOAT}"),
    ("copysign", "vvv", _FLOAT),
    ("popc clz brev cnot", "vv", _INT),
    ("bfind", "vv", f"shiftamt {_INT}"),
    ("sad fns bfe", "vvvv", _INT),
    ("bfi", "vvvvv", _INT),
    ("szext bmsk", "vvv", f"clamp wrap {_INT}"),
    ("dp4a dp2a", "vvvv", f"hi lo {_INT}"),
    ("and or xor", "vvv", f"pred {_INT}"),
    ("not", "vv", f"pred {_INT}"),
    ("shl shr", "vvv", _INT),
    ("shf", "vvvv", f"l r clamp wrap {_INT}"),
    ("lop3", "v{5,6}", "b32 and or"),
    ("prmt", "vvvv", "b32 f4e b4e rc8 ecl ecr rc16"),
    (
        "vadd vsub vabsdiff vmin vmax vshl vshr vmad vset",
        "vvvv?",
        f"sat clamp wrap add min max po shr7 shr15 {_RELATION} {_INT}",
    ),
    (
        " ".join(f"v{name}{n}" for name in ("add", "sub", "avrg", "absdiff", "min", "max", "set") for n in (2, 4)),
        "vvvv",
        f"sat add {_RELATION} {_INT}",
    ),
    ("set setp", "vvvv?", f"{_RELATION} {_INT} {_FLOAT}"),
    ("selp slct", "vvvv", f"ftz {_INT} {_FLOAT}"),
    ("mov", "vv", f"pred b128 {_INT} {_FLOAT}"),
    ("cvt", "v{2,4}", f"r[nzmp]i rna rs relu pzo pack scaled::n2::ue8m0 {_ROUNDING} {_INT} {_FLOAT} {_NARROW}"),
    ("cvta isspacep", "vv", f"to global const local param(::entry)? {_SHARED} u32 u64"),
    ("mapa getctarank", "vvv?", f"{_SHARED} u32 u64"),
    (
        "ld ldu",
        "vav?",
        f"global const local param(::entry|::func)? {_SHARED} nc ca cg cs lu cv {_ORDER} {_CACHE} {_DATA}",
    ),
    ("st", "avv?", f"global local param(::func)? {_SHARED} wb cg cs wt {_ORDER} {_CACHE} {_DATA}"),
    ("st.async red.async", "ava?", f"global shared::cluster {_COMPLETION} {_ORDER} {_REDUCTION}"),
    ("atom", "vav{1,3}", f"global {_SHARED} cas exch L2::cache_hint {_ORDER} {_REDUCTION}"),
    ("red", "avv?", f"global {_SHARED} L2::cache_hint {_ORDER} {_REDUCTION}"),
    ("prefetch prefetchu applypriority", "av?", f"global local const param tensormap L1 L2 {_CACHE}"),
    ("createpolicy", "va?v*", f"fractional range cvt global L2 b64 {_CACHE}"),
    ("cp.async", "aav{1,3}", f"ca cg shared(::cta)? global {_CACHE}"),
    ("cp.async.commit_group cp.async.wait_all cp.async.bulk.commit_group", "", ""),
    ("cp.async.wait_group cp.async.bulk.wait_group", "v", "read"),
    ("cp.async.mbarrier.arrive", "a", f"noinc {_SHARED} b64"),
    ("cp.async.bulk", "aava?v{0,2}", _BULK),
    ("cp.reduce.async.bulk", "aav[av]?", f"{_BULK} {_REDUCTION}"),
    ("cp.async.bulk.prefetch", "av{0,2}", r"L2 global tensor [1-5]d tile(::gather4)? im2col(::\w+)* L2::cache_hint"),
    ("cp.async.bulk.tensor", "aaa?v{0,2}", f"[1-5]d tile {_GROUP} {_BULK}"),
    ("cp.reduce.async.bulk.tensor", "aav?", f"[1-5]d tile {_BULK} {_REDUCTION}"),
    (
        "tensormap.replace",
        "avv?",
        f"tile global {_SHARED} b1024 b32 b64 global_(address|dim|stride) rank box_dim element_stride elemtype"
        " interleave_layout swizzle_(mode|atomicity) fill_mode",
    ),
    ("tensormap.cp_fenceproxy", "aav", f"global {_SHARED} tensormap::generic sync aligned {_ORDER}"),
    ("shfl", "v{5}", "sync up down bfly idx b32"),
    ("vote", "vvv", "sync all any uni ballot pred b32"),
    ("redux", "vvv", "sync add min max and or xor abs NaN [bsuf]32"),
    ("match", "vvv", "sync any all b32 b64"),
    ("activemask elect", "vv?", "sync b32"),
    (
        "bar barrier",
        "v{0,4}",
        "cta warp cluster sync arrive wait red popc and or aligned release acquire relaxed u32 pred",
    ),
    (
        "membar fence",
        "(av)?",
        rf"gl sc proxy alias async(::generic)? global {_SHARED} tensormap::generic mbarrier_init"
        rf" sync_restrict::shared::\w+ {_ORDER}",
    ),
    (
        "mbarrier",
        "v?av*|vv",
        "init inval expect_tx complete_tx arrive arrive_drop noComplete test_wait try_wait parity pending_count"
        f" layout::v[01] b64 {_SHARED} {_ORDER}",
    ),
    ("clusterlaunchcontrol.try_cancel", "aa", f"async {_SHARED} {_COMPLETION} multicast::cluster::all b128"),
    ("clusterlaunchcontrol.query_cancel", "vv", "is_canceled get_first_ctaid(::[xyz])? v4 pred b32 b128"),
    ("griddepcontrol", "", "launch_dependents wait"),
    ("setmaxnreg nanosleep pmevent", "v", "inc dec sync aligned mask u32"),
    ("bra", "v", "uni"),
    ("call", "v{1,4}", "uni"),
    ("ret exit trap brkpt", "", "uni"),
    ("ldmatrix stmatrix movmatrix", "va|av|vv", f"x[124] trans {_SHARED} {_PACKED} {_MATRIX}"),
    ("mma wmma.mma", "v{4,}", f"sp(::ordered_metadata)? satfinite xor and popc {_ROUNDING} {_SCALED} {_MATRIX}"),
    ("wmma.load wmma.store", "(va|av)v?", f"[abcd] global {_SHARED} {_MATRIX}"),
    ("wgmma", "v*", f"mma_async fence commit_group wait_group sp satfinite and popc {_MATRIX}"),
    (
        "tcgen05.alloc tcgen05.dealloc tcgen05.relinquish_alloc_permit",
        "([av]v)?",
        f"sync aligned {_GROUP} {_SHARED} b32",
    ),
    (
        "tcgen05.ld tcgen05.st",
        "vv?av?|avv?",
        r"sync aligned \d+x\d+b(x2)? x\d+ (un)?pack::16b red min max abs NaN [bsuf]32",
    ),
    ("tcgen05.cp tcgen05.shift", "av?", rf"{_GROUP} down \d+x\d+b warpx4 warpx2::\w+ {_PACKED}"),
    ("tcgen05.mma", "a[av]+", rf"{_GROUP} ws sp ashift collector::\w+::\w+ {_SCALED}"),
    ("tcgen05.commit", "av?", f"{_GROUP} mbarrier::arrive::one {_SHARED} {_MULTICAST} b64"),
    ("tcgen05", "", "wait::(ld|st) fence::(before|after)_thread_sync sync aligned"),
)
_FORMS = {
    name: (operands, "|".join(modifiers.split())) for names, operands, modifiers in _ROWS for name in names.split()
}
_DIRECTIVES = frozenset(
    {"maxntid", "reqntid", "minnctapersm", "maxnctapersm", "maxnreg", "pragma", "noreturn"}
    | {"explicitcluster", "reqnctapercluster", "maxclusterrank"}
)
# A part of a vector register, such as `%q.x`. The special registers that have axes are not meant.
_COMPONENT = re.compile(r"(?!%(n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.).*\.[xyzwrgba]")


@lru_cache(maxsize=1 << 16)
def unsupported(instruction: Instruction) -> str | None:
    """What about this instruction is not in the table, or None if it is an accepted form."""
    operands = "".join(["a" if type(operand) is Address else "v" for operand in instruction.operands])
    if problem := _problem(instruction.mnemonic, operands):
        return problem
    names = [getattr(it, "name", "") for it in instruction.operands] + [*instruction.reads, *instruction.writes]
    if "." not in "".join(names):
        return None
    component = next(
        (name for name in names if "." in name and (name in instruction.writes or _COMPONENT.fullmatch(name))), None
    )
    return component and f"{component}, a part of a vector register, is not modelled"


@lru_cache(maxsize=4096)
def _problem(mnemonic: str, operands: str) -> str | None:
    words = mnemonic.split(".")
    length = next((n for n in range(len(words), 0, -1) if ".".join(words[:n]) in _FORMS), 0)
    if not length:
        return f"{mnemonic} is not modelled"
    allowed_operands, allowed_modifiers = _FORMS[".".join(words[:length])]
    if unknown := next((word for word in words[length:] if not re.fullmatch(allowed_modifiers, word)), None):
        return f"the modifier .{unknown} of {mnemonic} is not modelled"
    return None if re.fullmatch(allowed_operands, operands) else f"{mnemonic} is not modelled with these operands"


def unsupported_directive(module: Module, kernel: Function) -> str | None:
    unknown = [*(name for name in kernel.directives if name not in _DIRECTIVES), *module.unsupported_directives]
    return f"the directive .{unknown[0]} is not modelled" if unknown else None
