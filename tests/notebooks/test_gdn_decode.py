import nbformat
import pytest

from kernellib.publish.running import execute, find, shipped


@pytest.mark.parametrize(
    ("parameters", "first_failing"),
    [
        ({}, "3,971"),
        ({"model": "Qwen3.5-27B", "state_dtype": "bfloat16", "padding_heads": 0, "card_gigabytes": 24}, "2,730"),
    ],
)
def test_runs_under_papermill(parameters, first_failing, tmp_path):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    execute(find("gdn"), parameters | {"device": "cpu", "figures_dir": str(figures)}, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    assert f"Slot {first_failing} is the first" in outputs["pool-layout"][0].text
    assert f"Slot {first_failing}:" in outputs["explorer"][0].data["text/html"]
    assert f"slot={first_failing}" in outputs["audit"][0].data["text/plain"]
    committed = find("gdn").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} == {path.name for path in committed.glob("gdn_*")}


@pytest.mark.parametrize("path", shipped(), ids=lambda path: path.stem)
def test_notebooks_are_stored_without_outputs(path):
    cells = nbformat.read(path, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
    assert sum("parameters" in cell.metadata.get("tags", []) for cell in cells) == 1
