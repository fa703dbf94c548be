"""What a verdict covers: each check's status, skipped checks, and second attempts."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from kernellib.audit import UsageError
from kernellib.audit.api import checks_to_skip, make_report
from kernellib.audit.checks.run import analyse, with_second_attempt
from kernellib.audit.model.findings import Assumption, Finding, LaunchResult
from kernellib.audit.model.ranges.fingerprints import Fingerprint
from kernellib.audit.model.runs import Audited, Ending, Run
from kernellib.audit.model.verdict import CHECKS
from kernellib.cli import app
from kernellib.survey.plan import read_plan
from tests.audit.analysis.launching import ptx_launch, tensor

PTX = """.version 8.6
.target sm_90
.address_size 64
.visible .entry k(.param .u64 p, .param .u32 stride) {
.reg .u64 base, offset;
.reg .u32 index, step;
ld.param.u64 base, [p];
ld.param.u32 step, [stride];
mov.u32 index, %ctaid.x;
mul.lo.s32 index, index, step;
cvt.s64.s32 offset, index;
add.u64 base, base, offset;
st.global.u32 [base], 0;
ret;
}"""


@pytest.mark.parametrize(
    ("grid", "size", "stride", "skip", "verdict", "statuses"),
    [
        (2, 2, 4, (), "clean", "proved proved proved proved"),
        (3, 2, 4, (), "fault", "proved fault proved undecided"),
        (3, 2, 4, ("out-of-bounds",), "clean", "proved skipped proved proved"),
        (2, 2, 2, (), "fault", "proved proved proved fault"),
        (2, 2, 2, ("misaligned",), "clean", "proved proved proved skipped"),
        (3, 2**30, 2**30, (), "fault", "fault undecided proved undecided"),
        # The wrapped address leaves the tensor, so leaving out the overflow check must not hide it.
        (3, 2**30, 2**30, ("overflow",), "fault", "skipped fault proved undecided"),
        ((1, 70_000), 1, 4, (), "fault", "undecided undecided fault undecided"),
        ((2, 70_000), 1, 4, ("grid-limit",), "fault", "proved fault skipped undecided"),
    ],
)
def test_each_check_has_a_status(grid, size, stride, skip, verdict, statuses):
    result = analyse(ptx_launch(PTX, grid, 1, p=tensor(size), stride=stride), skip=skip)
    of_addresses, later = list(result.checks.values())[:4], set(list(result.checks.values())[4:])
    assert (result.verdict, " ".join(of_addresses)) == (verdict, statuses)
    assert later == {"proved" if verdict == "clean" else "undecided"}, "the later checks wait for the addresses"


def test_a_second_attempt_takes_no_fault_away():
    first, other = (Finding("out-of-bounds", "k", "k.py", 1, "", tensor=name) for name in "xy")
    faulty, clean = LaunchResult("k", (first,)), LaunchResult("k", proved=frozenset(CHECKS))
    assert with_second_attempt(faulty, clean) is faulty
    assert with_second_attempt(faulty, LaunchResult("k", (other,))).faults == (other, first)
    assert with_second_attempt(LaunchResult("k"), clean).verdict == "clean"


def test_the_scope_opens_the_report():
    result = analyse(ptx_launch(PTX, 2, 1, p=tensor(2), stride=2), skip=["misaligned"])
    result = replace(result, assumptions=(Assumption("k", "/k.py", 7, "It is a <hash>."),))
    run = Run({}, (Audited(result, (2, 1, 1), 0, "", None, 0.0, {}, None, Fingerprint(0, ())),), Ending())
    report = make_report("case", "sm_90", run, [run], None, 0.0)
    first_lines = " ".join(" ".join(str(report).splitlines()[:4]).split())
    assert "proved: overflow, out-of-bounds, grid-limit, shared-bounds," in first_lines
    assert "; skipped: misaligned" in first_lines
    assert "/k.py:7: It is a <hash>." in first_lines
    assert "/k.py:7: It is a &lt;hash&gt;." in report.to_html()
    assert json.loads(report.to_json())["assumptions"][0]["line"] == 7


def test_skip_on_the_command_line_and_in_a_survey(tmp_path):
    (tmp_path / "case.py").write_text(
        "import torch\nfrom kernellib import audit\n"
        f"def case(): audit.ptx_kernel({PTX!r}, 'k')(2, 1, torch.empty(2, device='cuda'), 2)"
    )
    result = CliRunner().invoke(app, ["audit", f"{tmp_path}/case.py:case", "--skip", "misaligned", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["checks"]["misaligned"]) == (0, "skipped")
    (tmp_path / "survey.toml").write_text('skip = ["misaligned"]\n[cases.k]\ncall = "case.py:case"')
    assert read_plan(tmp_path / "survey.toml")[0].options.skip == ("misaligned",)


def test_names_of_checks_as_people_type_them():
    assert checks_to_skip("Misaligned, out_of_bounds") == checks_to_skip(["out-of-bounds", "misaligned"])
    for wrong, message in [("overflw", "overflow"), (3, "must name checks"), (CHECKS, "Every check")]:
        with pytest.raises(UsageError, match=message):
            checks_to_skip(wrong)
