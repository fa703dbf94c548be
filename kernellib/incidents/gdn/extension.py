"""The incident's address, cut down to a few lines of PTX, with each way that a compiler can widen it to 64 bits."""

from typing import Any

import torch

from kernellib import audit
from kernellib.incidents.gdn.pool import HEAD_ELEMENTS, Pool

EXTENSIONS = {"sign": "cvt.s64.s32", "zero": "cvt.u64.u32"}


def ptx(extension: str) -> str:
    """Block `head` clears the first byte of that head of a slot."""
    return f"""\
.version 8.0
.target sm_80
.address_size 64
.entry touch(.param .u64 pool, .param .s32 slot, .param .s32 slot_stride, .param .u64 itemsize) {{
    .reg .s32 %slot, %stride, %head, %start, %offset;
    .reg .s64 %pool, %itemsize, %wide, %address;
    ld.param.u64 %pool, [pool];
    ld.param.s32 %slot, [slot];
    ld.param.s32 %stride, [slot_stride];
    ld.param.u64 %itemsize, [itemsize];
    mov.u32 %head, %ctaid.x;
    mul.lo.s32 %start, %slot, %stride;
    mad.lo.s32 %offset, %head, {HEAD_ELEMENTS}, %start;
    {EXTENSIONS[extension]} %wide, %offset;
    mad.lo.s64 %address, %wide, %itemsize, %pool;
    st.global.u8 [%address], 0;
    ret;
}}
"""


def touch_slot(slot: int, extension: str, **layout: Any) -> None:
    """A case for the auditor. `layout` is the fields of a `Pool`."""
    pool = Pool(**layout)
    states = torch.empty(slot + 1, pool.slot_stride, dtype=getattr(torch, pool.dtype), device="cuda")
    audit.ptx_kernel(ptx(extension), "touch")((pool.heads,), (1,), states, slot, pool.slot_stride, pool.itemsize)
