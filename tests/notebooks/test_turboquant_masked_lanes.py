import nbformat
import pytest

from kernellib.publish.running import execute, find


@pytest.mark.parametrize(
    ("parameters", "slot_bytes"), [({}, 134), ({"preset_name": "k8v4", "head_size": 64, "length": 188}, 100)]
)
def test_runs_under_papermill(parameters, slot_bytes, tmp_path):
    executed, figures = tmp_path / "run.ipynb", tmp_path / "figures"
    execute(find("turboquant"), parameters | {"device": "cpu", "figures_dir": str(figures)}, executed)
    outputs = {cell.id: cell.get("outputs") for cell in nbformat.read(executed, as_version=4).cells}
    assert "out-of-bounds in tail_kernel" in outputs["audit"][0].data["text/plain"]
    assert f"{36 * 8 * slot_bytes / 1000:.1f}" in outputs["try"][0].data["text/html"]
    committed = find("turboquant").parents[1] / "figures"
    assert {path.name for path in figures.iterdir()} == {path.name for path in committed.glob("turboquant_*")}
