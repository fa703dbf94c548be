import nbformat
import pytest

from kernellib.publish.running import execute, find


@pytest.mark.parametrize(
    ("parameters", "finding"),
    [
        ({}, "2,880 x 90 scales are padded to 2,944 x 92 and tiled, and all 259,200 come back"),
        ({"rows": 160, "columns": 7}, "160 x 7 scales are padded to 256 x 8 and tiled, and all 1,120 come back"),
    ],
    ids=["default", "small"],
)
def test_runs_under_papermill(parameters, finding, tmp_path):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    execute(find("fp4_scale_layout"), parameters | {"device": "cpu", "figures_dir": str(figures)}, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    assert outputs["expert"][0].metadata["image/png"]["alt"] == finding
    assert outputs["cut"][0].metadata["image/png"]["alt"].endswith("throws away 11,264 scales")
    assert "[128, 5760, 90]' is invalid for input of size 67829760" in outputs["reshape"][0].text
    assert 'data-explorer="scales"' in outputs["explorer"][0].data["text/html"]
    committed = find("fp4_scale_layout").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} == {path.name for path in committed.glob("fp4_*")}
