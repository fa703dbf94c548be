import pytest
import torch
from typer.testing import CliRunner

from kernellib import stored
from kernellib.bench import gdn
from kernellib.bench.results import WrongResultError, check_close, show
from kernellib.cli import app


@pytest.mark.parametrize("wrong", [1.1, torch.nan])
def test_a_wrong_result_is_not_timed(wrong):
    check_close("peer", torch.full((4,), 1.001), torch.ones(4), 1e-2)
    with pytest.raises(WrongResultError, match="peer is off by"):
        check_close("peer", torch.full((4,), wrong), torch.ones(4), 1e-2)


def test_the_table_keeps_a_row_that_we_lose(capsys):
    row = {"case": "large", "kernellib_us": 10.0, "peers_us": {"one": 8.0, "other": 20.0}, "floor_us": 5.0}
    show({"device": "card", "rows": [row]})
    assert "large 10.0 8.0 20.0 5.0 0.80x" in " ".join(capsys.readouterr().out.split())


def test_the_stored_result_has_every_case():
    assert [row["case"] for row in stored.load("gdn")["rows"]] == [case.name for case in gdn.CASES]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["gnd"], "no benchmark 'gnd'"), (["gdn", "--json", "missing/out.json"], "cannot write"), ([], "a CUDA device")],
)
def test_wrong_usage(arguments, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, ["bench", *arguments])
    assert result.exit_code == 2
    assert message in result.output
