import nbformat

from kernellib.publish.running import execute, find


def test_runs_under_papermill_with_a_request_that_is_lost_whole(tmp_path):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    parameters = {"lengths": [16, 5], "page_size": 8, "device": "cpu", "figures_dir": str(figures)}
    execute(find("04"), parameters, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    assert outputs["damage"][0].metadata["image/png"]["alt"] == "1 of 2 outputs are wrong, by up to 100%"
    assert "accepted" not in outputs["refusals"][0].data["text/html"]
    assert "Values: passed" in outputs["check"][0].data["text/plain"]
    assert "Addresses: passed" in outputs["check"][0].data["text/plain"]
    committed = find("04").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} < {path.name for path in committed.glob("paged_*")}
