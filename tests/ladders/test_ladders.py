import importlib
from dataclasses import replace

import pytest
import torch

from kernellib import stored
from kernellib.bench.results import WrongResultError
from kernellib.commands.bench import LADDERS as NAMES
from kernellib.ladders.ladder import Climb

LADDERS = {family: importlib.import_module(f"kernellib.ladders.{family}").LADDER for family in NAMES}
RUNGS = [
    pytest.param(ladder, rung, device, id=f"{family}-{number}-{device}", marks=marks)
    for family, ladder in LADDERS.items()
    for number, rung in enumerate(ladder.rungs, 1)
    for device, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
    if device == "cuda" or not rung.needs_gpu
]
every_family = pytest.mark.parametrize("family", NAMES)


@pytest.mark.parametrize(("ladder", "rung", "device"), RUNGS)
def test_every_rung_agrees_with_the_reference(ladder, rung, device):
    assert ladder.check(rung, device, small=device == "cpu") <= ladder.tolerance


@every_family
def test_a_wrong_rung_is_refused(family):
    ladder = LADDERS[family]
    first = ladder.rungs[0]
    wrong = replace(first, run=lambda inputs: [torch.ones_like(result) for result in first.run(inputs)])
    with pytest.raises(WrongResultError, match="the rung"):
        ladder.check(wrong, "cpu")


@every_family
def test_the_stored_times_are_those_of_this_ladder(family):
    ladder, times = LADDERS[family], stored.load(f"{family}_ladder")
    assert 3 <= len(ladder.rungs) <= 6
    assert (times["problem"], times["device"]) == (ladder.problem, "NVIDIA H200")
    assert [rung["name"] for rung in times["rungs"]] == [rung.name for rung in ladder.rungs]


def test_a_rung_shows_its_diff_its_check_and_its_time():
    ladder = LADDERS["gdn"]
    rungs = [{"name": rung.name, "error": 0.0, "us": 40 / number} for number, rung in enumerate(ladder.rungs, 1)]
    climb = Climb(ladder, "cpu", {"device": "<card>", "floor_us": 5, "rungs": rungs})
    page = climb.rung(3).html
    assert "+    rows, warps = 8, 1" in page
    assert "in the interpreter just now" in page
    assert "13.3 µs, which is 2.67 times the floor and 1.50 times as fast as rung 2" in page
    assert "<card>" not in page
    with pytest.raises(ValueError, match="rungs 1 to 5"):
        climb.rung(6)
