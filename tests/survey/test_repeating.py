"""What CI repeats of the field survey, and what a new result keeps of the stored one."""

import copy
import json
import tomllib

import pytest
from typer.testing import CliRunner

from kernellib import stored
from kernellib.cli import app
from kernellib.survey import planted, repeating, storing

FIELD = stored.load("survey")
PLACES = tomllib.loads(planted.PLACES.read_text())["places"]


@pytest.mark.parametrize("slowness", [1, 5])
def test_everything_gets_one_turn_and_no_part_is_long(slowness):
    cases = [case | {"seconds": case["seconds"] * slowness} for case in FIELD["cases"]]
    jobs = [job for part in repeating.divide(cases, PLACES) for job in part]
    assert sorted(case["name"] for job in jobs for case in job.cases) == sorted(case["name"] for case in cases)
    assert sorted(str(place) for job in jobs for place in job.places) == sorted(map(str, PLACES))
    assert max(job.seconds for job in jobs) <= repeating.SECONDS


def case(verdict, first=None, hurried=False, gap=None):
    result = {"verdict": verdict, "first_failing": first and {"n": first}, "gaps": [{"reason": gap}] if gap else []}
    return result | {"name": "a", "search": {"hurried": hurried}, "kernels": [result | {"kernel": "k"}]}


@pytest.mark.parametrize(
    ("old", "new", "differs"),
    [
        (case("fault", 9), case("fault", 9), False),
        (case("fault", 9), case("fault", 10), True),
        (case("fault", 9), case("clean"), True),
        (case("clean"), case("undecided", gap="an unknown index"), True),
        (case("clean"), case("undecided", gap="an unknown index", hurried=True), True),
        (case("clean"), case("undecided", gap="the time limit ran out"), False),
        (case("undecided", gap="the time limit ran out"), case("clean"), False),
        (case("fault", 9), case("fault", 12, hurried=True), False),
        (case("fault", 9), case("fault", 8, hurried=True), True),
        (case("clean"), case("fault", 8, gap="the time limit ran out"), True),
        (case("fault", 9, hurried=True), case("error"), True),
    ],
)
def test_a_change_fails_and_slowness_does_not(old, new, differs):
    assert any(repeating.differences(old, new)) == differs


def confirmations(result):
    return {
        (case["name"], it["kernel"]): it["confirmation"]
        for case in result["cases"]
        for it in case["kernels"]
        if it["faults"]
    }


def test_a_new_result_keeps_the_confirmations_of_unchanged_faults(tmp_path):
    old, path = copy.deepcopy(FIELD), tmp_path / "survey.json"
    for confirmation in confirmations(old).values():
        confirmation["status"] = "confirmed"
    path.write_text(json.dumps(old))
    new = copy.deepcopy(FIELD)
    new["versions"] |= {"fla-core": "9.0", "triton": "9.0"}
    for confirmation in confirmations(new).values():
        confirmation["status"] = "unconfirmed"
    moved = next(case for case in new["cases"] if case["name"] == "liger-embedding")
    for kernel in moved["kernels"]:
        kernel["first_failing"] = {"tokens": 7}
    storing.store(new, path)
    for (name, _), confirmation in confirmations(json.loads(path.read_text())).items():
        assert (confirmation["status"] == "confirmed") == (not name.startswith("fla-") and name != "liger-embedding")


@pytest.mark.parametrize(
    ("text", "message"),
    [("notes", "not a survey's result"), ("[1]", "not a survey's"), (json.dumps(FIELD), "would be lost")],
    ids=["text", "other JSON", "more cases"],
)
def test_storing_destroys_nothing(tmp_path, text, message):
    (path := tmp_path / "result.json").write_text(text)
    done = CliRunner().invoke(app, ["survey", "field", "--only", "liger-swiglu", "--store", str(path)])
    assert (done.exit_code, path.read_text()) == (2, text)
    assert message in done.stderr
