from itertools import combinations

import pytest

from kernellib.incidents.paged_decode import lengths as paged
from kernellib.viz.figures import pages


def assert_no_overprinting(picture):
    figure = picture.figure
    texts = []
    for axes in figure.axes:
        texts += axes.texts
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            texts += [tick.label1 for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
    boxes = [(text.get_text(), text.get_window_extent()) for text in texts if text.get_visible() and text.get_text()]
    assert len(boxes) > 4
    assert [(a, b) for (a, first), (b, second) in combinations(boxes, 2) if first.overlaps(second)] == []
    assert figure.get_figheight() < 13


@pytest.mark.parametrize(
    ("lengths", "page_size"),
    [([5], 16), ([38, 9, 61, 27, 100, 3, 16, 77], 16), ([700, 2] * 8, 32), ([3000, 1], 1), (range(1, 201), 16)],
)
def test_any_batch_is_drawn_without_overprinting(lengths, page_size):
    batch = paged.make_batch(lengths, page_size, "cpu")
    written = batch.last_page_len.long()
    read = paged.misread(written)
    assert_no_overprinting(pages.draw_pages(batch.pages(), written.tolist(), page_size, len(batch.cache)))
    assert_no_overprinting(pages.draw_words(written.numpy().tobytes(), written.tolist(), read.tolist()))
    assert_no_overprinting(pages.draw_damage(lengths, batch.lengths(read), [1.0] * len(lengths)))
