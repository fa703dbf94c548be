import pytest
import torch

import kernellib
from kernellib.ops import fp4
from tests.ops.fp4.calls import assert_same_bits, every_backend

NAN_SCALE = 0x7F


def normal(deviation, device="cpu"):
    return (deviation * torch.randn(24, 64, generator=torch.Generator().manual_seed(0))).to(device)


def quantize(values, global_scale=None, **options):
    scale = None if global_scale is None else torch.tensor([global_scale], dtype=torch.float32)
    return fp4.fp4_quantize(values, scale, is_sf_swizzled_layout=False, **options)


@every_backend
def test_only_the_blocks_that_the_default_would_clip_become_nan(backend, device):
    largest = torch.tensor([1.0, 2688, 3136, 3137, -1e4, 3e38])
    values = largest[:, None].expand(-1, 16).to(device)
    with kernellib.backend(backend):
        assert quantize(values)[1].flatten().tolist() == [0x23, 0x7E, 0x7E, NAN_SCALE, NAN_SCALE, NAN_SCALE]
        assert quantize(values, 1.0)[1].flatten().tolist() == [0x23, *[0x7E] * 5]


@every_backend
@pytest.mark.parametrize("deviation", [1e-30, 1e-4, 2e-3, 1e4])
def test_a_matrix_outside_the_range_of_the_default_is_loud(backend, device, deviation):
    values = normal(deviation, device)
    with kernellib.backend(backend):
        assert (quantize(values)[1] == NAN_SCALE).all()
        with kernellib.checked(), pytest.raises(ValueError, match=f"too {'large' if deviation > 1 else 'small'} for"):
            quantize(values)


@every_backend
@pytest.mark.parametrize("deviation", [0, 6e-3, 1, 500])
def test_the_default_is_one_where_it_serves(backend, device, deviation):
    values = normal(deviation, device)
    values[3] *= 1e-9  # Trained weights have such rows.
    with kernellib.backend(backend), kernellib.checked():
        for result, expected in zip(quantize(values), quantize(values, 1.0), strict=True):
            assert_same_bits(result, expected)


@every_backend
@pytest.mark.parametrize("inverted", [False, True])
@pytest.mark.parametrize("scale", [0.0, -0.0, torch.inf, torch.nan])
def test_a_global_scale_that_loses_every_value_is_loud(backend, device, scale, inverted):
    values = normal(1, device)
    values[0] = 0
    with kernellib.backend(backend):
        _, scales = quantize(values, scale, is_global_scale_inversed=inverted)
        with kernellib.checked(), pytest.raises(ValueError, match=f"global_scale is {scale}; expected a finite"):
            quantize(values, scale, is_global_scale_inversed=inverted)
    assert (scales[0] == 0).all()
    assert (scales[1:] == NAN_SCALE).all()


@pytest.mark.parametrize("values", [torch.zeros(2, 16), torch.zeros(0, 16)], ids=["zeros", "no rows"])
def test_the_checks_accept_the_infinite_scale_that_the_recipe_gives_for_zeros(values):
    with kernellib.checked():
        assert not quantize(values, torch.inf)[1].any()
