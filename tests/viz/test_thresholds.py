import numpy as np
import pytest

from kernellib.limits import index_limit, wrap
from kernellib.viz.lanes import draw_offsets


@pytest.mark.parametrize(
    ("index_type", "title", "numbers"),
    [
        ("int32", "An int32 offset wraps from slot 3,971, at 8.59 GB", "2,147,532,799\nbecomes -2,147,434,497"),
        ("uint32", "A uint32 offset wraps from slot 7,943, at 17.18 GB", "4,295,081,983\nbecomes 114,687"),
    ],
)
def test_the_threshold_of_a_padded_pool(index_type, title, numbers):
    limit = index_limit((1, 32, 128, 128), (540_672, 16_384, 128, 1), itemsize=4, index_type=index_type)
    picture = draw_offsets(limit, "slot")
    whole, close_up = picture.figure.axes[:2]
    assert picture.title == title
    assert numbers in [text.get_text() for text in close_up.texts]
    (wrapped,) = (line for line in whole.lines if line.get_label() == "wrapped")
    slots, offsets = wrapped.get_xydata()[~np.isnan(wrapped.get_ydata())].T
    expected = [wrap(round(slot * 540_672) + 524_287, index_type) for slot in slots]
    np.testing.assert_allclose(offsets * 1e9, expected, atol=2)


def test_an_index_that_fails_at_once():
    assert draw_offsets(index_limit((1, 300), itemsize=1, index_type="int8")).title.startswith(
        "An int8 offset wraps from index 0"
    )


def test_an_offset_that_never_overflows_has_no_threshold():
    with pytest.raises(ValueError, match="never overflows"):
        draw_offsets(index_limit((4, 4), (0, 1), itemsize=4), "row")
