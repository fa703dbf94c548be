"""Triton's interpreter shows a fault on one side of its threshold alone."""

import pytest
import torch
import triton
import triton.language as tl

from kernellib.survey.interpreting import IN_BOUNDS, NOT_RUN, first_stray_access

WIDTH = 2**16


@triton.jit
def sum_rows(table, index, out, stride, WIDEN: tl.constexpr):
    row = tl.load(index + tl.program_id(0))
    if WIDEN:
        row = row.to(tl.int64)
    columns = tl.arange(0, 128)
    # The masked lanes point past the table's last row.
    values = tl.load(table + row * stride + stride - 100 + columns, mask=columns < 100, other=0.0)
    tl.store(out + tl.program_id(0), tl.sum(values))


def lookup(rows, widen=False):
    table, out = torch.empty(rows, WIDTH, device="cuda"), torch.empty(4, dtype=torch.int32, device="cuda")
    sum_rows[(4,)](table, torch.randint(rows, (4,), dtype=torch.int32, device="cuda"), out, WIDTH, widen)


@pytest.mark.parametrize(
    ("sizes", "kernel", "outcome"),
    [
        ({"rows": 2**15}, "sum_rows", IN_BOUNDS),
        ({"rows": 2**15 + 1}, "sum_rows", f"byte {(WIDTH - 100 - 2**31) * 4:,} of table, which has {2**33 + 2**18:,}"),
        ({"rows": 2**15 + 1, "widen": True}, "sum_rows", IN_BOUNDS),
        ({"rows": 1}, "another", NOT_RUN),
    ],
)
def test_the_first_stray_access(sizes, kernel, outcome):
    assert first_stray_access(f"{__file__}:lookup", sizes, kernel) == outcome
