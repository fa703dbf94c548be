import numpy as np
import pytest
import torch

from kernellib.viz.values import draw_values


def written(values, format=None):
    return [text.get_text() for text in draw_values({"x": values}, formats={"x": format}).figure.axes[0].texts]


@pytest.mark.parametrize(
    ("values", "format", "texts"),
    [
        (7, None, ["7"]),
        ([0.5, -np.inf, np.inf, np.nan, 1234.5, 2e-7], None, ["0.5", "-∞", "∞", "NaN", "1234", "2e-7"]),
        ([True, False], None, ["T", "F"]),
        ([-(2**31), 2**63 - 1], None, ["-2,147,483,648", "9,223,372,036,854,775,807"]),
        ([0.126, 3], ".2f", ["0.13", "3.00"]),
        (np.array([-1, 18], dtype=np.int32), "hex", ["FFFFFFFF", "00000012"]),
        ([5, 9], "bits", ["0101", "1001"]),
        ([0b1011], (1, 2, 1), ["1 01 1"]),
        (torch.tensor([1.0, -2.0], dtype=torch.bfloat16), "hex", ["3F80", "C000"]),
        (torch.tensor([1.5]).to(torch.float8_e4m3fn), (1, 4, 3), ["0 0111 100"]),
        (torch.ones(1, requires_grad=True), None, ["1"]),
        (np.arange(6).reshape(2, 3).T, None, ["0", "3", "1", "4", "2", "5"]),
    ],
)
def test_the_numbers_that_are_written(values, format, texts):
    assert written(values, format) == texts


@pytest.mark.parametrize("shape", [(2, 3, 4), (4, 16), (60,)])
def test_each_number_is_in_its_own_cell(shape):
    values = np.random.default_rng(0).normal(size=shape)
    axes = draw_values({"x": values}).figure.axes[0]
    columns = axes.get_xlim()[1]
    shown = {int(y) * columns + int(x): float(it.get_text()) for it in axes.texts for x, y in [it.get_position()]}
    np.testing.assert_allclose([shown[place] for place in range(values.size)], values.ravel(), atol=0.0051)


@pytest.mark.parametrize(
    ("index", "corners"),
    [((1, 2), [[2, 1, 3, 2]]), (np.s_[2, 1:], [[1, 2, 4, 3]]), (np.eye(3, 4, 2) > 0, [[2, 0, 3, 1], [3, 1, 4, 2]])],
)
def test_marked_lanes_are_outlined(index, corners):
    axes = draw_values({"x": np.zeros((3, 4))}, marked={"x": index}).figure.axes[0]
    (outlines,) = [each for each in axes.collections if each.get_gid() == "marked"]
    assert [list(path.get_extents().extents) for path in outlines.get_paths()] == corners


def test_a_large_tile_is_shaded_and_summed_up():
    values = np.linspace(0, 3, 1024).reshape(8, 128)
    values[:, 120:] = -np.inf
    picture = draw_values({"empty": [], "scores": values})
    assert picture.title == "scores runs from 0 to 2.98, with -∞ in 64 of 1,024 lanes"
    axes = picture.figure.axes[0]
    assert not axes.texts
    assert (np.diff(axes.images[0].get_array()[:, 0, :3].sum(-1)) < 0).all()


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="no variable y"):
        draw_values({"x": 1}, formats={"y": "hex"})
    with pytest.raises(ValueError, match="add up to 4 bits"):
        draw_values({"x": [16]}, formats={"x": (2, 2)})
    with pytest.raises(ValueError, match="axes has 2 names for x"):
        draw_values({"x": [1]}, axes={"x": ("a", "b")})
    with pytest.raises(TypeError, match="x holds values of type"):
        draw_values({"x": ["a"]})
