import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernellib.ops import fp4
from kernellib.viz.explorers.scales import SHUFFLES, Matrix, explore_scales, frame


def tiled(scales, block):
    if block == 8:
        return fp4.block_scale_interleave(scales)
    return fp4.shuffle_matrix_sf_a(scales, {16: 64, 32: 128}[block])


@settings(max_examples=60)
@given(st.integers(1, 9), st.integers(1, 95), st.sampled_from([*SHUFFLES]), st.data())
def test_a_frame_shows_what_the_functions_do(blocks, columns, block, data):
    rows = 32 * blocks
    row, column = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, columns - 1))
    shown = frame(Matrix(rows, columns, block), row, column)
    one = torch.zeros(rows, columns, dtype=torch.uint8)
    one[row, column] = 1
    offset = tiled(one, block).nonzero().item()
    assert shown["text"]["verdict"].endswith(f"goes to byte {offset:,}.")
    assert 16 * shown["marks"]["line"] + shown["marks"]["byte"] == offset % 512

    row_numbers = (torch.arange(rows) % 128 + 1).byte()[:, None].expand(rows, columns)
    tile = tiled(row_numbers, block).view(-1, 128, 4)[offset // 512]
    assert tile.tolist() == [[source + 1] * live + [0] * (4 - live) for source, live in shown["words"]]


@pytest.mark.parametrize(("row", "column", "offset"), [(0, 90, "11,266"), (2880, 0, "259,080")])
def test_padding_is_named(row, column, offset):
    assert frame(Matrix(2880, 90), row, column)["text"]["verdict"].endswith(f"is padding: byte {offset} is 0.")


@pytest.mark.parametrize("wrong", [{"rows": 100}, {"rows": 0}, {"rows": "128"}, {"columns": 0}, {"columns": 513}])
def test_a_bad_shape_is_named(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))} is "):
        explore_scales(**{"rows": 128, "columns": 4} | wrong)
