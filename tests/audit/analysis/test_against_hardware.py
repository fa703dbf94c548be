"""The analysis's arithmetic is the GPU's.

To renew the fixtures, run the GPU test with KERNELLIB_FIXTURES set to a folder, and copy its files to `recorded/`.
"""

import os
import re
from pathlib import Path

import pytest

from tests.audit.analysis import hardware
from tests.audit.analysis.instruction_set import instruction_launch

RECORDED = Path(__file__).with_name("recorded")
_KERNELS_PER_BATCH = 35
_FIXTURES_PER_BATCH = 6
# ptxas merges the two, and then -(-2^31) saturates upwards, as if it had not wrapped.
_NEGATE_THEN_SATURATE = re.compile(r"(?:abs|neg)\.s32 (%v\d+),.*cvt\.sat\S+ \S+ \1;", re.DOTALL)


@pytest.mark.gpu(gigabytes=16)
@pytest.mark.parametrize("batch", range(3))
@pytest.mark.parametrize("language", hardware.LANGUAGES)
def test_the_gpu_touches_the_bytes_predicted(language, batch, tmp_path):
    seeds = range(batch * _KERNELS_PER_BATCH, (batch + 1) * _KERNELS_PER_BATCH)
    launches, gpu = hardware.generated_launches(language, seeds, tmp_path), hardware.GuardedGpu()
    results = [(launch, gpu.touched(launch)) for launch in launches]
    wrong = [result for result in results if hardware.predicted(result[0]) != result[1]]
    wrapping = [result for result in results if hardware.wraps(result[0])]
    print(f"{language}: {len(results)} launches, {len(wrapping)} with a wrap, {len(wrong)} wrong")
    if folder := os.environ.get("KERNELLIB_FIXTURES"):
        sample = wrong + [result for result in wrapping if 8 < len(result[1]) < 200][:_FIXTURES_PER_BATCH]
        Path(folder, f"{language}{batch}.jsonl").write_text("".join(f"{hardware.as_fixture(*r)}\n" for r in sample))
    assert [launch.kernel for launch, _ in wrong] == []
    assert len(results) == 2 * _KERNELS_PER_BATCH
    assert len(wrapping) >= 3


@pytest.mark.parametrize("language", hardware.LANGUAGES)
def test_recorded_launches_touch_the_bytes_predicted(language):
    lines = [line for path in sorted(RECORDED.glob(f"{language}*.jsonl")) for line in path.read_text().splitlines()]
    assert len(lines) == 3 * _FIXTURES_PER_BATCH
    for launch, touched in map(hardware.from_fixture, lines):
        assert hardware.predicted(launch) == touched, launch.ptx
        assert hardware.wraps(launch)


def test_instructions_compute_what_the_isa_says():
    for seed in range(200):
        launch, expected = instruction_launch(seed)
        assert hardware.predicted(launch) == expected, launch.ptx


@pytest.mark.gpu(gigabytes=16)
def test_the_gpu_computes_what_the_isa_says():
    gpu, cases = hardware.GuardedGpu(), {seed: instruction_launch(seed) for seed in range(400)}
    cases = {seed: case for seed, case in cases.items() if not _NEGATE_THEN_SATURATE.search(case[0].ptx)}
    assert [seed for seed, (launch, expected) in cases.items() if gpu.touched(launch) != expected] == []
