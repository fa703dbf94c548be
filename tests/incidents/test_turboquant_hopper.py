"""The Hopper decode's own functions for a tile, run on the CPU by the emulation of a warp."""

import numpy as np
import pytest

from kernellib.incidents.turboquant import hopper
from kernellib.ops._hopper import ptx
from kernellib.ops.turboquant._cute import fields
from tests.ops.turboquant.calls import TOLERANCE, every_preset


@every_preset
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_tile_at_every_skew_agrees_with_the_reference(name, head_size):
    for kv_head, tokens in enumerate([16, 13, 1, 8, 9, 2, 15, 16]):
        warp = hopper.attend(name, head_size, kv_head, tokens)
        assert warp.error < TOLERANCE
        assert np.isneginf(warp.scores[tokens:]).all()
        for threads in (warp.key_threads(), warp.value_threads()):
            assert np.bincount(threads.ravel()).tolist() == [head_size // 8] * 32
    assert fields.ptx is ptx, "the library is left as it was"


@pytest.mark.parametrize("wrong", [{"tokens": 0}, {"tokens": 17}, {"kv_head": 8}])
def test_a_request_outside_the_tile_is_refused(wrong):
    with pytest.raises(ValueError, match="expected 1 to 16, and 0 to 7"):
        hopper.attend(**wrong)
