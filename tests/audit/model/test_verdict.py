import itertools

import pytest

from kernellib.audit.model.findings import Finding, Gap, LaunchResult
from kernellib.audit.model.ranges.fingerprints import Fingerprint
from kernellib.audit.model.runs import Audited, Ending, Run
from kernellib.audit.model.verdict import CHECKS, verdict_of

FAULT, WARNING = (Finding(kind, "kernel", "k.py", 1, "") for kind in ("overflow", "fragile"))
GAP = Gap("kernel", "k.py", 1, "")


def launch(findings=(), gaps=(), proved=CHECKS, skipped=()):
    result = LaunchResult("kernel", findings, gaps, proved=frozenset(proved), skipped=frozenset(skipped))
    return Audited(result, (1, 1, 1), 0, "", None, 0.0, {}, None, Fingerprint(0, ()))


def test_clean_needs_no_fault_nothing_unproved_and_a_complete_run():
    for unproved, complete in itertools.product([[], [GAP]], [True, False]):
        assert verdict_of([FAULT], unproved, complete=complete) == "fault"
    assert verdict_of([], [GAP], complete=True) == verdict_of([], [], complete=False) == "undecided"
    assert verdict_of([], [], complete=True) == "clean"


@pytest.mark.parametrize(
    ("launches", "ending", "verdict", "outcome"),
    [
        ([launch((WARNING,))], Ending(), "clean", "clean"),
        ([launch(proved=CHECKS[1:], skipped=CHECKS[:1])], Ending(), "clean", "clean"),
        ([launch(), launch(proved=CHECKS[1:])], Ending((GAP,)), "undecided", "undecided"),
        ([], Ending(), "undecided", "no launch"),
        ([], Ending((GAP,)), "undecided", "undecided"),
        ([launch()], Ending((GAP,)), "undecided", "undecided"),
        ([launch(), launch(gaps=(GAP,))], Ending(), "undecided", "undecided"),
        ([launch()], Ending(error="ValueError"), "undecided", "raised"),
        ([launch(), launch((FAULT,))], Ending((GAP,), error="ValueError"), "fault", "fault"),
    ],
)
def test_a_run_is_clean_only_if_it_launched_and_ended(launches, ending, verdict, outcome):
    run = Run({}, tuple(launches), ending)
    assert (run.verdict, run.outcome) == (verdict, outcome)


@pytest.mark.parametrize(("proved", "skipped"), [((), ()), (CHECKS[1:], ()), ((), CHECKS)])
def test_silence_is_no_proof(proved, skipped):
    audited = launch(proved=proved, skipped=skipped)
    assert audited.result.verdict == Run({}, (launch(), audited), Ending()).verdict == "undecided"
