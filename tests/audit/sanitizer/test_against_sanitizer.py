"""The auditor beside what compute-sanitizer said on a GPU. `recording.py` renews `recorded.json`."""

import json
from collections import defaultdict
from pathlib import Path

import pytest

from kernellib import audit
from tests.audit.checks import threaded_programs
from tests.audit.sanitizer.bugs import BUGS
from tests.audit.sanitizer.recording import FATAL, SEEDS

OUTCOMES = json.loads(Path(__file__).with_name("recorded.json").read_text())["outcomes"]
TOOL_FOR = FATAL | {"race": "racecheck", "uninitialised": "initcheck"}


def complaining(run):
    return {tool for tool, outcome in OUTCOMES[run].items() if outcome != "silent"}


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.kernels[0])
def test_the_first_failing_size_is_the_one_at_which_the_sanitizer_starts_to_complain(bug, pytestconfig):
    report = audit.check(bug.case, n=bug.sizes)
    assert (report.first_failing, {it.kind for it in report.findings}) == ({"n": bug.first_failing}, {bug.kind})
    assert complaining(f"{bug.kernels[0]} below") == set()
    tools = complaining(f"{bug.kernels[0]} at")
    assert tools <= {TOOL_FOR[bug.kind]}
    row = f"| {bug.what} | `{bug.kind}` from {bug.first_failing} | {min(tools, default='nothing')} |"
    assert row in (pytestconfig.rootpath / "docs/auditor.md").read_text()


def test_what_the_sanitizer_finds_in_random_kernels():
    seeds = defaultdict(list)
    for seed in SEEDS:
        program = threaded_programs.generate(seed)
        expected = threaded_programs.expected_faults(program)
        kind = min(expected - {"race"}, default="right")
        if expected == {"race"}:
            kind = "shared race" if threaded_programs.expected_faults(program, ["shared"]) else "global race"
        seeds[kind, bool(complaining(str(seed)))].append(seed)
    assert {outcome: len(listed) for outcome, listed in seeds.items()} == {
        ("right", False): 114,
        ("shared race", True): 35,
        ("shared race", False): 3,
        ("global race", False): 19,
        ("shared-bounds", True): 10,
        ("barrier", True): 18,
        ("barrier", False): 1,
    }
    assert seeds["shared race", False] == [1010, 1071, 1175], "in each, an atomic meets a plain access"


def test_the_auditor_finds_what_the_sanitizer_found_in_random_kernels():
    for seed in [seed for seed in SEEDS if complaining(str(seed))][::3]:
        faults = {kind for kind, (_, found) in threaded_programs.compare(seed).items() if found == "fault"}
        assert complaining(str(seed)) <= {TOOL_FOR[kind] for kind in faults}, seed
