"""What is particular to the CuTe DSL kernels, on a Hopper GPU. `test_values.py` runs them too, as the default."""

import random

import pytest
import torch

import kernellib
from kernellib.ops._launch.cute_launch import compile_kernel
from kernellib.ops.turboquant import TurboQuant, triton_turboquant_decode_attention
from tests.ops.turboquant.calls import (
    assert_decodes_as_reference,
    assert_rows_close,
    assert_stores_as_reference,
    make_requests,
)

is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not is_hopper, reason="needs a Hopper GPU")]


@pytest.mark.parametrize(
    ("name", "head_size", "kv_heads", "group", "block_size"),
    [
        ("4bit_nc", 128, 1, 8, 16),
        ("4bit_nc", 128, 2, 17, 128),
        ("4bit_nc", 128, 4, 16, 16),
        ("4bit_nc", 64, 3, 3, 8),
        ("4bit_nc", 64, 8, 12, 16),
        ("4bit_nc", 64, 8, 8, 16),
        ("k8v4", 128, 3, 9, 8),
        ("3bit_nc", 128, 1, 40, 16),
        ("4bit_nc", 256, 12, 2, 48),
        ("k8v4", 64, 5, 1, 24),
        ("k8v4", 128, 32, 1, 16),
        ("k8v4", 256, 8, 8, 1),
        ("k3v4_nc", 64, 16, 5, 3),
        ("k3v4_nc", 128, 4, 7, 2),
        ("k3v4_nc", 256, 1, 16, 64),
        ("3bit_nc", 64, 1, 4, 8),
        ("3bit_nc", 128, 6, 6, 4),
        ("3bit_nc", 256, 40, 1, 32),
    ],
)
def test_any_heads_and_pages(name, head_size, kv_heads, group, block_size):
    shape = {"head_size": head_size, "kv_heads": kv_heads, "group": group, "block_size": block_size}
    assert_decodes_as_reference(*make_requests(name, [700, 1, 0, 33, 1025, 128, 17], **shape, device="cuda"), "cute")


def test_any_batch_takes_one_compilation():
    """Blocks that serve many requests, requests that span many blocks, and empty requests anywhere among them."""
    draw, compiled = random.Random(0), set()
    mixed = [[draw.choice([0, 1, 64, draw.randrange(600)]) for _ in range(batch)] for batch in (31, 33, 133, 700)]
    for lengths in ([1], [0, 0], [40_000], [20_000] + [50] * 70 + [0] * 57, *mixed):
        preset, arguments = make_requests("4bit_nc", lengths, kv_heads=4, group=4, device="cuda")
        assert_decodes_as_reference(preset, arguments, "cute")
        tokens = torch.randn(2, len(lengths), 4, 128, device="cuda").bfloat16()
        assert_stores_as_reference(preset, *tokens, arguments[1], torch.arange(len(lengths), device="cuda"), "cute")
        compiled.add(compile_kernel.cache_info().misses)
    assert len(compiled) == 1


@pytest.mark.parametrize("kv_heads", [1, 3, 8, 16])
def test_a_bad_page_anywhere_in_a_long_request(kv_heads):
    preset, (query, cache, table, lengths) = make_requests("4bit_nc", [3000] * 9, kv_heads=kv_heads, device="cuda")
    table, lengths = table.long(), lengths.long()
    table[0, 0], table[1, 187], table[2, 91], table[3, 187], table[4, 50] = -1, -(2**40), len(cache), 2**32, 2**62
    table[5, 3], table[5, 150], lengths[6], lengths[7] = -1, len(cache), 2**32 + 5, 5 - 2**32
    expected = assert_decodes_as_reference(preset, (query, cache, table, lengths), "cute")
    assert expected.isnan().all(-1).all(-1).tolist() == [False, False, True, True, True, True, True, False, False]


@pytest.mark.parametrize("kv_heads", [3, 8])
def test_a_bad_page_spoils_only_its_own_request_among_many_in_a_block(kv_heads):
    draw = random.Random(0)
    lengths = [draw.choice([0, 1, 40, 200]) for _ in range(900)]
    preset, (query, cache, table, lengths) = make_requests("4bit_nc", lengths, kv_heads=kv_heads, device="cuda")
    table[::3, 0], table[::7, 0] = -1, len(cache)
    expected = assert_decodes_as_reference(preset, (query, cache, table, lengths), "cute")
    assert torch.equal(expected.isnan().all(-1).all(-1), (table[:, 0] == len(cache)) & (lengths > 0))


def test_the_views_that_vllm_passes():
    """Padded pages behind a transpose, a query inside the fused projection, and a table of row stride 0."""
    preset, (query, cache, table, _) = make_requests("4bit_nc", [300], kv_heads=8, group=4, device="cuda")
    pool = cache.new_full((len(cache), 2, cache[0].numel() + 64), 0xFF)
    view = pool[:, 1].as_strided((len(cache), 8, 16, 134), (pool.stride(0), 134, 8 * 134, 1)).transpose(1, 2)
    view.copy_(cache)
    query, key, value = torch.randn(20, 48, 128, device="cuda").bfloat16().split([32, 8, 8], 1)
    tokens = torch.arange(280, 300, device="cuda")
    assert_stores_as_reference(preset, key, value, view, table[0, tokens // 16] * 16 + tokens % 16, "cute")
    paged = (view, table.expand(20, -1), tokens.int() + 1)
    output, lse = torch.zeros(24, 32, 128, device="cuda").bfloat16(), torch.zeros(2, 24, 32, device="cuda")
    tail = (preset.rotation, preset.centroids, -0.1, *preset._format_arguments(), True)
    with kernellib.backend("cute"):
        triton_turboquant_decode_attention(query, *paged, *tail, output_buf=output, lse_buf=lse[0])
    with kernellib.backend("reference"):
        expected = triton_turboquant_decode_attention(query.float(), *paged, *tail, lse_buf=lse[1])
    assert_rows_close(output[:20], expected, 4e-3)
    torch.testing.assert_close(*lse, atol=2e-3, rtol=0)
    assert (pool[:, 0] == 0xFF).all()
    assert (pool[:, 1, -64:] == 0xFF).all()


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("matrix", ["Sylvester's", "one row negated", "orthogonal"])
def test_a_store_of_several_tiles_for_each_warp(head_size, matrix):
    torch.manual_seed(0)
    preset = TurboQuant("k3v4_nc", head_size, "cuda")
    if matrix == "one row negated":
        preset.rotation[-1] *= -1
    if matrix == "orthogonal":
        preset.rotation = torch.linalg.qr(torch.randn(head_size, head_size)).Q.cuda().contiguous()
    key, value = torch.randn(2, 25_001, 3, head_size, device="cuda").half()
    slots = torch.randperm(25_700, device="cuda")[:25_001] - 50
    ours, expected = preset.new_cache(1600, 16, 3), preset.new_cache(1600, 16, 3)
    for backend, cache in (("cute", ours), ("triton", expected)):
        with kernellib.backend(backend):
            preset.store(key, value, cache, slots)
    assert (ours != expected).float().mean() < 2e-5


def test_tensors_that_allow_no_wide_loads():
    preset, (query, cache, table, lengths) = make_requests("k3v4_nc", [90, 40], device="cuda")
    preset.rotation = torch.linalg.qr(torch.randn(128, 128)).Q.cuda().contiguous().T
    preset.midpoints = preset.midpoints[[3, 6, 0, 5, 1, 4, 2]]
    arguments = (query.mT.contiguous().mT, cache, table.T.contiguous().T, lengths.repeat_interleave(2)[::2])
    assert_decodes_as_reference(preset, arguments, "cute")
    key, value = torch.randn(5, 2, 128, 2, device="cuda").half().unbind(-1)
    slots = torch.tensor([3, -1, 2**32, len(cache) * 16, 17], device="cuda")
    assert_stores_as_reference(preset, key, value, cache.transpose(1, 2).contiguous().transpose(1, 2), slots, "cute")


@pytest.mark.parametrize(("tokens", "batch", "outlier"), [(40, 8, -50.0), (40, 8, 50.0), (65_536, 132, 0.0)])
def test_outliers_and_long_sums_cost_no_accuracy(tokens, batch, outlier):
    """With as many requests as SMs, a warp adds up 2,048 tiles."""
    torch.manual_seed(0)
    preset = TurboQuant("4bit_nc", device="cuda")
    key, value = torch.randn(2, tokens, 8, 128, device="cuda").bfloat16()
    value.scatter_(2, torch.randint(128, (tokens, 8, 1), device="cuda"), outlier)
    cache, query = preset.new_cache(-(-tokens // 16), 16, 8), torch.randn(batch, 32, 128, device="cuda")
    preset.store(key, value, cache, torch.arange(tokens, device="cuda"))
    paged = (cache, torch.arange(len(cache), device="cuda").expand(batch, -1), torch.full((batch,), tokens).cuda())
    with kernellib.backend("reference"):
        expected = preset.decode(query[:2], *paged)
    with kernellib.backend("cute"):
        assert_rows_close(preset.decode(query, *paged)[:2], expected, 1e-3)


def test_steps_and_scores_that_keep_growing():
    """Each forces the sums to be rescaled again and again. Some values are constant, and some have one sign."""
    preset, (query, cache, table, lengths) = make_requests("4bit_nc", [600], kv_heads=8, device="cuda")
    key, value = torch.randn(2, 600, 8, 128, device="cuda")
    tokens = torch.arange(600, device="cuda")
    key[:, 0] += query[0, 0] * tokens[:, None] / 200
    value[:, 1:3] *= torch.logspace(-4, 4, 600, device="cuda")[:, None, None]
    value[:, 3], value[:, 4], value[:, 5] = 2.5, value[:, 4] + 100, value[:, 5] - 100
    preset.store(key.bfloat16(), value.bfloat16(), cache, table[0, tokens // 16] * 16 + tokens % 16)
    # So many requests that one block takes all the tokens of each.
    query, table, lengths = query.repeat(140, 1, 1), table.expand(140, -1), lengths.repeat(140)
    assert_decodes_as_reference(preset, (query, cache, table, lengths), "cute")


@pytest.mark.parametrize(
    ("shape", "need"), [({"padding": 2}, "without gaps"), ({"block_size": 4, "kv_heads": 1}, "16 bytes")]
)
def test_other_layouts_get_the_triton_kernel(shape, need):
    preset, arguments = make_requests("4bit_nc", [40], device="cuda", **shape)
    assert_decodes_as_reference(preset, arguments, "default")
    with kernellib.backend("cute"), pytest.raises(ValueError, match=need):
        preset.decode(*arguments)
