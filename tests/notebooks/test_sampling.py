import nbformat

from kernellib.publish.running import execute, find


def test_runs_under_papermill_with_other_filters(tmp_path):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    parameters = {"temperature": 1.5, "top_k": 500, "device": "cpu", "figures_dir": str(figures)}
    execute(find("sampling"), parameters, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    assert "top-p 0.9, the tokens kept range from 159 to 4,1" in outputs["cover"][0].metadata["image/png"]["alt"]
    assert "first fails at rows=2" in outputs["audit"][0].data["text/plain"]
    assert "2D tensor" in outputs["refusals"][0].data["text/html"]
    committed = find("sampling").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} == {path.name for path in committed.glob("sampling_*")}
