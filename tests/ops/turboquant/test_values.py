from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kernellib
from kernellib.ops.turboquant import TurboQuant, triton_turboquant_decode_attention
from tests.ops.turboquant.calls import (
    PRESETS,
    assert_decodes_as_reference,
    assert_rows_close,
    assert_stores_as_reference,
    every_backend,
    every_kernel,
    every_preset,
    make_requests,
    using,
)


def golden(name, device="cpu"):
    with np.load(Path(__file__).parent / "golden" / f"turboquant_{name}.npz") as file:
        return SimpleNamespace(**{key: torch.from_numpy(file[key]).to(device) for key in file})


def decode(preset, arguments, **keywords):
    """vLLM's own call, with no PiT."""
    keywords = {"norm_correction": preset.preset.endswith("_nc"), "scale": preset.head_size**-0.5} | keywords
    tables = (keywords.pop("Pi", preset.rotation), keywords.pop("centroids", preset.centroids))
    return triton_turboquant_decode_attention(
        *arguments, *tables, keywords.pop("scale"), *preset._format_arguments(), **keywords
    )


@pytest.mark.parametrize(
    ("head_size", "sizes"), [(64, [100, 70, 62, 54]), (128, [196, 134, 118, 102]), (256, [388, 262, 230, 198])]
)
def test_slot_sizes_and_centroids_are_vllms(head_size, sizes):
    assert [TurboQuant(f"turboquant_{name}", head_size).slot_size for name in PRESETS] == sizes
    for bits in (3, 4):
        expected = getattr(golden("centroids"), f"d{head_size}_b{bits}")
        assert torch.equal(TurboQuant(f"{bits}bit_nc", head_size).centroids, expected)


@every_backend
@every_preset
def test_golden_cache_bytes(backend, device, name):
    data = golden(name, device)
    cache = torch.full_like(data.kv_cache, 0xAB)
    with using(backend):
        TurboQuant(name, device=device).store(data.key, data.value, cache, data.slot_mapping)
    assert torch.equal(cache, data.kv_cache)


@every_backend
@every_preset
def test_golden_decode(backend, device, name):
    data = golden(name, device)
    lse = torch.empty_like(data.lse)
    arguments = (data.query.float(), data.kv_cache, data.block_table, data.seq_lens)
    with using(backend):
        output = decode(TurboQuant(name, device=device), arguments, scale=data.scale.item(), lse_buf=lse)
    tolerance = 2e-6 if backend == "reference" else 2e-3
    torch.testing.assert_close((output, lse), (data.output, data.lse), atol=tolerance, rtol=0)


@every_kernel
@every_preset
# Eight heads give every skew of 16-byte loads; 4, 2 and 1 give the narrower loads.
@pytest.mark.parametrize("kv_heads", [8, 4, 2, 1])
def test_every_load_width(backend, device, name, kv_heads):
    assert_decodes_as_reference(*make_requests(name, [70], kv_heads=kv_heads, device=device), backend)


@every_kernel
@pytest.mark.parametrize(
    ("name", "head_size", "block_size", "group"),
    [
        ("k8v4", 64, 128, 1),
        ("k8v4", 256, 32, 7),
        ("4bit_nc", 64, 64, 12),
        ("4bit_nc", 256, 16, 40),
        ("k3v4_nc", 256, 48, 3),
        ("3bit_nc", 64, 32, 16),
    ],
)
def test_head_sizes_blocks_and_groups(backend, device, name, head_size, block_size, group):
    shape = {"head_size": head_size, "block_size": block_size, "group": group, "device": device}
    preset, arguments = make_requests(name, [129, 1], kv_heads=8 if device == "cuda" else 2, **shape)
    assert_decodes_as_reference(preset, arguments, backend)
    cache = arguments[1]
    key, value = torch.randn(2, 9, cache.shape[2], head_size, device=device).half()
    assert_stores_as_reference(preset, key, value, cache, torch.arange(-1, 8, device=device) * 23, backend)


@every_backend
@pytest.mark.parametrize("name", ["k8v4", "3bit_nc"])
def test_padding_gives_zeros_and_overruns_give_nan(backend, device, name):
    preset, (query, cache, table, lengths) = make_requests(name, [20] * 8 + [300] * 2, kv_heads=1, device=device)
    lengths[:3] = torch.tensor([0, -5, table.shape[1] * 16 + 1])
    table[3, 1], table[4, 0], table[5, 0], table[5, 1] = -1, len(cache), -1, 2**31 - 1
    table[8, 18], table[9, 0], table[9, 18] = -1, -1, len(cache)
    lse = torch.empty(10, 2, device=device)
    scratch = torch.full((10, 2, 32, 129), torch.nan, device=device)
    with using(backend):
        output = decode(preset, (query, cache, table, lengths), lse_buf=lse, mid_o_buf=scratch)
    assert (output[[0, 1, 3, 8]] == 0).all()
    assert (lse[[0, 1, 3, 8]] == -torch.inf).all()
    assert output[[2, 4, 5, 9]].isnan().all()
    assert output[6:8].isfinite().all()
    assert output[6:8].any(-1).all()


@every_kernel
@pytest.mark.parametrize("splits", [1, 3, 40])
def test_splits_do_not_change_the_result(backend, device, splits, monkeypatch):
    monkeypatch.setattr("kernellib.ops.turboquant._decode_plan.PROGRAMS_PER_SM", 1000)
    preset, arguments = make_requests("k8v4", [4400 if splits == 40 else 385, 128], kv_heads=1, device=device)
    with kernellib.backend("reference"):
        expected = decode(preset, arguments)
    with using(backend):
        assert_rows_close(decode(preset, arguments, max_num_kv_splits=splits), expected)


@every_kernel
@pytest.mark.parametrize("name", ["4bit_nc", "3bit_nc"])
def test_any_rotation_and_centroids_without_norm_correction(backend, device, name):
    preset, arguments = make_requests(name, [40], device=device)
    rotation = torch.linalg.qr(torch.randn(128, 128)).Q.to(device)
    tables = {"Pi": rotation, "centroids": torch.randn(2 * len(preset.centroids), device=device)[::2] / 11}
    with kernellib.backend("reference"):
        expected = decode(preset, arguments, PiT=rotation.T.contiguous(), norm_correction=False, **tables)
    with using(backend):
        assert_rows_close(decode(preset, arguments, norm_correction=False, **tables), expected)
    preset.rotation = rotation.T
    key, value = torch.randn(2, 20, 2, 128, device=device).bfloat16()
    assert_stores_as_reference(preset, key, value, arguments[1], torch.arange(20, device=device), backend)


@every_backend
def test_fp8_keys_round_to_nearest_even_and_saturate(backend, device):
    """Every finite bf16 number, against the nearest e4m3 number found by search."""
    key = torch.arange(2**16, dtype=torch.int32).short().view(torch.bfloat16)
    key = key.where(key.isfinite(), 0).view(-1, 1, 128).to(device)
    preset = TurboQuant("k8v4", device=device)
    cache = preset.new_cache(32, 16, 1)
    with using(backend):
        preset.store(key, torch.zeros_like(key), cache, torch.arange(512, device=device))
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    distances = (key.cpu().double().flatten().abs().clamp(max=1e3)[:, None] - levels).abs()
    nearest = (distances + 1e-9 * (torch.arange(127) % 2)).argmin(1) + 128 * key.cpu().flatten().signbit()
    assert torch.equal(cache[..., :128].cpu().flatten().long(), nearest)


@every_kernel
@pytest.mark.parametrize(
    ("key_scale", "value_scale", "query_scale"), [(1e-2, 1e4, 1e2), (4e3, 1e-2, 2e-4), (0, 1, 1e30)]
)
def test_large_and_small_numbers(backend, device, key_scale, value_scale, query_scale):
    preset, (query, cache, table, lengths) = make_requests("4bit_nc", [16], device=device)
    key, value = torch.randn(2, 16, 2, 128, device=device)
    slots = table[0, 0] * 16 + torch.arange(16, device=device)
    assert_stores_as_reference(
        preset, (key * key_scale).bfloat16(), (value * value_scale).bfloat16(), cache, slots, backend
    )
    assert assert_decodes_as_reference(preset, (query * query_scale, cache, table, lengths), backend).isfinite().all()


@every_backend
@pytest.mark.parametrize("field", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("number", [-1e6, torch.nan])
def test_a_number_beyond_fp16_spoils_only_its_own_heads(backend, device, field, sign, number):
    preset, (query, cache, table, lengths) = make_requests("4bit_nc", [5, 5], device=device)
    token = torch.randn(2, 1, 2, 128, device=device).bfloat16()
    token[field, 0, 1, 7] = number
    with using(backend):
        preset.store(*token, cache, table[0, :1] * 16)
        finite = preset.decode(sign * query, cache, table, lengths).isfinite().all(-1)
    assert finite.tolist() == [[True, True, False, False], [True] * 4]


@every_backend
def test_buffers_are_used_and_a_holder_replaces_small_ones(backend, device):
    preset, arguments = make_requests("k8v4", [3, 9], device=device)
    holder, output = SimpleNamespace(), torch.zeros(5, 4, 128, device=device)
    with using(backend):
        result = decode(preset, arguments, output_buf=output, lse_buf=torch.zeros(1, 4), buf_holder=holder)
        assert torch.equal(output[:2], decode(preset, arguments))
    assert result.data_ptr() == output.data_ptr()
    assert not output[2:].any()
    shapes = {name: tuple(buffer.shape) for name, buffer in vars(holder).items()}
    assert shapes == {"_tq_mid_o_buf": (2, 4, 32, 129), "_tq_lse_buf": (2, 4)}


def test_table_and_lengths_may_have_rows_to_spare():
    preset, (query, *paged) = make_requests("k8v4", [3, 9])
    assert torch.equal(preset.decode(query[:1], *paged), preset.decode(query, *paged)[:1])


@every_backend
def test_empty_batches(backend, device):
    preset, (query, cache, table, lengths) = make_requests("4bit_nc", [3], device=device)
    nothing = torch.empty(0, 2, 128, dtype=torch.float16, device=device)
    with using(backend):
        preset.store(nothing, nothing, cache, lengths[:0])
        assert preset.decode(query[:0], cache, table[:0], lengths[:0]).shape == (0, 4, 128)


@settings(max_examples=25)
@given(st.data())
def test_any_shape_and_stride(data):
    shape = {
        "head_size": data.draw(st.sampled_from([64, 128, 256])),
        "block_size": data.draw(st.sampled_from([16, 24, 128])),
        "kv_heads": data.draw(st.integers(1, 4)),
        "group": data.draw(st.integers(1, 9)),
        "padding": 2 * data.draw(st.integers(0, 7)),
    }
    lengths = data.draw(st.lists(st.integers(0, 140), min_size=1, max_size=2))
    preset, (query, cache, table, lengths) = make_requests(data.draw(st.sampled_from(PRESETS)), lengths, **shape)
    if data.draw(st.booleans()):
        cache = cache.transpose(1, 2).contiguous().transpose(1, 2)
    if data.draw(st.booleans()):
        query, table = query.mT.contiguous().mT, table.long().T.contiguous().T
    assert_decodes_as_reference(preset, (query, cache, table, lengths))
    key, value = torch.randn(5, shape["kv_heads"], shape["head_size"], 2).bfloat16().unbind(-1)
    slots = torch.tensor([3, -1, 2**32, len(cache) * shape["block_size"], 17])
    assert_stores_as_reference(preset, key, value, cache, slots)
