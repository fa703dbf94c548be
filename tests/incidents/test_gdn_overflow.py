import pytest
import torch

from kernellib import stepping, stored
from kernellib.incidents.gdn import cases as gdn_cases
from kernellib.incidents.gdn.overflow import Damage, damage
from kernellib.incidents.gdn.pool import Pool

PADDED = Pool(32, "float32", padding_heads=1)
HEAD = 128 * 128


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(gigabytes=28))])
@pytest.mark.parametrize(
    "expected",
    [
        Damage(3970, heads_right=32, stray_offsets=[]),
        Damage(3971, heads_right=29, stray_offsets=[-(2**31) + head * HEAD for head in range(3)]),
        Damage(8191, heads_right=0, stray_offsets=[133_677_056 + head * HEAD for head in range(32)]),
    ],
    ids=lambda each: each.slot,
)
def test_only_the_int32_variant_does_damage(device, expected):
    assert damage(PADDED, expected.slot, index_bits=32, device=device) == expected
    assert damage(PADDED, expected.slot, index_bits=64, device=device) == Damage(expected.slot, 32, [])


def test_the_arithmetic_predicts_what_the_gpu_did():
    rows = stored.load("gdn_damage")["rows"]
    assert any(row["stray_offsets"] for row in rows)
    for row in rows:
        assert row["stray_offsets"] == Pool(**row["pool"]).stray_offsets(row["slot"], f"int{row['index_bits']}")


def test_the_int32_case_runs_in_the_stepper_and_never_on_real_memory(monkeypatch):
    sizes = {"slot": 3971, "index_bits": 32, **vars(PADDED)}
    assert stepping.record(gdn_cases.one_slot, program=464, **sizes).faults
    monkeypatch.setattr(gdn_cases, "_states", lambda pool, slots: torch.empty(pool.shape(1)))
    with pytest.raises(RuntimeError, match="corrupts memory"):
        gdn_cases.one_slot(**sizes)
