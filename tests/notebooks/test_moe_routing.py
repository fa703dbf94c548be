import nbformat
import pytest

from kernellib.publish.running import execute, find


# The second has softmax, no bias, and groups that are no power of two.
@pytest.mark.parametrize(
    ("parameters", "rows"), [({}, 8_388_608), ({"model": "DeepSeek-V2", "tokens": 256}, 13_421_773)]
)
def test_runs_under_papermill(parameters, rows, tmp_path):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    execute(find("moe_routing"), parameters | {"device": "cpu", "figures_dir": str(figures)}, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    report = outputs["search"][0].data["text/plain"]
    assert f"It is clean at {rows:,}." in report
    assert "overflow in route, " in report
    assert "moe_router.cu:6" in report
    assert outputs["lanes"][0].metadata["image/png"]["alt"].startswith("Of 64 lanes, 60 read a logit and 4 ")
    committed = find("moe_routing").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} == {path.name for path in committed.glob("moe_*")}
