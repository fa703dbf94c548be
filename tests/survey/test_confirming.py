"""All of confirming that needs no GPU. A script that prints a given log stands in for compute-sanitizer."""

import json
import os
from dataclasses import replace

import pytest

from kernellib.survey import confirming
from kernellib.survey.on_gpu import MARK, Trial
from kernellib.survey.plan import read_plan

TRIAL = Trial("k.py:f", {"below": {"n": 8}, "at": {"n": 9}}, "gather", [], "x", 2**32)
REPORT = "========= Invalid __global__ read of size 4 bytes\n=========     at {}+0x90 in k.py:7\n"


def side(name, error=None, launches=1, refused=False):
    return MARK + json.dumps({"side": name, "launches": launches, "refused": refused, "error": error}) + "\n"


FAILED = side("at", "AcceleratorError: unspecified launch failure")


def kernel(name, size, kind="overflow", inside=False):
    landing = (
        None if kind == "grid-limit" else {"offset_bytes": -(2**32), "storage_bytes": 64, "inside_storage": inside}
    )
    return {
        "kernel": name,
        "first_failing": {"n": size},
        "gigabytes": size,
        "faults": [{"kind": kind, "tensor": "x", "landing": landing}],
        "confirmation": {"status": "unconfirmed"},
    }


def case(name, package, *kernels):
    search = {"first": 1, "step": 1}
    return {"name": name, "package": package, "sizes": {"width": 4}, "search": search, "kernels": list(kernels)}


@pytest.mark.parametrize(
    ("kind", "output", "status"),
    [
        ("overflow", side("below") + FAILED + REPORT.format("gather"), "confirmed"),
        ("overflow", side("below") + FAILED + REPORT.format("another"), "unconfirmed"),
        ("overflow", side("below") + REPORT.format("gather"), "confirmed"),
        ("overflow", REPORT.format("gather"), "contradicted"),
        ("overflow", side("below") + side("at"), "contradicted"),
        ("overflow", side("below", "launch failure") + REPORT.format("gather"), "contradicted"),
        ("overflow", side("below") + side("at", "OutOfMemoryError"), "unconfirmed"),
        ("overflow", side("below") + side("at", launches=0), "unconfirmed"),
        ("overflow", side("below", launches=0) + FAILED + REPORT.format("gather"), "confirmed"),
        ("overflow", "", "unconfirmed"),
        ("grid-limit", side("below") + side("at", "[CUDA]: invalid argument", refused=True), "confirmed"),
        ("grid-limit", side("below") + side("at", "out of resources", refused=True), "unconfirmed"),
        ("grid-limit", side("below") + side("at"), "contradicted"),
    ],
)
def test_only_the_predicted_failure_confirms(kind, output, status):
    assert confirming.judge(TRIAL, kind, output)["status"] == status


def test_a_fault_at_the_first_size_has_one_side():
    trial = replace(TRIAL, sides={"at": {"n": 1}})
    assert confirming.judge(trial, "overflow", FAILED + REPORT.format("gather"))["status"] == "confirmed"


def test_the_choice_spans_libraries_and_kinds():
    first = case("a", "one", kernel("a1", 1), kernel("a2", 2), kernel("unseen", 1, inside=True))
    result = {"cases": [first, case("b", "one", kernel("grid", 9, "grid-limit")), case("c", "two", kernel("c1", 50))]}
    assert [it["kernel"] for _, it in confirming.choose(result, 9)] == ["a1", "grid", "c1", "a2"]
    assert len(confirming.choose(result, 3)) == 3


def fake_sanitizer(folder, monkeypatch, **logs):
    """It notes its arguments, and prints the log of the side that they name."""
    for name, log in logs.items():
        (folder / name).write_text(log)
    script = folder / "compute-sanitizer"
    script.write_text(f'#!/bin/bash\ncd {folder}\nprintf "%s\\n" "$@" > arguments\ncat "${{@: -2:1}}"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.mark.parametrize("below", ["killed", side("below", "OutOfMemoryError")])
def test_a_smaller_size_that_could_not_run_contradicts_nothing(tmp_path, monkeypatch, below):
    fake_sanitizer(tmp_path, monkeypatch, below=below, at=FAILED + REPORT.format("gather"))
    assert confirming._run(TRIAL, "overflow", 60)["status"] == "unconfirmed"


def test_the_result_gets_the_evidence_and_the_card(tmp_path, monkeypatch):
    fake_sanitizer(tmp_path, monkeypatch, below=side("below"), at=FAILED + REPORT.format("gather"))
    out = tmp_path / "out.json"
    (tmp_path / "k.py").touch()
    (tmp_path / "s.toml").write_text('[cases.a]\ncall = "k.py:f"')

    result = {"cases": [case("a", "one", kernel("gather", 9), kernel("sibling", 9, inside=True))]}
    card = {"device": "a card", "versions": {}, "gigabytes": 80}
    confirming.confirm(read_plan(tmp_path / "s.toml"), result, out, 20, 60, card)

    confirmed, other = (it["confirmation"] for it in json.loads(out.read_text())["cases"][0]["kernels"])
    assert (confirmed["status"], confirmed["device"], other) == ("confirmed", "a card", {"status": "unconfirmed"})
    assert confirmed["evidence"] == "Invalid __global__ read of size 4 bytes at gather+0x90 in k.py:7"
    trial = Trial(**json.loads((tmp_path / "arguments").read_text().splitlines()[-1]))
    assert trial.sides == {"below": {"width": 4, "n": 8}, "at": {"width": 4, "n": 9}}
    assert (trial.faulty_too, trial.reach_bytes) == (["sibling"], 2**32)
