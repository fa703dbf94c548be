import re

import numpy as np
import pytest
import torch

import kernellib
from kernellib.ops.turboquant import TurboQuant, triton_turboquant_decode_attention, triton_turboquant_store
from tests.ops.turboquant.calls import make_requests

PRESET, (QUERY, CACHE, TABLE, LENGTHS) = make_requests("4bit_nc", [20, 3])
FORMAT = {"kv_cache": CACHE, "PiT": PRESET.rotation, "mse_bits": 4, "key_packed_size": 66, "value_quant_bits": 4}
KEY = torch.ones(2, 2, 128, dtype=torch.float16)
STORE = FORMAT | {"key": KEY, "value": KEY, "slot_mapping": torch.tensor([0, 1]), "midpoints": PRESET.midpoints}
DECODE = FORMAT | {"query": QUERY, "block_table": TABLE, "seq_lens": LENGTHS, "scale": 0.1}
DECODE |= {"Pi": PRESET.rotation, "centroids": PRESET.centroids}

BAD_FORMAT = {
    "kv_cache has dtype torch.int8; expected torch.uint8": {"kv_cache": CACHE.view(torch.int8)},
    "slot >= 134]": {"kv_cache": CACHE[..., :132]},
    "expected every slot to start at an even address": {"kv_cache": torch.zeros(6, 16, 2, 135, dtype=torch.uint8)},
    "expected a last stride of 1": {"kv_cache": torch.zeros(6, 16, 2, 268, dtype=torch.uint8)[..., ::2]},
    "mse_bits is 2; expected 3 or 4": {"mse_bits": 2},
    "value_quant_bits is 8; expected 3 or 4": {"value_quant_bits": 8},
    "value_quant_bits is 4.0": {"value_quant_bits": 4.0},
    "key_packed_size is 66; expected 128 for 8-bit keys of size 128": {"key_fp8": True},
    "PiT has shape [64, 64]; expected [D=128, D=128]": {"PiT": torch.eye(64)},
    "PiT has dtype torch.float16": {"PiT": PRESET.rotation.half()},
}
BAD_STORE = BAD_FORMAT | {
    "key has dtype torch.float32": {"key": KEY.float()},
    "value has shape [1, 2, 128]; expected [N=2, Hk=2, D=128]": {"value": KEY[:1]},
    "key has head size 96; expected 64, 128 or 256": {"key": KEY[..., :96], "value": KEY[..., :96]},
    "kv_cache has shape [6, 16, 1, 134]; expected [blocks, block_size, Hk=2, slot]": {"kv_cache": CACHE[:, :, :1]},
    "kv_cache is written, but its elements overlap": {"kv_cache": CACHE[:1].expand(2, -1, -1, -1)},
    "slot_mapping has dtype torch.float32": {"slot_mapping": torch.zeros(2)},
    "midpoints has shape [16]; expected [midpoints=15]": {"midpoints": PRESET.centroids},
    "PiT is None": {"PiT": None},
}
BAD_DECODE = BAD_FORMAT | {
    "query has shape [2, 1, 4, 128]": {"query": QUERY[:, None]},
    "query has Hq=3 heads; expected a multiple of Hk=2": {"query": QUERY[:, :3]},
    "block_table has shape [1, 3]; expected [B=2, max_blocks]": {"block_table": TABLE[:1]},
    "block_table has room for 2,147,483,648 tokens": {"block_table": TABLE[:, :1].expand(2, 2**27)},
    "seq_lens is a list": {"seq_lens": [20, 3]},
    "seq_lens is on meta": {"seq_lens": LENGTHS.to("meta")},
    "centroids has shape [8]; expected [levels=16]": {"centroids": PRESET.centroids[:8]},
    "max_num_kv_splits is 0": {"max_num_kv_splits": 0},
    "scale is a NoneType": {"scale": None},
    "lse_buf is torch.float32 [1, 4]; expected torch.float32, at least [2, 4]": {"lse_buf": torch.empty(1, 4)},
    "output_buf is torch.float16": {"output_buf": QUERY.half()},
}


def assert_refused(function, arguments, message):
    before = CACHE.clone()
    with pytest.raises(ValueError, match=re.escape(message)):
        function(**arguments)
    assert torch.equal(CACHE, before)


@pytest.mark.parametrize("message", BAD_STORE)
def test_bad_store(message):
    with kernellib.backend("triton"):
        assert_refused(triton_turboquant_store, STORE | BAD_STORE[message], message)


@pytest.mark.parametrize("message", BAD_DECODE)
def test_bad_decode(message):
    with kernellib.backend("triton"):
        assert_refused(triton_turboquant_decode_attention, DECODE | BAD_DECODE[message], message)


def test_checked_mode_reads_the_indices_in_use():
    store, decode = triton_turboquant_store, triton_turboquant_decode_attention
    with kernellib.checked():
        assert decode(**DECODE).isfinite().all()
        assert_refused(decode, DECODE | {"seq_lens": LENGTHS + 13}, "block_table[0, 2] is 2147483647")
        assert_refused(decode, DECODE | {"seq_lens": LENGTHS + 29}, "seq_lens[0] is 49")
        assert_refused(store, STORE | {"slot_mapping": torch.tensor([0, 96])}, "slot_mapping[1] is 96")
        assert_refused(store, STORE | {"slot_mapping": torch.tensor([5, 5])}, "several tokens to slot 5")


def test_what_does_not_exist_is_refused():
    assert_refused(TurboQuant, {"preset": "2bit"}, "preset is '2bit'; expected one of turboquant_k8v4")
    assert_refused(TurboQuant, {"preset": "k8v4", "head_size": 80}, "head_size is 80")
    with kernellib.backend("cute"):
        assert_refused(triton_turboquant_store, STORE, "the 'cute' back end")


def test_the_class_refuses_another_presets_cache():
    other = TurboQuant("3bit_nc")
    with pytest.raises(ValueError, match=r"expected the 102-byte slots of TurboQuant\('turboquant_3bit_nc'"):
        other.decode(QUERY, CACHE, TABLE, LENGTHS)
    with pytest.raises(ValueError, match="expected the 102-byte slots"):
        other.store(KEY, KEY, CACHE, torch.tensor([0, 1]))


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_the_functions_take_wider_slots_and_leave_the_rest_alone(backend):
    narrow, wide = CACHE.clone(), torch.nn.functional.pad(CACHE, (0, 10), value=0xFF)
    outputs = []
    with kernellib.backend(backend):
        for cache in (narrow, wide):
            triton_turboquant_store(**STORE | {"kv_cache": cache})
            outputs.append(triton_turboquant_decode_attention(**DECODE | {"kv_cache": cache}))
    torch.testing.assert_close(*outputs)
    assert torch.equal(wide, torch.nn.functional.pad(narrow, (0, 10), value=0xFF))


def test_numpy_integers_are_whole_numbers():
    assert TurboQuant("4bit_nc", np.int64(128)).decode(QUERY, CACHE, TABLE, LENGTHS).shape == QUERY.shape
    assert triton_turboquant_decode_attention(**DECODE, max_num_kv_splits=np.int64(4)).shape == QUERY.shape


def test_autocast_changes_nothing():
    with torch.autocast("cpu"):
        preset, arguments = make_requests("4bit_nc", [20, 3])
        output = preset.decode(*arguments)
    assert torch.equal(arguments[1], CACHE)
    assert torch.equal(output, PRESET.decode(QUERY, CACHE, TABLE, LENGTHS))
