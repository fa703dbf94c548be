import pytest
import torch

from kernellib import audit
from kernellib.ops.turboquant import TurboQuant
from tests.ops.turboquant.calls import PRESETS


def serve(name, kv_heads):
    """Any slot, page and length at all, padding and overruns included, on a cache of 100 GB."""
    preset = TurboQuant(name, device="cuda")
    blocks = 100 * 10**9 // (16 * kv_heads * preset.slot_size)
    cache = preset.new_cache(blocks, 16, kv_heads)
    key = torch.empty(8192, kv_heads, 128, dtype=torch.bfloat16, device="cuda")
    preset.store(key, key, cache, torch.randint(-1, blocks * 16 + 1, (8192,), device="cuda"))
    query = torch.empty(64, 4 * kv_heads, 128, dtype=torch.bfloat16, device="cuda")
    table = torch.randint(-1, blocks + 1, (64, 8192), dtype=torch.int32, device="cuda")
    preset.decode(query, cache, table, torch.randint(-1, 8192 * 16 + 2, (64,), dtype=torch.int32, device="cuda"))


@pytest.mark.parametrize(("name", "kv_heads"), [*((name, 8) for name in PRESETS), ("4bit_nc", 1)])
def test_store_and_decode_are_clean_with_a_100_gb_cache(name, kv_heads):
    report = audit.check(serve, name=name, kv_heads=kv_heads)
    report.assert_clean()
    assert "turboquant_store_kernel" in str(report)
    assert "turboquant_decode_kernel" in str(report)
