"""What is particular to the CuTe DSL kernel, on a Hopper GPU. The other files run it too."""

import random

import pytest
import torch

import kernellib
from kernellib.ops._launch.cute_launch import compile_kernel
from kernellib.ops.paged_decode import flash_attn_varlen_func
from tests.ops.paged_decode.calls import int32
from tests.ops.paged_decode.table_calls import FP8, Batch, assert_same, refuses

is_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not is_hopper, reason="needs a Hopper GPU")]


@pytest.mark.parametrize(
    ("kv_heads", "group", "tokens", "head_size", "page_size", "cache_dtype"),
    [
        (1, 8, 1, 128, 1, None),
        (8, 4, 4, 128, 16, None),
        (3, 12, 1, 128, 48, None),
        (4, 7, 8, 128, 64, None),
        (2, 20, 8, 128, 16, FP8),  # More rows than a block takes.
        (40, 1, 1, 64, 3, None),
        (8, 8, 1, 64, 16, FP8),
        (8, 8, 5, 64, 16, None),
        (2, 8, 1, 256, 16, None),
        (1, 16, 6, 256, 256, FP8),
    ],
)
def test_any_heads_and_pages(kv_heads, group, tokens, head_size, page_size, cache_dtype):
    lengths, queries = [7000, 1, 0, 33, 1025, 128, 17], [tokens, 1, 1, tokens, max(tokens - 1, 1), 0, tokens]
    batch = Batch(lengths, queries, kv_heads, group, head_size, page_size, torch.bfloat16, cache_dtype, "cuda")
    batch.assert_attends("cute", **batch.sinks(), **batch.scales())


def test_any_batch_takes_one_compilation():
    """Blocks that serve many requests, requests that span many blocks, and empty requests anywhere among them."""
    draw, compiled = random.Random(0), set()
    mixed = [[draw.choice([0, 1, 64, draw.randrange(900)]) for _ in range(size)] for size in (32, 33, 34, 300)]
    for lengths in ([1], [0, 0], [40_000], [20_000] + [50] * 70 + [0] * 57, *mixed):
        Batch(lengths, kv_heads=4, device="cuda").assert_attends("cute")
        compiled.add(compile_kernel.cache_info().misses)
    assert len(compiled) == 1


@pytest.mark.parametrize("backend", ["cute", "triton"])
def test_replays_follow_the_lengths_and_agree_bit_for_bit(backend):
    batch = Batch([9000, 9000, 700], [2, 2, 2], kv_heads=8, dtype=torch.bfloat16, device="cuda")
    arguments, graph = batch.arguments(), torch.cuda.CUDAGraph()
    batch.attend(backend)
    with kernellib.backend(backend), torch.cuda.graph(graph):
        results = [flash_attn_varlen_func(**arguments, return_softmax_lse=True) for _ in range(10)]
    for lengths in ([9000, 9000, 700], [5000, 0, 700], [3, 0, 2]):
        arguments["seqused_k"].copy_(int32(lengths))
        batch.tokens = [tokens[:length] for tokens, length in zip(batch.tokens, lengths, strict=True)]
        graph.replay()
        assert_same(results[0], batch.expected())
        assert all(torch.equal(output, results[0][0]) for output, _ in results)


def test_scores_that_keep_growing():
    batch = Batch([3000] * 2, kv_heads=1, group=1, page_size=1, device="cuda")
    batch.tokens[0][:, 0, :128] = (batch.q[0, 0] * torch.arange(3000, device="cuda")[:, None] / 300).half()
    batch.keys[batch.table[0, :3000].long(), 0] = batch.tokens[0][..., :128].half()
    batch.assert_attends("cute")


def test_other_layouts_get_the_triton_kernel():
    batch = Batch([40], device="cuda")
    keys = torch.nn.functional.pad(batch.keys, (1, 0))[..., 1:]
    assert_same(flash_attn_varlen_func(**batch.arguments() | {"k": keys}, return_softmax_lse=True), batch.expected())
    with refuses("16 bytes"):
        batch.attend("cute", k=keys)
