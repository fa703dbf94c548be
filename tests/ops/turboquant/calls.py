"""Random caches and requests, and their comparison with the reference."""

from contextlib import nullcontext

import pytest
import torch

import kernellib
from kernellib.ops.turboquant import TurboQuant
from tests.ops.backends import CPU, TRITON_GPU

PRESETS = ["k8v4", "4bit_nc", "k3v4_nc", "3bit_nc"]
every_preset = pytest.mark.parametrize("name", PRESETS)
# On Hopper that is CuTe DSL wherever it applies.
DEFAULT_GPU = pytest.param("default", "cuda", id="default", marks=pytest.mark.gpu)
every_backend = pytest.mark.parametrize(("backend", "device"), [*CPU, TRITON_GPU, DEFAULT_GPU])
every_kernel = pytest.mark.parametrize(("backend", "device"), [CPU[1], TRITON_GPU, DEFAULT_GPU])

# Of each output row's norm. The kernel rounds queries, keys, values and weights to fp16, 2**-11 each.
TOLERANCE = 3e-3


def using(backend):
    return nullcontext() if backend == "default" else kernellib.backend(backend)


def make_requests(name, lengths, *, head_size=128, block_size=16, kv_heads=2, group=2, padding=0, device="cpu"):
    """Every byte and table entry that the requests do not own is poison: 0xFF is NaN in both fp16 and FP8."""
    torch.manual_seed(0)
    preset = TurboQuant(name, head_size, device)
    width = max(1, -(-max(lengths) // block_size)) + 1
    pages = torch.randperm(len(lengths) * width, device=device).view(len(lengths), width)
    shape = (pages.numel(), block_size, kv_heads, preset.slot_size + padding)
    cache = torch.full(shape, 0xFF, dtype=torch.uint8, device=device)[..., : preset.slot_size]
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    positions = torch.arange(width * block_size, device=device)
    slots = (pages[:, positions // block_size] * block_size + positions % block_size)[positions < lengths[:, None]]
    key, value = torch.randn(2, len(slots), kv_heads, head_size, device=device).bfloat16()
    with kernellib.backend("reference"):
        for part in torch.arange(len(slots), device=device).split(4096):
            preset.store(key[part], value[part], cache, slots[part])
    poison = torch.tensor([2**31 - 1, -7], device=device).repeat(width)[:width]
    table = pages.where(positions[::block_size] < lengths[:, None], poison).int()
    query = torch.randn(len(lengths), kv_heads * group, head_size, device=device)
    return preset, (query, cache, table, lengths)


def assert_rows_close(actual, expected, tolerance=TOLERANCE):
    actual, expected = actual.float().cpu(), expected.float().cpu()
    assert torch.equal(actual.isnan(), expected.isnan())
    errors = (actual - expected).nan_to_num().norm(dim=-1)
    assert (errors <= tolerance * expected.nan_to_num().norm(dim=-1)).all(), errors.max()


def assert_decodes_as_reference(preset, arguments, backend="triton"):
    with kernellib.backend("reference"):
        expected = preset.decode(*arguments)
    with using(backend):
        assert_rows_close(preset.decode(*arguments), expected)
    return expected


def assert_stores_as_reference(preset, key, value, cache, slots, backend="triton"):
    """A coordinate on the edge of a cell may move by one code, so a few bytes may differ."""
    expected = cache.clone()
    with kernellib.backend("reference"):
        preset.store(key, value, expected, slots)
    with using(backend):
        preset.store(key, value, cache, slots)
    stored = int(((slots >= 0) & (slots < len(cache) * cache.shape[1])).sum()) * key.shape[1]
    differing = (cache != expected).sum(-1)
    assert differing.max() <= 4
    assert differing.sum() <= 2 + 2e-3 * stored * preset.slot_size
